"""The body of a request to OpenAI's ``/v1/chat/completions``."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter

from ratoon.core.episodes import Message, Tool
from ratoon.core.errors import DataError
from ratoon.core.validation import encodable, validate
from ratoon.formats.json_text import to_json
from ratoon.formats.log_episodes import logged_prompt
from ratoon.formats.messages import Content, to_tools

Json = dict[str, Any]

MAX_CHOICES = 16
MAX_STOPS = 16
MAX_STOP_CHARS = 256
MAX_SCHEMA_CHARS = 100_000

_NO_OP_VALUES: Json = {
    "logit_bias": {},
    "logprobs": False,
    "top_logprobs": 0,
    "modalities": ["text"],
}
"""Unsupported parameters, which are accepted only with the value that has no effect."""

_IGNORED = {
    *("model", "stream", "stream_options", "user", "safety_identifier", "metadata", "store"),
    *("service_tier", "prompt_cache_key", "prompt_cache_retention", "prediction"),
    *("frequency_penalty", "presence_penalty", "reasoning_effort", "verbosity"),
}
"""Parameters that have no bearing on what is answered, and hints that clients send by default."""


class _Function(BaseModel):
    name: str
    arguments: str | Json = ""


class _ToolCall(BaseModel):
    id: str | None = None
    function: _Function


class _Message(BaseModel):
    """A request's message. Unlike training data it may be empty, as a model's reply can be."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    name: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None


_MESSAGES: TypeAdapter[list[_Message]] = TypeAdapter(Annotated[list[_Message], Field(min_length=1)])
_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARS)]
_Stops = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


class ChatRequest(BaseModel):
    """What a model is asked. A setting that the request leaves open is ``None``."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    messages: tuple[Message, ...]
    """Normalised as chat templates take them, and exactly as they are when read back from a log."""
    tools: tuple[Tool, ...] = ()
    """The tools that the model may call."""
    reply_schema: Json | None = None
    """The JSON schema that the reply must fit, unless it is cut off."""
    must_call: bool = False
    """Whether ``reply_schema`` describes a tool call, ``{"name": ..., "arguments": ...}``."""
    parallel_tool_calls: bool = True
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    stop: Annotated[tuple[_Stop, ...], Field(max_length=MAX_STOPS), _Stops] | None = None
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1


_REQUEST = TypeAdapter(ChatRequest)
_SETTINGS = ("parallel_tool_calls", "max_tokens", "temperature", "top_p", "stop", "seed", "n")


def read_request(body: Mapping[str, Any]) -> ChatRequest:
    """Check a request, or raise a ``DataError`` that names the parameter at fault."""
    said = {name: value for name, value in body.items() if value is not None}
    if "max_completion_tokens" in said:
        said["max_tokens"] = said.pop("max_completion_tokens")
    settings = {name: said.pop(name) for name in _SETTINGS if name in said}
    messages = validate(_MESSAGES, said.pop("messages", None), "messages")
    prompt = logged_prompt(None, None, [message.model_dump() for message in messages])
    tools = to_tools(said.pop("tools", None))
    choice = said.pop("tool_choice", "auto")
    call, text = _call_schema(choice, tools), _text_schema(said.pop("response_format", None))
    for name in said.keys() - _IGNORED:
        if name not in _NO_OP_VALUES or said[name] != _NO_OP_VALUES[name]:
            raise DataError("is not supported", field=name[:100])
    # A reply that must fit a schema has no way to hold a call.
    if text and not call and tools and choice != "none":
        problem = 'cannot be combined with tools, unless tool_choice is "none"'
        raise DataError(problem, field="response_format")
    if len(to_json(call or text)) > MAX_SCHEMA_CHARS:
        problem = f"a schema may have {MAX_SCHEMA_CHARS:,} characters"
        raise DataError(problem, field="tools" if call else "response_format")
    request = {
        "messages": encodable(list(prompt)),
        "tools": () if choice == "none" else tools,
        "reply_schema": call or text,
        "must_call": call is not None,
    }
    return validate(_REQUEST, request | settings)


def wire_messages(messages: Sequence[Message]) -> list[Json]:
    """Messages as an endpoint takes them, with the arguments of each tool call as JSON text."""
    return [
        message | {"tool_calls": list(map(_wire_call, message["tool_calls"]))}
        if message.get("tool_calls")
        else message
        for message in messages
    ]


def _wire_call(call: Json) -> Json:
    arguments = call["function"].get("arguments", {})
    text = arguments if isinstance(arguments, str) else to_json(arguments)
    return {"id": "call"} | call | {"function": call["function"] | {"arguments": text}}


def _text_schema(response_format: Any) -> Json | None:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema or {"title": "any JSON"}
    problem = "must have the type text, json_object, or json_schema with json_schema.schema"
    raise DataError(problem, field="response_format")


def _call_schema(choice: Any, tools: Sequence[Tool]) -> Json | None:
    functions = [tool["function"] for tool in tools]
    match choice:
        case "auto" | "none":
            return None
        case {"type": "function", "function": {"name": name}}:
            functions = [function for function in functions if function["name"] == name]
        case _ if choice != "required":
            raise DataError("must be auto, none, required or a function", field="tool_choice")
    if not functions:
        raise DataError("asks for a tool that is not among the tools", field="tool_choice")
    return {"anyOf": [_call_of(place, function) for place, function in enumerate(functions)]}


def _call_of(place: int, function: Json) -> Json:
    parameters = function.get("parameters") or {"additionalProperties": False}
    if not isinstance(parameters, dict):
        raise DataError("a function's parameters must be a JSON schema", field="tools")
    # The $id makes each $ref resolve within the tool's schema, and not in the enclosing one.
    arguments = {"$id": f"tool{place}.json", "type": "object"} | parameters
    return {
        "type": "object",
        "properties": {"name": {"const": function["name"]}, "arguments": arguments},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }
