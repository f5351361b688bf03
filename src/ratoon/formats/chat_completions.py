"""The answers of OpenAI's ``/v1/chat/completions``, whole or in chunks."""

import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import BaseModel, TypeAdapter, model_validator

from ratoon.core.task import Reply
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
    reasoning: str = ""

    @classmethod
    def of(cls, reply: Reply, parallel_calls: bool = True) -> Self:
        """A model's answer, whose calls are given ids."""
        calls = tuple(
            _call(f"call_{uuid.uuid4().hex[:24]}", call.name, to_json(call.arguments))
            for call in reply.tool_calls[: None if parallel_calls else 1]
        )
        ending = "length" if reply.cut_off else "tool_calls" if calls else "stop"
        return cls(reply.text, calls, ending, reasoning=reply.reasoning)

    @property
    def logged(self) -> Json:
        """The fields that a logged call has beside the answer's text and tool calls."""
        reasoning = {"reasoning": self.reasoning} if self.reasoning else {}
        return {"finishReason": self.finish_reason, **reasoning}

    @property
    def logprobs(self) -> Json | None:
        if self.logprob is None:
            return None
        token = {"token": self.content, "logprob": self.logprob, "bytes": [*self.content.encode()]}
        return {"content": [token | {"top_logprobs": []}], "refusal": None}

    @property
    def message(self) -> Json:
        said: Json = {"role": "assistant", "content": self.content}
        if self.reasoning:
            said["reasoning_content"] = self.reasoning
        if self.tool_calls:
            said |= {"content": self.content or None, "tool_calls": list(self.tool_calls)}
        return said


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


def text_deltas(reasoning: str, content: str) -> list[Json]:
    """A delta for each of the two that is not empty."""
    texts = {"reasoning_content": reasoning, "content": content}
    return [{key: text} for key, text in texts.items() if text]


def last_chunks(
    head: Json, index: int, choice: Choice, sent: int = 0, reasoned: int = 0
) -> list[Json]:
    """The chunks that finish a choice, after so many characters of its content and reasoning."""
    deltas = text_deltas(choice.reasoning[reasoned:], choice.content[sent:])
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


class _Part(BaseModel):
    type: Literal["text", "thinking"]
    text: str = ""
    thinking: "str | list[_Part]" = ""

    @property
    def thought(self) -> str:
        parts = self.thinking
        return parts if isinstance(parts, str) else "".join(part.text for part in parts)


class _Message(BaseModel):
    content: str | None = None
    tool_calls: list[_Call] | None = None
    reasoning_content: Any = None
    reasoning: Any = None

    @model_validator(mode="before")
    @classmethod
    def _without_parts(cls, sent: Any) -> Any:
        """Mistral sends the reasoning and the text as a list of parts."""
        if not (isinstance(sent, dict) and isinstance(sent.get("content"), list)):
            return sent
        parts = list(map(_Part.model_validate, sent["content"]))
        thought = "".join(part.thought for part in parts) or sent.get("reasoning")
        return sent | {"content": "".join(part.text for part in parts), "reasoning": thought}

    @property
    def thought(self) -> str:
        """The reasoning, which servers send under either name."""
        return _first(t for t in (self.reasoning_content, self.reasoning) if isinstance(t, str))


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
    ending = _first(piece.finish_reason for piece in pieces) or None
    return Choice(content, calls, ending, reasoning="".join(p.said.thought for p in pieces))


def _call(key: str, name: str, arguments: str) -> Json:
    return {"id": key, "type": "function", "function": {"name": name, "arguments": arguments}}


def _first(texts: Iterable[str | None]) -> str:
    return next(filter(None, texts), "")


def _text(arguments: str | Json | None) -> str:
    return to_json(arguments) if isinstance(arguments, dict) else arguments or ""
