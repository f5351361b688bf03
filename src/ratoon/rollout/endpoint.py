"""An episode's policy behind OpenAI's routes, at a loopback URL and with a key of its own."""

import asyncio
import concurrent.futures
import logging
import secrets
import threading
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import count

from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ratoon.core.errors import DataError, ServiceError, TaskError
from ratoon.core.task import Policy, Reply
from ratoon.formats import chat_completions as wire
from ratoon.formats.chat_requests import ChatRequest, Json, read_request
from ratoon.formats.openai_responses import ResponseWriter, response_id, to_chat
from ratoon.rollout.policy import ForcedCall
from ratoon.web.responses import Answer, ApiError, error_response
from ratoon.web.server import Server, listen, read_json, url_of

logger = logging.getLogger(__name__)

_IGNORED_PARAMETERS = ("temperature", "top_p", "seed", "frequency_penalty", "presence_penalty")
"""The run sets these, since the gradient is correct only for its own sampling settings."""

_NO_EPISODE = "This key opens no episode. Each episode has its own, which ends with it."


class PolicyEndpoint:
    """An ASGI app for chat completions and responses. Each of ``n`` choices is a trained turn.

    It may be called from any thread. The policy runs on the event loop on which it was made.

    Attributes:
        calls: How many requests have reached the policy.
        failure: What kept the model from answering a call. An agent that hides it must not be
            scored as if the model had answered badly.
    """

    def __init__(self, policy: Policy, url: str) -> None:
        self.url = url
        self.key = f"episode-{secrets.token_hex(24)}"
        self.calls = 0
        self.failure: Exception | None = None
        self._policy = policy
        self._ids = (f"call{number:05}" for number in count(1))
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._waiting: set[concurrent.futures.Future[list[Reply]]] = set()
        self._ended = False

    @property
    def is_answering(self) -> bool:
        """Whether a request is waiting for the model."""
        return bool(self._waiting)

    def end(self) -> None:
        """Refuse the requests that are waiting, and all later ones."""
        with self._lock:
            self._ended = True
            for call in self._waiting:
                call.cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._route(scope, receive)
        except Exception as error:
            response = error_response(error)
        await response(scope, receive, send)

    async def _route(self, scope: Scope, receive: Receive) -> Response:
        match scope.get("method"), scope["path"]:
            case "POST", "/v1/chat/completions":
                body = await read_json(Request(scope, receive))
                return Answer(self._chat(body), stream=bool(body.get("stream")))
            case "POST", "/v1/responses":
                body = await read_json(Request(scope, receive))
                return Answer(self._respond(body), stream=bool(body.get("stream")), named=True)
        raise ApiError(
            404, f"An episode only creates chat completions and responses, not {scope['path']}."
        )

    async def _chat(self, body: Json) -> AsyncGenerator[Json, None]:
        """The chunks of a stream come together, because answers are drawn a batch at a time."""
        for name in _IGNORED_PARAMETERS:
            if body.pop(name, None) is not None:
                _say_ignored(name)
        request = read_request(body)
        replies = await self._on_own_loop(request, body.get("tool_choice"))
        head = wire.heading(body.get("model", ""))
        choices = [self._choice(reply, request) for reply in replies]
        used = wire.usage(replies[0].prompt_tokens, sum(r.completion_tokens for r in replies))
        if not body.get("stream"):
            yield wire.completion(head, choices, used)
            return
        for index, choice in enumerate(choices):
            yield wire.chunk(head, index, {"role": "assistant", "content": ""})
            for chunk in wire.last_chunks(head, index, choice):
                yield chunk
        match body.get("stream_options"):
            case {"include_usage": True}:
                yield wire.usage_chunk(head, used)

    async def _respond(self, body: Json) -> AsyncGenerator[Json, None]:
        writer, own_id = ResponseWriter(body), {"id": response_id()}
        parts = [part | own_id async for part in self._chat(to_chat(body))]
        if not body.get("stream"):
            yield writer.whole(parts[0])
            return
        for part in parts:
            for event in writer.events(part):
                yield event
        for event in writer.last_events():
            yield event

    async def _on_own_loop(self, request: ChatRequest, tool_choice: object) -> list[Reply]:
        """A client that gives up cancels this, so that a reply which it never saw is no turn."""
        with self._lock:
            if self._ended:
                raise ApiError(401, _NO_EPISODE)
            call = asyncio.run_coroutine_threadsafe(self._ask(request, tool_choice), self._loop)
            self._waiting.add(call)
        try:
            return await asyncio.wrap_future(call)
        except asyncio.CancelledError:
            if self._ended:
                raise ApiError(401, _NO_EPISODE) from None
            raise
        finally:
            with self._lock:
                self._waiting.remove(call)

    async def _ask(self, request: ChatRequest, tool_choice: object) -> list[Reply]:
        self.calls += 1
        schema = request.reply_schema
        asked = (
            self._policy(
                request.messages,
                request.tools,
                schema=ForcedCall(schema, tool_choice) if schema and request.must_call else schema,
                stop=request.stop or (),
                max_tokens=request.max_tokens,
            )
            for _ in range(request.n)
        )
        try:
            return await asyncio.gather(*asked)
        except DataError:
            raise
        except TaskError as error:
            raise ApiError(400, str(error)) from None
        except Exception as error:
            if not isinstance(self.failure, ServiceError):
                self.failure = error
            raise ApiError(502, str(error), headers={"x-should-retry": "false"}) from None

    def _choice(self, reply: Reply, request: ChatRequest) -> wire.Choice:
        choice = wire.Choice.of(reply, request.parallel_tool_calls)
        # Random ids would make a run's prompts differ from one time to the next.
        named = tuple(call | {"id": next(self._ids)} for call in choice.tool_calls)
        return replace(choice, tool_calls=named)


@cache
def _say_ignored(name: str) -> None:
    logger.warning("The agent's %s is ignored: the run decides how answers are drawn.", name)


class _EpisodeServer:
    """Hands each request to the episode whose key it bears.

    It has a thread of its own, so that it still listens while a batch is being sampled.
    """

    def __init__(self) -> None:
        listener = listen("127.0.0.1", 0)
        self.url = f"{url_of(listener)}/v1"
        self.endpoints: dict[str, PolicyEndpoint] = {}
        run = Server(self, grace_seconds=0).run
        threading.Thread(target=run, args=([listener],), name="ratoon-url", daemon=True).start()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        key = HTTPConnection(scope).headers.get("Authorization", "").rpartition(" ")[2]
        app = self.endpoints.get(key) or error_response(ApiError(401, _NO_EPISODE))
        await app(scope, receive, send)


_server = cache(_EpisodeServer)
"""The process's one server, which starts when an episode first needs it."""


@contextmanager
def open_endpoint(policy: Policy) -> Iterator[PolicyEndpoint]:
    """Serve a policy while the block lasts. If the model failed, raise that when it ends."""
    server = _server()
    endpoint = PolicyEndpoint(policy, server.url)
    server.endpoints[endpoint.key] = endpoint
    try:
        yield endpoint
    except Exception:
        if not endpoint.failure:
            raise
    finally:
        del server.endpoints[endpoint.key]
        endpoint.end()
    if endpoint.failure:  # even if the client or the agent caught it
        raise endpoint.failure
