"""Listening to the chat completions and responses of an ``openai`` client."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, wraps
from typing import Any, TypeVar

from openai import APIResponse, AsyncAPIResponse, AsyncOpenAI, AsyncStream, OpenAI, Stream
from pydantic import BaseModel

from ratoon.core.errors import ConfigError, DataError, describe
from ratoon.formats.chat_completions import Choice, read_choices
from ratoon.formats.openai_responses import ENDINGS, read_response, response_id, to_chat
from ratoon.store.captures import Capture

logger = logging.getLogger(__name__)

Client = TypeVar("Client", OpenAI, AsyncOpenAI)

Begin = Callable[[object, object, object], Capture]
"""From the messages and the tools of a request to its unanswered call."""

Keep = Callable[[Capture], object]


def recording(client: Client, begin: Begin, keep: Keep) -> Client:
    """A copy of the client that hands ``keep`` each answered call. So do the copy's copies."""
    if not isinstance(client, OpenAI | AsyncOpenAI):
        raise ConfigError(
            f"Only an OpenAI or AsyncOpenAI client can be wrapped, not {type(client).__name__}. "
            "Record other models' calls with record()."
        )
    listen = _listen_async if isinstance(client, AsyncOpenAI) else _listen

    def copy(original: Any, **options: Any) -> Any:
        made = type(original).copy(original, **options)
        made.copy = made.with_options = partial(copy, made)
        for api, kind in ((made.chat.completions, _Exchange), (made.responses, _ResponseExchange)):
            for name in ("create", "parse"):  # stream() and raw responses go through these two
                setattr(api, name, listen(getattr(api, name), partial(kind, begin, keep)))
        return made

    wrapped: Client = copy(client)
    return wrapped


class _Exchange:
    """One request, copied before the agent can change it, and its answer so far."""

    def __init__(self, begin: Begin, keep: Keep, request: dict[str, Any]) -> None:
        for name in ("messages", "input", "tools"):
            if isinstance(request.get(name), Iterator):
                request[name] = list(request[name])
        self._keep, self._is_over = keep, False
        self._call: Capture | None = None
        self._parts: list[dict[str, Any]] = []
        self._is_streamed = bool(request.get("stream"))
        with self._harmless():
            request = self._as_chat(request)
            if (request.get("n") or 1) != 1:
                raise DataError("must be 1, since a call has one reward", field="n")
            call = begin(request.get("messages"), request.get("tools"), request.get("user"))
            settings = {name: request.get(name) for name in ("model", "temperature")}
            self._call = replace(
                call,
                extra={k: v for k, v in settings.items() if isinstance(v, str | int | float)},
            )

    def add(self, part: Any) -> bool:
        """Note the answer or a chunk of it, and say whether that ends it."""
        with self._harmless():
            if self._call:
                return self._note(part, self._call)
        return False

    def finish(self, answer: Any = None) -> None:
        """Keep the call, once, with its whole ``answer`` or else with the chunks so far."""
        if self._is_over or self._call is None:
            return
        self._is_over = True
        with self._harmless():
            if answer is not None:
                if self._is_streamed or isinstance(answer, APIResponse | AsyncAPIResponse):
                    raise DataError("a raw response that is streamed cannot be listened to")
                self.add(answer if isinstance(answer, BaseModel) else answer.parse())
            if self._call:
                self._keep(self._answered(self._call))

    def _as_chat(self, request: dict[str, Any]) -> dict[str, Any]:
        return request

    def _note(self, part: Any, call: Capture) -> bool:
        self._parts.append(part.model_dump(exclude_none=True, warnings=False))
        part.id = call.id
        return any(choice.finish_reason for choice in part.choices or ())

    def _choice(self) -> Choice | None:
        return next(iter(read_choices(self._parts)), None)

    def _answered(self, call: Capture) -> Capture:
        choice = self._choice()
        if not choice or (self._is_streamed and not choice.finish_reason):
            raise DataError("the response ended before the answer did")
        extra = {"upstreamId": self._parts[-1].get("id"), **choice.logged}
        return replace(
            call, reply=choice.content, tool_calls=choice.tool_calls, extra={**call.extra, **extra}
        )

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        """Turn a recording error into a warning, so that the agent still gets its answer."""
        try:
            yield
        except Exception as error:
            logger.warning("A call was not recorded: %s", describe(error))
            self._call = None


class _ResponseExchange(_Exchange):
    """The call takes the response's id, which a later request may refer to."""

    _FIELDS = (
        *("model", "temperature", "user", "instructions", "input", "tools"),
        *("previous_response_id", "conversation", "prompt", "background"),
    )

    def _as_chat(self, request: dict[str, Any]) -> dict[str, Any]:
        # The SDK marks what is left out with objects of its own, which are false.
        given = {k: v for k in self._FIELDS if (v := request.get(k)) or v == 0}
        return to_chat(json.loads(json.dumps(given, default=_plain)))

    def _note(self, part: Any, call: Capture) -> bool:
        response = getattr(part, "response", None) if self._is_streamed else part
        if response is None:
            return False
        if not self._parts:
            self._call = call = replace(call, id=response_id(response.id))
        self._parts.append(response.model_dump(exclude_none=True, warnings=False))
        response.id = call.id
        return self._is_streamed and part.type in ENDINGS

    def _choice(self) -> Choice | None:
        return read_response(self._parts[-1]) if self._parts else None


def _plain(value: Any) -> Any:
    """Such as an item of the last response, as the client returned it."""
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", exclude_none=True, warnings=False)
    return dict(value) if isinstance(value, Mapping) else list(value)


_Start = Callable[[dict[str, Any]], _Exchange]


def _listen(method: Callable[..., Any], start: _Start) -> Callable[..., Any]:
    @wraps(method)
    def listening(**request: Any) -> Any:
        exchange = start(request)
        answer = method(**request)
        if isinstance(answer, Stream):
            return _Stream(answer, exchange)
        exchange.finish(answer)
        return answer

    return listening


def _listen_async(method: Callable[..., Any], start: _Start) -> Callable[..., Any]:
    @wraps(method)
    async def listening(**request: Any) -> Any:
        exchange = start(request)
        answer = await method(**request)
        if isinstance(answer, AsyncStream):
            return _AsyncStream(answer, exchange)
        await asyncio.to_thread(exchange.finish, answer)
        return answer

    return listening


class _Stream(Stream[Any]):
    """Records the call before it yields the answer's last chunk."""

    def __init__(self, stream: Stream[Any], exchange: _Exchange) -> None:
        def chunks() -> Iterator[Any]:
            for chunk in stream:
                if exchange.add(chunk):
                    exchange.finish()
                yield chunk
            exchange.finish()

        self.response, self._stream, self._chunks = stream.response, stream, chunks()

    def close(self) -> None:
        self._stream.close()

    def __iter__(self) -> Iterator[Any]:
        return self._chunks

    def __next__(self) -> Any:
        return next(self._chunks)


class _AsyncStream(AsyncStream[Any]):
    def __init__(self, stream: AsyncStream[Any], exchange: _Exchange) -> None:
        async def chunks() -> AsyncIterator[Any]:
            async for chunk in stream:
                if exchange.add(chunk):
                    await asyncio.to_thread(exchange.finish)
                yield chunk
            exchange.finish()

        self.response, self._stream, self._chunks = stream.response, stream, chunks()

    async def close(self) -> None:
        await self._stream.close()

    def __aiter__(self) -> AsyncIterator[Any]:
        return self._chunks

    async def __anext__(self) -> Any:
        return await anext(self._chunks)
