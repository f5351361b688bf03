"""OpenAI's ``/v1/responses``, translated to and from the form of chat completions."""

import time
import uuid
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

from ratoon.core.errors import DataError
from ratoon.formats.chat_completions import Choice, read_choices
from ratoon.formats.chat_requests import Json

ENDINGS = ("response.completed", "response.incomplete")
"""The types of the events that hold a finished response."""

_STATEFUL = ("previous_response_id", "conversation", "prompt", "background")
_STATELESS = "needs a server that keeps responses. Send the whole conversation as input"
_NO_CHAT_FORM = ("include", "truncation", "max_tool_calls", "stream_options", "context_management")
_TEXT_TYPES = {"reasoning": "reasoning_text", "message": "output_text"}
_CUT_OFF = {"length": "max_output_tokens", "content_filter": "content_filter"}


class NoChatFormError(DataError):
    """A request may be valid, but depends on something that a chat request cannot hold."""


def response_id(given: object = None) -> str:
    """A new id, unless a server gave one that looks unique, by which it may know the response."""
    is_unique = isinstance(given, str) and given.startswith("resp_") and 20 < len(given) <= 256
    return str(given) if is_unique else f"resp_{uuid.uuid4().hex}"


def to_chat(body: Mapping[str, Any]) -> Json:
    """The chat request that asks the same. Fields that this does not know are kept as they are."""
    said = {k: v for k, v in body.items() if v is not None and k not in _NO_CHAT_FORM}
    for name in _STATEFUL:
        if said.pop(name, None):
            raise NoChatFormError(_STATELESS, field=name)
    reasoning, text = (_object(said.pop(name, {}), name) for name in ("reasoning", "text"))
    tools = _list(said.pop("tools", []), "tools")
    renamed = {
        "messages": _messages(said.pop("instructions", None), said.pop("input", None)),
        "tools": [_function(tool, f"tools[{at}]") for at, tool in enumerate(tools)] or None,
        "max_tokens": said.pop("max_output_tokens", None),
        "reasoning_effort": reasoning.get("effort"),
        "verbosity": text.get("verbosity"),
        "response_format": _format(text.get("format")),
        "stream_options": {"include_usage": True} if said.get("stream") else None,
    }
    if isinstance(said.get("tool_choice"), dict):
        said["tool_choice"] = _function(said["tool_choice"], "tool_choice")
    if "n" in said:
        raise DataError("is not supported", field="n")
    return said | {name: value for name, value in renamed.items() if value is not None}


def _messages(instructions: object, given: object) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    reasoning = ""
    for at, item in enumerate(_list(items or [], "input")):
        field = f"input[{at}]"
        match _object(item, field).get("type") or "message":
            case "message" if "role" in item:
                content = _content(item.get("content"), f"{field}.content")
                messages.append({"role": item["role"], "content": content})
            case "function_call":
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": None})
                messages[-1].setdefault("tool_calls", []).append(_call(item))
            case "function_call_output":
                content = _content(item.get("output"), f"{field}.output")
                result = {"role": "tool", "tool_call_id": item.get("call_id"), "content": content}
                messages.append(result)
            case "reasoning":
                reasoning += _reasoning(item)
                continue
            case "message" | "item_reference":
                raise NoChatFormError(f"has no role, and a reference {_STATELESS}", field=field)
            case other:
                raise NoChatFormError(f"the type {other!r:.50} is not supported", field=field)
        if reasoning and messages[-1]["role"] == "assistant":
            messages[-1]["reasoning_content"] = reasoning
        reasoning = ""
    if not messages:
        raise DataError("is needed", field="input")
    return messages


def _reasoning(item: Mapping[str, Any]) -> str:
    """An item's reasoning. A summary is not that, and only its author can read an encrypted one."""
    parts = item["content"] if isinstance(item.get("content"), list) else []
    return "".join(str(part.get("text") or "") for part in parts if isinstance(part, dict))


def _content(content: object, field: str) -> str | list[Json]:
    if isinstance(content, str):
        return content
    parts: list[Json] = []
    for part in _list(content, field):
        match part:
            case {"type": "input_text" | "output_text" | "text", "text": str(text)}:
                parts.append({"type": "text", "text": text})
            case {"type": "refusal", "refusal": str(text)}:
                parts.append({"type": "text", "text": text})
            case {"type": "input_image", "image_url": str(url)}:
                parts.append({"type": "image_url", "image_url": {"url": url}})
            case _:
                raise NoChatFormError("may hold only texts, and images with a URL", field=field)
    return parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else parts


def _function(tool: object, field: str) -> Json:
    fields = {name: value for name, value in _object(tool, field).items() if value is not None}
    if (kind := fields.pop("type", None)) != "function":
        raise NoChatFormError(f"must have the type function, not {kind!r:.50}", field=field)
    return {"type": "function", "function": fields}


def _format(given: object) -> object:
    match given:
        case {"type": "json_schema", **schema}:
            return {"type": "json_schema", "json_schema": schema}
    return given


def _call(item: Mapping[str, Any]) -> Json:
    function = {"name": item.get("name"), "arguments": item.get("arguments") or ""}
    return {"id": item.get("call_id"), "type": "function", "function": function}


def _object(value: object, field: str) -> Json:
    if not isinstance(value, dict):
        raise DataError("must be an object", field=field)
    return value


def _list(value: object, field: str) -> list[Any]:
    if not isinstance(value, list):
        raise DataError("must be a list", field=field)
    return value


def read_response(response: object) -> Choice | None:
    """The answer in a response, or ``None`` if it has failed or is not finished."""
    fields = _object(response, "response")
    if fields.get("status") not in (None, "completed", "incomplete"):
        return None
    items = [_object(item, "output") for item in _list(fields.get("output"), "output")]
    calls = [_call(item) for item in items if item.get("type") == "function_call"]
    parts = (
        _object(part, "content")
        for item in items
        if item.get("type") == "message"
        for part in _list(item.get("content"), "content")
    )
    content = "".join(str(part.get("text") or part.get("refusal") or "") for part in parts)
    ending = "length" if fields.get("status") == "incomplete" else "tool_calls" if calls else "stop"
    reasoning = "".join(_reasoning(item) for item in items if item.get("type") == "reasoning")
    message = {"content": content, "tool_calls": calls, "reasoning_content": reasoning}
    return read_choices([{"choices": [{"message": message, "finish_reason": ending}]}])[0]


class ResponseWriter:
    """Writes a completion, or its chunks, as the response to a request."""

    def __init__(self, request: Json) -> None:
        defaults: Json = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
        echoed = (*defaults, "instructions", "metadata", "temperature", "top_p", "text", "model")
        self._head = defaults | {k: request[k] for k in echoed if request.get(k) is not None}
        self._head |= {"object": "response", "created_at": int(time.time()), "error": None}
        self._chunks: list[Json] = []
        self._numbers = count()
        self._texts: dict[str, str] = {}
        """The id of the reasoning and of the message, in the order in which they began."""

    def whole(self, completion: Json) -> Json:
        self._note(completion)
        return self._response()

    def events(self, chunk: Json) -> Iterator[Json]:
        """The events that one chunk causes. Text is sent as it comes, and tool calls at the end."""
        self._note(chunk)
        if len(self._chunks) == 1:
            begun = self._head | {"status": "in_progress", "output": []}
            yield self._event("created", response=begun)
            yield self._event("in_progress", response=begun)
        for choice in read_choices([chunk]):
            for kind, text in (("reasoning", choice.reasoning), ("message", choice.content)):
                if text:
                    yield from self._open(kind)
                    yield self._text_event(kind, "delta", delta=text)

    def last_events(self) -> Iterator[Json]:
        if not (self._texts.get("message") or read_choices(self._chunks)[0].tool_calls):
            yield from self._open("message")
        response = self._response()
        for index, item in enumerate(response["output"]):
            if (kind := item["type"]) in _TEXT_TYPES:
                (part,) = item["content"]
                yield self._text_event(kind, "done", text=part["text"])
                yield self._event("content_part.done", part=part, **self._place(kind))
            else:
                place, text = {"item_id": item["id"], "output_index": index}, item["arguments"]
                begun = item | {"arguments": "", "status": "in_progress"}
                yield self._event("output_item.added", item=begun, output_index=index)
                yield self._event("function_call_arguments.delta", delta=text, **place)
                whole = {"name": item["name"], "arguments": text}
                yield self._event("function_call_arguments.done", **whole, **place)
            yield self._event("output_item.done", item=item, output_index=index)
        yield self._event(response["status"], response=response)

    def _note(self, chunk: Json) -> None:
        self._chunks.append(chunk)
        self._head |= {k: chunk[k] for k in ("id", "model", "system_fingerprint") if chunk.get(k)}

    def _open(self, kind: str) -> Iterator[Json]:
        if kind not in self._texts:
            item = self._item(kind)
            yield self._event("output_item.added", item=item, output_index=len(self._texts) - 1)
            yield self._event("content_part.added", part=_text_part(kind, ""), **self._place(kind))

    def _item(self, kind: str, *content: Json, status: str = "in_progress") -> Json:
        prefix = "msg" if kind == "message" else "rs"
        own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
        key = self._texts.setdefault(kind, f"{prefix}_{uuid.uuid4().hex}")
        return {"type": kind, "id": key, **own, "status": status, "content": list(content)}

    def _place(self, kind: str) -> Json:
        index = [*self._texts].index(kind)
        return {"item_id": self._texts[kind], "output_index": index, "content_index": 0}

    def _text_event(self, kind: str, step: str, **text: str) -> Json:
        own: Json = {"logprobs": []} if kind == "message" else {}
        return self._event(f"{_TEXT_TYPES[kind]}.{step}", **text, **own, **self._place(kind))

    def _response(self) -> Json:
        choice = read_choices(self._chunks)[0]
        reason = _CUT_OFF.get(choice.finish_reason or "")
        status = "incomplete" if reason else "completed"
        output = [
            {"type": "function_call", "id": f"fc_{uuid.uuid4().hex}", "call_id": call["id"]}
            | {"status": status, **call["function"]}
            for call in choice.tool_calls
        ]
        texts = {"reasoning": choice.reasoning, "message": choice.content}
        kinds = [kind for kind, text in texts.items() if text or (kind == "message" and not output)]
        output[:0] = [
            self._item(kind, _text_part(kind, texts[kind]), status=status)
            for kind in dict.fromkeys([*self._texts, *kinds])
        ]
        used = [chunk["usage"] for chunk in self._chunks if isinstance(chunk.get("usage"), dict)]
        return self._head | {
            "status": status,
            "incomplete_details": {"reason": reason} if reason else None,
            "output": output,
            "usage": _usage(used[-1] if used else {}),
        }

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _text_part(kind: str, text: str) -> Json:
    part: Json = {"type": _TEXT_TYPES[kind], "text": text}
    return part | {"annotations": []} if kind == "message" else part


def _usage(used: Json) -> Json:
    return {
        "input_tokens": used.get("prompt_tokens") or 0,
        "input_tokens_details": {"cached_tokens": 0},
        "output_tokens": used.get("completion_tokens") or 0,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": used.get("total_tokens") or 0,
    }
