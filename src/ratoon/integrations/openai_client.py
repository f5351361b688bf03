"""Listening to the chat completions of an ``openai`` client."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, wraps
from typing import Any, TypeVar

from openai import APIResponse, AsyncAPIResponse, AsyncOpenAI, AsyncStream, OpenAI, Stream
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from ratoon.core.errors import ConfigError, DataError, describe
from ratoon.formats.chat_completions import read_choices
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
    start = partial(_Exchange, begin, keep)

    def copy(original: Any, **options: Any) -> Any:
        made = type(original).copy(original, **options)
        made.copy = made.with_options = partial(copy, made)
        completions = made.chat.completions  # whose stream() and raw responses go through these two
        for name in ("create", "parse"):
            setattr(completions, name, listen(getattr(completions, name), start))
            setattr(made.responses, name, _unrecorded(getattr(made.responses, name)))
        return made

    wrapped: Client = copy(client)
    return wrapped


class _Exchange:
    """One request, copied before the agent can change it, and its answer so far."""

    def __init__(self, begin: Begin, keep: Keep, request: dict[str, Any]) -> None:
        for name in ("messages", "tools"):
            if isinstance(request.get(name), Iterator):
                request[name] = list(request[name])
        self._keep, self._is_over = keep, False
        self._call: Capture | None = None
        self._parts: list[dict[str, Any]] = []
        self._is_streamed = bool(request.get("stream"))
        with self._harmless():
            if (request.get("n") or 1) != 1:
                raise DataError("must be 1, since a call has one reward", field="n")
            call = begin(request.get("messages"), request.get("tools"), request.get("user"))
            settings = {name: request.get(name) for name in ("model", "temperature")}
            self._call = replace(
                call,
                extra={k: v for k, v in settings.items() if isinstance(v, str | int | float)},
            )

    def add(self, part: ChatCompletion | ChatCompletionChunk) -> bool:
        """Note the answer or a chunk of it, and say whether that ends it."""
        with self._harmless():
            if self._call:
                self._parts.append(part.model_dump(exclude_none=True, warnings=False))
                part.id = self._call.id
                return any(choice.finish_reason for choice in part.choices or ())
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
                self.add(answer if isinstance(answer, ChatCompletion) else answer.parse())
            if self._call:
                self._keep(self._answered(self._call))

    def _answered(self, call: Capture) -> Capture:
        choices = read_choices(self._parts)
        if not choices or (self._is_streamed and not choices[0].finish_reason):
            raise DataError("the response ended before the answer did")
        choice = choices[0]
        extra = {"upstreamId": self._parts[-1].get("id"), "finishReason": choice.finish_reason}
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


def _unrecorded(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def warning(**request: Any) -> Any:
        logger.warning("A call was not recorded: for the Responses API, use Recorder.record.")
        return method(**request)

    return warning


class _Stream(Stream[ChatCompletionChunk]):
    """Records the call before it yields the answer's last chunk."""

    def __init__(self, stream: Stream[ChatCompletionChunk], exchange: _Exchange) -> None:
        def chunks() -> Iterator[ChatCompletionChunk]:
            for chunk in stream:
                if exchange.add(chunk):
                    exchange.finish()
                yield chunk
            exchange.finish()

        self.response, self._stream, self._chunks = stream.response, stream, chunks()

    def close(self) -> None:
        self._stream.close()

    def __iter__(self) -> Iterator[ChatCompletionChunk]:
        return self._chunks

    def __next__(self) -> ChatCompletionChunk:
        return next(self._chunks)


class _AsyncStream(AsyncStream[ChatCompletionChunk]):
    def __init__(self, stream: AsyncStream[ChatCompletionChunk], exchange: _Exchange) -> None:
        async def chunks() -> AsyncIterator[ChatCompletionChunk]:
            async for chunk in stream:
                if exchange.add(chunk):
                    await asyncio.to_thread(exchange.finish)
                yield chunk
            exchange.finish()

        self.response, self._stream, self._chunks = stream.response, stream, chunks()

    async def close(self) -> None:
        await self._stream.close()

    def __aiter__(self) -> AsyncIterator[ChatCompletionChunk]:
        return self._chunks

    async def __anext__(self) -> ChatCompletionChunk:
        return await anext(self._chunks)
