"""Bringing messages and tools into the one form that Hugging Face chat templates take."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    model_validator,
)

from ratoon.core.episodes import Chat, Message, Tool
from ratoon.core.validation import encodable, validate
from ratoon.formats.json_text import parse_json
from ratoon.formats.scores import is_off

_KEYS = {"from": "role", "value": "content"}
_ROLES = {
    "developer": "system",
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
}
_REASONING = ("thinking", "reasoning")
_TRAINING_FLAGS = ("weight", "loss_weight", "loss", "train", "training")
_SPAN_KEYS = ("content", "reasoning_content", "train_detail", "training_detail")

_Text = Annotated[str, AfterValidator(encodable)]
_Name = Annotated[str, Field(min_length=1)]
_Object = Annotated[dict[str, Any], AfterValidator(encodable)]


def unpadded(chat: Chat) -> Chat:
    """Drop the nulls that a table adds to give all tools and calls the same keys.

    No JSON schema has a null property, so such a property shows that the chat was padded.
    """
    for tool in chat.tools:
        match tool["function"]:
            case {"parameters": {"properties": dict(properties)}} if None in properties.values():
                return Chat(_without_nulls(chat.messages), _without_nulls(chat.tools))
    return chat


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return type(value)(map(_without_nulls, value)) if isinstance(value, list | tuple) else value


def in_openai_terms(message: Any) -> Any:
    """Convert a message's keys and roles to OpenAI's. Anything invalid is left for validation."""
    if not isinstance(message, dict):
        return message
    turn = {_KEYS.get(key.lower(), key.lower()): value for key, value in message.items()}
    turn |= {key: message[key] for key in _KEYS.values() if message.get(key) is not None}
    if isinstance(role := turn.get("role"), str):
        role = role.strip().lower()
        turn["role"] = _ROLES.get(role, role)
    if turn.get("role") != "assistant":
        return turn | {"weight": None}

    turn["weight"] = 0 if _is_excluded(turn) else None
    if role == "function_call":
        turn["function_call"] = turn.pop("content", None)
    thoughts = [turn[key] for key in _REASONING if isinstance(turn.get(key), str)][:1]
    calls = _calls(turn.get("function_call"))
    if isinstance(turn.get("content"), list):
        parts, turn["content"] = turn["content"], []
        for part in parts:
            match part:
                case {"type": "thinking" | "reasoning"}:
                    texts = map(part.get, (*_REASONING, "text", "value"))
                    thoughts += [text for text in texts if text is not None][:1]
                case {"type": "tool_call", "value": call}:
                    calls += _calls(call)
                case _:
                    turn["content"].append(part)
    if any(thoughts) and not turn.get("reasoning_content"):
        turn["reasoning_content"] = thoughts
    if calls and not turn.get("tool_calls"):
        turn["tool_calls"] = calls
    return turn


def _is_excluded(turn: dict[str, Any]) -> bool:
    """Whether a turn or any of its spans is excluded from training. Turns are trained whole."""
    spans = [span for key in _SPAN_KEYS if isinstance(turn.get(key), list) for span in turn[key]]
    holders = [holder for holder in (turn, *spans) if isinstance(holder, dict)]
    return any(is_off(holder.get(flag)) for holder in holders for flag in _TRAINING_FLAGS)


def _calls(value: Any) -> list[Any]:
    value = parse_json(value) if isinstance(value, str) and value.strip() else value
    return value if isinstance(value, list) else [value] if value else []


def _joined(content: Any) -> Any:
    if isinstance(content, list):
        return "".join(map(_part_text, content))
    return "" if content is None else content


def _joined_if_any(content: Any) -> Any:
    return None if content is None else _joined(content)


def _part_text(part: Any) -> str:
    match part:
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": "text", "value": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise ValueError(f"has a part of type {kind!r}; only text is supported")
    raise ValueError('has a part that is not {"type": "text", "text": "..."}')


def _parsed(value: Any) -> Any:
    """Accept a value that is given as JSON text, and take blank text as no value."""
    if isinstance(value, str):
        return parse_json(value) if value.strip() else None
    return value


def _arguments(value: Any) -> Any:
    arguments = _parsed(value)
    return {} if arguments is None else arguments


def _nested(value: Any) -> Any:
    """Move the fields of a flat tool or tool call under ``function``."""
    if not isinstance(value, dict) or "function" in value:
        return value
    outer = {key: value[key] for key in ("type", "id") if key in value}
    return outer | {"function": {key: value[key] for key in value if key not in outer}}


Content = Annotated[_Text, BeforeValidator(_joined)]


class _Invocation(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: _Name
    arguments: Annotated[_Object, BeforeValidator(_arguments)] = {}


class _ToolCall(BaseModel):
    type: Literal["function"] = "function"
    id: _Text | None = None
    function: _Invocation


class _Message(BaseModel):
    role: Literal["system", "user", "assistant", "tool"]
    content: Content = ""
    tool_calls: list[Annotated[_ToolCall, BeforeValidator(_nested)]] | None = None
    name: _Text | None = None
    tool_call_id: _Text | None = None
    reasoning_content: Annotated[_Text | None, BeforeValidator(_joined_if_any)] = None
    weight: Literal[0] | None = None

    @model_validator(mode="after")
    def _check_turn(self) -> Self:
        self.tool_calls = self.tool_calls or None
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only an assistant turn can have tool calls")
        if self.role == "assistant" and not (self.content.strip() or self.tool_calls):
            raise ValueError("the assistant turn has neither text nor tool calls")
        if self.role == "user" and not self.content.strip():
            raise ValueError("the user turn has no content")
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("has no content")
        return self


class _Signature(BaseModel):
    model_config = ConfigDict(extra="allow")

    name: _Name


class _Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Annotated[_Signature, BeforeValidator(encodable)]


_CONTENT: TypeAdapter[str] = TypeAdapter(Content)
_AnyMessage = Annotated[_Message, BeforeValidator(in_openai_terms)]
_MESSAGES: TypeAdapter[list[_Message]] = TypeAdapter(
    Annotated[list[_AnyMessage], Field(min_length=1), BeforeValidator(_parsed)]
)
_TOOLS: TypeAdapter[list[_Tool] | None] = TypeAdapter(
    Annotated[list[Annotated[_Tool, BeforeValidator(_nested)]] | None, BeforeValidator(_parsed)]
)


def to_messages(value: Any, field: str) -> list[Message]:
    """Normalise the list of messages in ``field``, or raise ``DataError``."""
    return [message.model_dump(exclude_none=True) for message in validate(_MESSAGES, value, field)]


def to_turns(value: Any, field: str, role: str) -> list[Message]:
    """Normalise a list of messages, or the text of one from ``role``, which may be blank."""
    if isinstance(value, list) and role != "system":
        return to_messages(value, field)
    text = validate(_CONTENT, value, field)
    return [{"role": role, "content": text}] if text.strip() else []


def are_messages(value: Any) -> bool:
    """Whether a value looks like a list of messages, valid or not."""
    match value:
        case [{"role": _} | {"from": _}, *_]:
            return True
    return False


def to_tools(value: Any) -> tuple[Tool, ...]:
    """Normalise a list of tools, which may be absent, or raise ``DataError``."""
    return tuple(tool.model_dump() for tool in validate(_TOOLS, value, "tools") or ())
