"""Ollama's Modelfile, with a Go template inferred from what the Jinja one renders."""

import json
import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from ratoon.core.episodes import Message, Tool
from ratoon.core.errors import ConfigError, DataError
from ratoon.tokens import Renderer

logger = logging.getLogger(__name__)

Joints = dict[tuple[str, str], str]
"""The text between two parts, by their kinds: a role, ``call``, ``start`` or ``end``."""

NAME, ARGUMENTS = "RatoonName", '{"Ratoon": "Arguments"}'

# A letter is a message of that role. c is a reply of two calls, and m one of text and a call.
_PLAIN_CHATS = ("u", "su", "uau", "suauau")
_RARE_CHATS = ("au", "sau", "usau", "uasu", "uas")
_TOOL_CHATS = (*_PLAIN_CHATS, "ucttau", "sumtcttmt", "ucttu")

_ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
_CALL = {"type": "function", "function": {"name": NAME, "arguments": json.loads(ARGUMENTS)}}
_TOOLS: tuple[Tool, ...] = tuple(
    {"type": "function", "function": {"name": f"RatoonTool{n}", "parameters": {}}} for n in (1, 2)
)

_BLOCK = rf"<tool_call>[^<]*{NAME}[^<]*{re.escape(ARGUMENTS)}[^<]*</tool_call>"
_PART = re.compile(rf"(Ratoon:\w+:|{_BLOCK})")
LISTING = re.compile("(.*?)".join(re.escape(json.dumps(tool)) for tool in _TOOLS), re.DOTALL)
"""Finds the list of tools in a joint. Its group is the text between two tools."""

_MESSAGE = """\
{{- $kind := .Role }}
%s
{{- .Content }}{{ $last = .Role }}"""

_MESSAGE_WITH_CALLS = """\
{{- /* Ollama learns from the next line how a call begins. */}}
{{- if false }}{{ if .ToolCalls }}<tool_call>{{ end }}{{ end }}
{{- if or .Content (not .ToolCalls) }}
%s
{{- end }}
{{- range .ToolCalls }}
{{- $kind := "call" }}
%s
{{- "" }}%s{{ $last = "call" }}
{{- end }}"""

_CHAT = """\
{{- $last := "start" }}
{{- range .Messages }}
%s
{{- end }}
{{- $kind := "end" }}
%s"""


@dataclass(frozen=True)
class ChatLayout:
    """A chat template reduced to the fixed text that it puts between each two kinds of part."""

    joints: Joints
    with_tools: Joints = field(default_factory=dict)
    """The joints when the request has tools. Empty if those do not fit this form."""
    call: str = ""
    """A call of the tool `NAME` with `ARGUMENTS`."""


def find_layout(renderer: Renderer) -> ChatLayout | None:
    """The layout of a model's template, if it has one."""
    if not (joints := _joints(renderer, _PLAIN_CHATS)):
        return None
    for chat in _RARE_CHATS:  # which many templates refuse
        joints = _joints(renderer, [chat]) | joints
    with_tools = _joints(renderer, _TOOL_CHATS, _TOOLS)
    if not any(map(LISTING.search, with_tools.values())):
        return ChatLayout(joints)
    call = re.findall(_BLOCK, renderer.prompt(_messages("uctt"), _TOOLS).text)[0]
    return ChatLayout(joints, with_tools, call)


def _joints(renderer: Renderer, chats: Iterable[str], tools: tuple[Tool, ...] = ()) -> Joints:
    """Render sample chats and collect their joints. Empty if one fails or they disagree."""
    joints: Joints = {}
    for chat in chats:
        try:
            pieces = _PART.split(renderer.prompt(_messages(chat), tools).text)
        except DataError:
            return {}
        kinds = [part.split(":")[1] if part.endswith(":") else "call" for part in pieces[1::2]]
        if "".join(kind[0] for kind in kinds) != chat.replace("c", "cc").replace("m", "ac"):
            return {}
        for joint, text in zip(pairwise(["start", *kinds, "end"]), pieces[::2], strict=True):
            if joints.setdefault(joint, text) != text:
                return {}
    return joints


def _messages(chat: str) -> list[Message]:
    marked = {
        letter: {"role": role, "content": f"Ratoon:{role}:"} for letter, role in _ROLES.items()
    }
    calling: dict[str, Message] = {
        "c": {"role": "assistant", "content": "", "tool_calls": [_CALL, _CALL]},
        "m": {**marked["a"], "tool_calls": [_CALL]},
    }
    return [dict((marked | calling)[letter]) for letter in chat]


class Modelfile:
    """Gives Ollama the prompts and the ends of answers that the model was trained with.

    A template's changes to a message's text, such as trimming, are not carried over, and a date
    that it prints stays that of the export.
    """

    def __init__(self, renderer: Renderer, stop: Sequence[str]) -> None:
        stops = [*(renderer.decode((token,)) for token in renderer.stop_tokens), *stop]
        self._lines = [f"PARAMETER stop {_quoted(text)}" for text in dict.fromkeys(stops)]
        self._lines.append("PARAMETER repeat_penalty 1")
        if renderer.labels:  # a classifier should give its likeliest label, and not draw one
            self._lines.append("PARAMETER temperature 0")
        layout = find_layout(renderer)
        if layout is None:
            logger.warning(
                "The chat template cannot be put in Ollama's language, so the Modelfile has no "
                "TEMPLATE. Write one, unless your Ollama reads the GGUF file's own."
            )
            return
        if not layout.with_tools:
            logger.warning("The Modelfile's TEMPLATE covers chats without tools only.")
        self._lines.append(f'TEMPLATE """{_template(layout)}"""')

    def text(self, weights: str) -> str:
        """For a Modelfile that lies beside the file ``weights``."""
        return "\n".join([f"FROM {_quoted(f'./{weights}')}", *self._lines, ""])


def _quoted(text: str) -> str:
    """Quote a value. A Modelfile has no escapes, so some texts cannot be written."""
    if '"""' in text or text.startswith('""'):
        raise ConfigError(f"A Modelfile cannot hold the text {text!r}.")
    return f'"""{text}"""' if '"' in text else f'"{text}"'


def _template(layout: ChatLayout) -> str:
    message = _MESSAGE % _go_joints(layout, "system", "user", "assistant", "tool")
    if layout.with_tools:
        before, _, rest = layout.call.partition(NAME)
        between, _, after = rest.partition(ARGUMENTS)
        name, arguments = "{{ .Function.Name }}", "{{ json .Function.Arguments }}"
        call = f"{_text(before)}{name}{_text(between)}{arguments}{_text(after)}"
        message = _MESSAGE_WITH_CALLS % (message, _go_joints(layout, "call"), call)
    return _CHAT % (message, _go_joints(layout, "end"))


def _go_joints(layout: ChatLayout, *kinds: str) -> str:
    """A line for each joint that leads to one of these kinds of part."""
    lines = []
    for joint, text in (layout.with_tools | layout.joints).items():
        if joint[1] in kinds:
            written, offered = _text(text), layout.with_tools.get(joint, text)
            if offered != text:
                written = (
                    f"{{{{ if $.Tools }}}}{_text(offered)}{{{{ else }}}}{written}{{{{ end }}}}"
                )
            condition = 'eq (print $last ">" $kind) "{}>{}"'.format(*joint)
            lines.append(f"{{{{- if {condition} }}}}{written}{{{{ end }}}}")
    return "\n".join(lines)


def _text(text: str) -> str:
    """Go template code that prints ``text``, with the request's tools in place of the samples."""
    if found := LISTING.search(text):
        each = "{{ range $n, $tool := $.Tools }}{{ if $n }}%s{{ end }}{{ json $tool }}{{ end }}"
        return _text(text[: found.start()]) + each % _text(found[1]) + _text(text[found.end() :])
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}"
