"""Tools, calls and results in the form that a chat template can take."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count, groupby
from operator import itemgetter
from typing import Any

from ratoon.core.episodes import Message, Tool

Speller = Callable[[Sequence[Mapping[str, Any]]], str]
"""Writes calls, each a ``name`` and its ``arguments``, for a template that writes none."""

TAGGED_USAGE = '<tool_call>{"name": ..., "arguments": {...}}</tool_call>'

PYTHON_CALLS = "<|tool_call_start|>"

_INSTRUCTIONS = """\
These tools are available:
<tools>
{tools}
</tools>
To use one, write {usage}."""


def python_calls(functions: Sequence[Mapping[str, Any]]) -> str:
    """Calls as LFM2 writes them, which its first templates leave to the caller."""
    calls = (
        f"{call['name']}({', '.join(f'{k}={_python(v)}' for k, v in call['arguments'].items())})"
        for call in functions
    )
    return f"{PYTHON_CALLS}[{', '.join(calls)}]<|tool_call_end|>"


def with_listing(messages: Sequence[Message], tools: Sequence[Tool], usage: str) -> list[Message]:
    """The messages, with the tools and an example of a call in the system message."""
    listing = _INSTRUCTIONS.format(tools="\n".join(map(_json, tools)), usage=usage)
    if messages[0]["role"] == "system":
        listing, messages = f"{messages[0]['content']}\n\n{listing}", messages[1:]
    return [{"role": "system", "content": listing}, *messages]


def with_spelled_calls(message: Message, spell: Speller) -> Message:
    """The message with its calls in its text."""
    if not (calls := message.get("tool_calls")):
        return message
    texts = [message.get("content"), spell([call["function"] for call in calls])]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, texts))}


def with_spelled_results(messages: Sequence[Message]) -> Iterator[Message]:
    """The messages with tools' results as the user's turns."""
    for role, run in groupby(messages, key=itemgetter("role")):
        if role == "tool":  # one turn for all, since some templates demand that roles alternate
            results = (f"<tool_response>{message['content']}</tool_response>" for message in run)
            yield {"role": "user", "content": "\n".join(results)}
        else:
            yield from run


def numbered(messages: Sequence[Message], as_text: bool) -> Iterator[Message]:
    """Give each call an id of nine characters, and its result that id and the tool's name.

    Mistral's templates demand such ids, and Gemma's finds a result's tool by them. With
    ``as_text``, the arguments become JSON text, as DeepSeek's take them.
    """
    ids = (f"call{number:05}" for number in count(1))
    waiting: list[tuple[object, dict[str, Any]]] = []
    for message in messages:
        if given := message.get("tool_calls"):
            functions = [call.get("function", call) for call in given]
            if as_text:
                functions = [f | {"arguments": _json(f["arguments"])} for f in functions]
            calls = [{"type": "function", "id": next(ids), "function": f} for f in functions]
            waiting = [(old.get("id"), new) for old, new in zip(given, calls, strict=True)]
            yield message | {"tool_calls": calls}
        elif message["role"] == "tool" and waiting:
            asked = (
                at for at, (old, _) in enumerate(waiting) if old == message.get("tool_call_id")
            )
            _, call = waiting.pop(next(asked, 0))
            yield {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
        else:
            yield message


def described(tool: Tool) -> Tool:
    """A tool with the fields that OpenAI's API lets a client leave out."""
    blank = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return tool | {"function": blank | tool["function"]} if "function" in tool else tool


def _python(value: object) -> str:
    return repr(value) if isinstance(value, bool | None) else _json(value)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
