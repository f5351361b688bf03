"""What a chat template writes between messages, found by rendering marked conversations."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise

from ratoon.core.chats import Message, Tool
from ratoon.core.errors import DataError
from ratoon.tokens import Renderer

Joints = dict[tuple[str, str], str]
"""The text between two parts, by their kinds: a role, ``call``, ``start`` or ``end``."""

NAME, ARGUMENTS = "RatoonName", '{"Ratoon": "Arguments"}'

# A letter is a message of that role. c is a reply of two calls, and m one of text and a call.
_PLAIN = ("u", "su", "uau", "suauau")
_RARE = ("au", "sau", "usau", "uasu", "uas")
_WITH_TOOLS = (*_PLAIN, "ucttau", "sumtcttmt", "ucttu")
_ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}

_CALL = {"type": "function", "function": {"name": NAME, "arguments": json.loads(ARGUMENTS)}}
_TOOLS: tuple[Tool, ...] = tuple(
    {"type": "function", "function": {"name": f"RatoonTool{n}", "parameters": {}}} for n in (1, 2)
)
_BLOCK = rf"<tool_call>[^<]*{NAME}[^<]*{re.escape(ARGUMENTS)}[^<]*</tool_call>"
_PART = re.compile(rf"(Ratoon:\w+:|{_BLOCK})")
LISTING = re.compile("(.*?)".join(re.escape(json.dumps(tool)) for tool in _TOOLS), re.DOTALL)
"""Finds the list of tools in a joint. Its group is the text between two tools."""


@dataclass(frozen=True)
class ChatLayout:
    """A template under which the text between two parts depends only on their kinds."""

    joints: Joints
    with_tools: Joints = field(default_factory=dict)
    """Where tools are on offer. Empty if their use cannot be described in this way."""
    call: str = ""
    """A call of the tool `NAME` with `ARGUMENTS`."""


def find_layout(renderer: Renderer) -> ChatLayout | None:
    """The layout of a model's template, if it has one."""
    if not (joints := _joints(renderer, _PLAIN)):
        return None
    for chat in _RARE:  # which many templates refuse
        joints = _joints(renderer, [chat]) | joints
    with_tools = _joints(renderer, _WITH_TOOLS, _TOOLS)
    if not any(map(LISTING.search, with_tools.values())):
        return ChatLayout(joints)
    call = re.findall(_BLOCK, renderer.prompt(_messages("uctt"), _TOOLS).text)[0]
    return ChatLayout(joints, with_tools, call)


def _joints(renderer: Renderer, chats: Iterable[str], tools: tuple[Tool, ...] = ()) -> Joints:
    """None at all if the template refuses a chat, loses a part, or writes a joint in two ways."""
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
