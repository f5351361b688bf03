"""The answers of OpenAI's ``/v1/chat/completions``, whole or in chunks."""

import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from pydantic import BaseModel, TypeAdapter

from ratoon.core.episodes import ToolCall
from ratoon.core.validation import validate
from ratoon.formats.chat_requests import Json
from ratoon.formats.json_text import to_json


@dataclass(frozen=True)
class Choice:
    """One answer."""

    content: str
    tool_calls: tuple[Json, ...] = ()
    """In OpenAI's wire format: each has an id, and its arguments as JSON text."""
    finish_reason: str | None = "stop"
    logprob: float | None = None
    """The log-probability of a classifier's label, which is sent as if it were one token."""

    @classmethod
    def of(cls, content: str, calls: Sequence[ToolCall] = (), cut_off: bool = False) -> Self:
        """A model's answer, whose calls are given ids."""
        sent = tuple(
            _call(f"call_{uuid.uuid4().hex[:24]}", call.name, to_json(call.arguments))
            for call in calls
        )
        return cls(content, sent, "length" if cut_off else "tool_calls" if calls else "stop")

    @property
    def logprobs(self) -> Json | None:
        if self.logprob is None:
            return None
        token = {"token": self.content, "logprob": self.logprob, "bytes": [*self.content.encode()]}
        return {"content": [token | {"top_logprobs": []}], "refusal": None}

    @property
    def message(self) -> Json:
        if not self.tool_calls:
            return {"role": "assistant", "content": self.content}
        calls = list(self.tool_calls)
        return {"role": "assistant", "content": self.content or None, "tool_calls": calls}


def completion_id() -> str:
    return f"chatcmpl-{uuid.uuid4().hex}"


def heading(model: str) -> Json:
    """The fields that a completion, or all the chunks of one, begin with."""
    return {"id": completion_id(), "created": int(time.time()), "model": model}


def usage(prompt_tokens: int, completion_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }


def completion(head: Json, choices: Sequence[Choice], used: Json | None = None) -> Json:
    """A whole answer, under a `heading` and with its `usage`."""
    listed = [
        {"index": i, "message": c.message, "finish_reason": c.finish_reason, "logprobs": c.logprobs}
        for i, c in enumerate(choices)
    ]
    return head | {"object": "chat.completion", "choices": listed, "usage": used}


def chunk(
    head: Json,
    index: int,
    delta: Json,
    finish_reason: str | None = None,
    logprobs: Json | None = None,
) -> Json:
    """A piece of one choice."""
    choice = {"index": index, "delta": delta, "finish_reason": finish_reason, "logprobs": logprobs}
    return head | {"object": "chat.completion.chunk", "choices": [choice]}


def last_chunks(head: Json, index: int, choice: Choice, sent: int = 0) -> list[Json]:
    """The chunks that finish a choice, of whose content ``sent`` characters are already sent."""
    deltas: list[Json] = [{"content": rest}] if (rest := choice.content[sent:]) else []
    deltas += [{"tool_calls": [{"index": at} | call]} for at, call in enumerate(choice.tool_calls)]
    pieces = [chunk(head, index, delta) for delta in deltas]
    return [*pieces, chunk(head, index, {}, choice.finish_reason, choice.logprobs)]


def usage_chunk(head: Json, used: Json) -> Json:
    return head | {"object": "chat.completion.chunk", "choices": [], "usage": used}


class _Function(BaseModel):
    name: str | None = None
    arguments: str | Json | None = None


class _Call(BaseModel):
    index: int | None = None
    id: str | None = None
    function: _Function = _Function()


class _Message(BaseModel):
    content: str | None = None
    tool_calls: list[_Call] | None = None


class _Piece(BaseModel):
    index: int = 0
    message: _Message | None = None
    delta: _Message | None = None
    finish_reason: str | None = None

    @property
    def said(self) -> _Message:
        return self.message or self.delta or _Message()


class _Body(BaseModel):
    choices: list[_Piece]


_BODY = TypeAdapter(_Body)


def read_choices(bodies: Iterable[Any]) -> list[Choice]:
    """The choices of one completion, or of all its chunks. Anything else is a ``DataError``."""
    pieces: dict[int, list[_Piece]] = defaultdict(list)
    for body in bodies:
        for piece in validate(_BODY, body).choices:
            pieces[piece.index].append(piece)
    return [_joined(pieces[index]) for index in sorted(pieces)]


def _joined(pieces: Sequence[_Piece]) -> Choice:
    parts: dict[int, list[_Call]] = defaultdict(list)
    for piece in pieces:
        for part in piece.said.tool_calls or ():
            parts[len(parts) if part.index is None else part.index].append(part)
    calls = tuple(
        _call(
            _first(part.id for part in call),
            _first(part.function.name for part in call),
            "".join(_text(part.function.arguments) for part in call),
        )
        for call in parts.values()
    )
    content = "".join(piece.said.content or "" for piece in pieces)
    return Choice(content, calls, _first(piece.finish_reason for piece in pieces) or None)


def _call(key: str, name: str, arguments: str) -> Json:
    return {"id": key, "type": "function", "function": {"name": name, "arguments": arguments}}


def _first(texts: Iterable[str | None]) -> str:
    return next(filter(None, texts), "")


def _text(arguments: str | Json | None) -> str:
    return to_json(arguments) if isinstance(arguments, dict) else arguments or ""
