"""Bring a logged prompt into the layout of `Message`, from OpenAI's or the Vercel AI SDK's.

A log is a record of what happened, so nothing here refuses: an odd value becomes text.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ratoon.core.actions import first
from ratoon.core.chats import Message, Tool
from ratoon.core.errors import DataError
from ratoon.formats.json_text import to_json
from ratoon.formats.log_schema import unpacked

_ROLES = {"developer": "system", "human": "user", "model": "assistant"}


def logged_prompt(
    system: str | None, user: str | None, messages: Sequence[Mapping[str, Any]] | None
) -> tuple[Message, ...]:
    """The recorded messages if they go beyond a system message, or else the two prompts."""
    prompt = [turn for message in messages or () for turn in _turns(message)]
    if user and all(turn["role"] == "system" for turn in prompt):
        prompt.append({"role": "user", "content": user})
    if system and all(turn["role"] != "system" for turn in prompt):
        prompt.insert(0, {"role": "system", "content": system})
    return tuple(prompt)


def logged_tools(tools: Sequence[Tool] | Mapping[str, Any] | None) -> tuple[Tool, ...]:
    """Tools that are listed, or given by name."""
    if isinstance(tools, Mapping):
        tools = [{"name": name} | _object(tool) for name, tool in tools.items()]
    return tuple(map(_tool, tools or ()))


def logged_tool_call(call: Mapping[str, Any]) -> dict[str, Any]:
    """A tool call with its arguments parsed."""
    inner = _object(call.get("function")) or call
    name = first(inner, "name", "toolName")
    arguments = first(inner, "arguments", "input", "args")
    try:
        arguments = unpacked(arguments)
    except DataError:
        arguments = {"value": arguments}
    function = {"name": as_text(name), "arguments": as_object(arguments)}
    identity = first(call, "id", "toolCallId")
    return {"type": "function", "function": function} | ({"id": str(identity)} if identity else {})


def as_text(value: Any) -> str:
    """Text as it is, nothing as "", and any other value as JSON."""
    return value if isinstance(value, str) else "" if value is None else to_json(value)


def as_object(value: Any) -> dict[str, Any]:
    """An object as it is, nothing as {}, and any other value under the key ``value``."""
    return value if isinstance(value, dict) else {} if value is None else {"value": value}


def _turns(message: Mapping[str, Any]) -> Iterator[Message]:
    """One turn, or one for each tool result that the message holds."""
    role = message["role"].strip().lower()
    content = message.get("content", "")
    listed = first(message, "tool_calls", "toolCalls")
    calls = [_object(call) for call in listed] if isinstance(listed, list) else []
    texts, has_results = [], False
    for part in content if isinstance(content, list) else [content]:
        match part:
            case {"type": "tool-call"}:
                calls.append(part)
            case {"type": "tool-result"}:
                has_results = True
                yield _tool_result(part)
            case {"type": "reasoning"}:
                pass
            case {"text": str(text)}:
                texts.append(text)
            case {"type": str(kind)}:
                texts.append(f"[{kind}]")
            case _:
                texts.append(as_text(part))
    if texts or calls or not has_results:
        yield _without_blanks(
            role=_ROLES.get(role, role),
            content="".join(texts),
            name=as_text(message.get("name")),
            tool_calls=list(map(logged_tool_call, calls)),
            tool_call_id=as_text(first(message, "tool_call_id", "toolCallId")),
        )


def _tool_result(part: Mapping[str, Any]) -> Message:
    match output := first(part, "output", "result"):
        case {"type": str(), "value": value}:
            output = value
    return _without_blanks(
        role="tool",
        content=as_text(output),
        name=as_text(part.get("toolName")),
        tool_call_id=as_text(part.get("toolCallId")),
    )


def _tool(tool: Tool) -> Tool:
    function = _object(tool.get("function")) or {k: v for k, v in tool.items() if k != "type"}
    function = {("parameters" if k == "inputSchema" else k): v for k, v in function.items()}
    return {"type": "function", "function": function}


def _without_blanks(*, role: str, content: str, **optional: Any) -> Message:
    return {"role": role, "content": content} | {k: v for k, v in optional.items() if v}


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
