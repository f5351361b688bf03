"""Tool use as text, in the ``<tool_call>`` convention that many open models follow."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from operator import itemgetter

from ratoon.core.episodes import Message, Tool, ToolCall

CALL_START = "<tool_call>"
_CALL = re.compile(r"<tool_call>((?:(?!<tool_call>).)*?)</tool_call>", re.DOTALL)

_INSTRUCTIONS = """\
These tools are available:
<tools>
{tools}
</tools>
To use one, write <tool_call>{{"name": ..., "arguments": {{...}}}}</tool_call>."""


def parse_tool_calls(text: str) -> tuple[ToolCall, ...]:
    """The well-formed calls in a reply. A malformed one stays mere text."""
    return tuple(filter(None, map(read_call, _CALL.findall(text))))


def without_tool_calls(text: str) -> str:
    """What a reply says besides its well-formed calls."""
    rest = _CALL.sub(lambda block: "" if read_call(block[1]) else block[0], text)
    return text if rest == text else rest.rstrip()


def read_call(text: str) -> ToolCall | None:
    """The call that the inside of a block spells, if it is well-formed."""
    with suppress(ValueError, RecursionError):
        match json.loads(text):
            case {"name": str(name), "arguments": dict(arguments)}:
                return ToolCall(name, arguments)
    return None


def spell_out_tools(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """The conversation in plain turns, for a chat template that knows no tools."""
    plain: list[Message] = []
    for role, run in groupby(messages, key=itemgetter("role")):
        if role == "tool":  # one turn for all, since some templates demand that roles alternate
            results = (f"<tool_response>{message['content']}</tool_response>" for message in run)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += map(_spell_out_calls, run)
    if tools:
        listing = _INSTRUCTIONS.format(tools="\n".join(_json(tool) for tool in tools))
        if plain[0]["role"] == "system":
            listing = f"{plain.pop(0)['content']}\n\n{listing}"
        plain.insert(0, {"role": "system", "content": listing})
    return plain


def _spell_out_calls(message: Message) -> Message:
    if calls := message.get("tool_calls"):
        blocks = [f"<tool_call>{_json(call['function'])}</tool_call>" for call in calls]
        text = "\n".join(filter(None, [message.get("content"), *blocks]))
        return {k: v for k, v in message.items() if k != "tool_calls"} | {"content": text}
    return message


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
