"""Playing against an OpenAI-compatible endpoint, which can be scored and not trained."""

import asyncio
import copy
import json
import textwrap
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any
from urllib.parse import urlsplit

import openai

from ratoon.core.backend import Sampling
from ratoon.core.episodes import Episode, Message, Problem, Tool, Turn
from ratoon.core.errors import ModelError, ServiceError
from ratoon.core.messages import THINK, split_reasoning, with_reasoning
from ratoon.core.seeds import derive_seed
from ratoon.core.servers import OPENAI_URL
from ratoon.core.task import EventLoop, Reply, Task
from ratoon.formats.chat_completions import Choice, read_choices
from ratoon.formats.chat_requests import wire_messages
from ratoon.formats.json_text import to_json
from ratoon.rollout.player import BasePlayer
from ratoon.rollout.policy import ForcedCall, check_call, set_aside, told
from ratoon.services.openai_server import OpenAiServer, status_of
from ratoon.tokens.reader import Framing, Reader

MAX_UNANSWERED = 16
"""Requests in a row that get no answer at all, after which the server is taken to be gone.
The same number of server errors in a row ends the work too."""

Ask = Callable[[Mapping[str, Any]], Awaitable[Choice]]
"""Answers the body of a chat completion request, less its model."""

_FATAL_STATUSES = (401, 402, 403, 404, 405, 429)
_FATAL_PARAMETERS = ("model", "temperature", "top_p", "seed")
"""With these statuses, or these parameters at fault, every request would fail alike."""

_SEEDS = 2**31
"""Every server takes a seed below this."""

_READER = Reader(Framing(before=""))


class _NoCompletionError(ModelError):
    """The server took a request, and answered with something else."""


class Endpoint:
    """One model at a server. A request that fails raises `ModelError`.

    What would fail every request raises `ServiceError`.

    Args:
        url: Such as ``http://localhost:8080/v1``.
        model: Its name there. Without one, `check` takes the only one that the server lists.
        key: Empty if none is needed. It is struck from the server's error messages.
        concurrency: Requests under way at once.

    Attributes:
        seconds: How long each answer took, with retries and without time in the queue.
    """

    def __init__(self, url: str, model: str, key: str, concurrency: int) -> None:
        self.url, self.model = url, model
        self.seconds: list[float] = []
        self.server = OpenAiServer(url, key)
        self._turn = asyncio.Semaphore(concurrency)
        self._unanswered = MAX_UNANSWERED  # a server that has never answered gets one chance
        self._server_errors = 0

    async def check(self) -> None:
        """Ask for one token, so that a wrong address, name or key shows before any long work."""
        self.model = self.model or await self._only_model()
        async with self.session() as ask:
            try:
                await ask({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1})
            except _NoCompletionError as error:
                raise ServiceError(f"{error}.") from None
            except ModelError:
                pass  # a model that reasons may refuse to stop so soon
        self.seconds.clear()

    @asynccontextmanager
    async def session(self) -> AsyncIterator[Ask]:
        """Requests that share their connections."""
        async with self.server.client() as client:
            yield partial(self._ask, client.chat.completions.with_raw_response.create)

    async def _ask(
        self, create: Callable[..., Awaitable[Any]], request: Mapping[str, Any]
    ) -> Choice:
        body = {"model": self.model, **request}
        if urlsplit(self.url).hostname == urlsplit(OPENAI_URL).hostname:
            body["max_completion_tokens"] = body.pop("max_tokens")  # which not all others know
        async with self._turn:
            began = time.perf_counter()
            content = await self._send(partial(create, **body))
            seconds = time.perf_counter() - began
        try:
            match answer := json.loads(content):
                case {"choices": [{"message": dict()}]}:
                    self.seconds.append(seconds)
                    return read_choices([answer])[0]
        except (ValueError, RecursionError):
            pass
        raise _NoCompletionError(f"{self.url} sent something other than a chat completion")

    async def _only_model(self) -> str:
        names = []
        with suppress(ModelError, ValueError, LookupError, TypeError, RecursionError):
            async with self.server.client() as client:
                content = await self._send(client.models.with_raw_response.list)
            names = [str(model["id"]) for model in json.loads(content)["data"]]
        if len(names) != 1:
            listed = textwrap.shorten(", ".join(names), 200) or "no models"
            raise ServiceError(f"{self.url} lists {listed}. Name one, as {self.url}#MODEL.")
        return names[0]

    async def _send(self, request: Callable[[], Awaitable[Any]]) -> bytes:
        try:
            content = await self.server.send(request)
        except openai.APIStatusError as error:
            self._unanswered = 0
            self._server_errors += error.status_code >= 500
            raise self._explain(error) from None
        except openai.APIConnectionError as error:
            self._unanswered += 1
            problem = self.server.silence(error)
            is_gone = self._unanswered >= MAX_UNANSWERED
            raise (ServiceError(f"{problem}.") if is_gone else ModelError(problem)) from None
        self._unanswered = self._server_errors = 0
        return content

    def _explain(self, error: openai.APIStatusError) -> Exception:
        problem = self.server.refusal(error)
        is_fatal = status_of(error) in _FATAL_STATUSES or error.param in _FATAL_PARAMETERS
        if is_fatal or self._server_errors >= MAX_UNANSWERED:
            return ServiceError(f"{problem}.")
        return ModelError(problem)


@dataclass(frozen=True)
class RemotePlayer(BasePlayer):
    """Plays against an endpoint. Its turns hold no tokens, so they cannot be trained on."""

    task: Task
    endpoint: Endpoint
    sampling: Sampling
    loop: EventLoop

    async def _attempt_all(self, attempts: Sequence[tuple[Problem, int]]) -> list[Episode]:
        async with self.endpoint.session() as ask:
            episodes = [
                asyncio.create_task(self._attempt(problem, RemotePolicy(ask, self.sampling, seed)))
                for problem, seed in attempts
            ]
            try:
                return await asyncio.gather(*episodes)
            finally:
                for episode in episodes:
                    episode.cancel()
                await asyncio.gather(*episodes, return_exceptions=True)


class RemotePolicy:
    """An `EpisodePolicy`. The task gets the same replies as from a local model."""

    def __init__(self, ask: Ask, sampling: Sampling, seed: int) -> None:
        self.turns: list[Turn] = []
        self.messages: tuple[Message, ...] = ()
        self.tools: tuple[Tool, ...] = ()
        self.earlier: tuple[tuple[Message, ...], ...] = ()
        self._ask = ask
        self._sampling = sampling
        self._seeds = (derive_seed(seed, call) % _SEEDS for call in count())

    async def __call__(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        *,
        schema: Mapping[str, Any] | None = None,
        labels: Sequence[str] = (),
        stop: Sequence[str] = (),
        max_tokens: int | None = None,
    ) -> Reply:
        check_call(messages, schema, labels, stop, max_tokens)
        messages, sampling = copy.deepcopy(messages), self._sampling
        request: dict[str, Any] = {
            "messages": _as_sent(told(labels, messages)),  # it cannot be held to them
            "max_tokens": min(sampling.max_tokens, max_tokens or sampling.max_tokens),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "seed": next(self._seeds),
        }
        if tools:
            request["tools"] = list(tools)
        if isinstance(schema, ForcedCall):
            request["tool_choice"] = schema.tool_choice
        elif schema is not None:
            form = {"name": "reply", "schema": schema}
            request["response_format"] = {"type": "json_schema", "json_schema": form}
        elif stops := [*sampling.stop, *stop]:
            request["stop"] = stops

        reply = _read(await self._ask(request), tools, is_free=schema is None)
        if "stop" in request and reply.reasoning and not (reply.text or reply.tool_calls):
            reply = replace(reply, cut_off=True)  # within its reasoning
        self.turns.append(
            Turn(
                (),
                (),
                cut_off=reply.cut_off,
                malformed_calls=reply.malformed_calls,
                written=reply.written,
            )
        )
        self.earlier = set_aside(self, messages)
        self.messages, self.tools = (*messages, reply.message), tuple(tools)
        return reply


def _read(choice: Choice, tools: Sequence[Tool], is_free: bool) -> Reply:
    """An endpoint's answer. A server may have left the reasoning or the calls in the text."""
    # llama.cpp can send the reasoning both apart and in the text.
    is_apart = choice.reasoning and not choice.content.lstrip().startswith(THINK)
    is_read = is_free or choice.tool_calls
    is_mixed = is_read and not is_apart
    reasoning, text = split_reasoning(choice.content) if is_mixed else ("", choice.content)
    reasoning = choice.reasoning or reasoning
    spelled = list(map(_spelled, choice.tool_calls))
    text = "\n".join(filter(None, [text, *spelled]))
    reply = _READER.read(text, tools) if is_read else Reply(text)
    calls = reply.tool_calls
    if len(calls) == len(choice.tool_calls):
        calls = tuple(
            replace(c, id=sent["id"]) for c, sent in zip(calls, choice.tool_calls, strict=True)
        )
    return replace(
        reply,
        tool_calls=calls,
        cut_off=choice.finish_reason in ("length", "content_filter"),
        reasoning=reasoning,
        written=with_reasoning(
            choice.reasoning, "\n".join(filter(None, [choice.content, *spelled]))
        ),
    )


def _as_sent(messages: Sequence[Message]) -> list[Message]:
    """The messages in OpenAI's format, where a tool result needs the id of its call."""
    sent: list[Message] = []
    ids: list[str] = []
    for message in wire_messages(messages):
        if calls := message.get("tool_calls"):
            sent.append(message | {"content": message.get("content") or None})
            ids = [call["id"] for call in calls]
        elif message["role"] == "tool" and ids:
            sent.append({"tool_call_id": ids.pop(0)} | message)
        else:
            sent.append(message)
    return sent


def _spelled(call: Mapping[str, Any]) -> str:
    """A tool call as a ``<tool_call>`` block. With malformed arguments it will not parse."""
    name, arguments = to_json(call["function"]["name"]), call["function"]["arguments"] or "{}"
    return f'<tool_call>{{"name": {name}, "arguments": {arguments}}}</tool_call>'
