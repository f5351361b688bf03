"""The real `openai` client, answered in this process by an episode's policy."""

import asyncio
import concurrent.futures
import inspect
import json
import logging
import threading
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import cache
from itertools import count
from typing import Any, TypeVar, overload

import httpx
from openai import AsyncOpenAI, OpenAI

from ratoon.core.errors import DataError, ModelError, ServiceError, TaskError
from ratoon.core.task import Policy, Reply
from ratoon.formats import chat_completions as wire
from ratoon.formats.chat_requests import ChatRequest, Json, read_request
from ratoon.rollout.policy import ForcedCall

logger = logging.getLogger(__name__)

_IGNORED_PARAMETERS = ("temperature", "top_p", "seed", "frequency_penalty", "presence_penalty")
"""The run sets these, since the gradient is correct only for its own sampling settings."""

T = TypeVar("T")

# No socket is opened. Code that copies the address into a client of its own reaches nothing.
_OPTIONS: dict[str, Any] = {"base_url": "http://127.0.0.1:0/v1", "api_key": "-", "max_retries": 0}


class PolicyEndpoint:
    """Answers an agent's chat completion requests. Each of ``n`` choices is a trained turn.

    Attributes:
        failure: What kept the model from answering a call. An agent that hides it must not be
            scored as if the model had answered badly.
    """

    def __init__(self, policy: Policy) -> None:
        self.failure: ModelError | ServiceError | None = None
        self._policy = policy
        self._ids = (f"call{number:05}" for number in count(1))

    async def answer(self, http: httpx.Request) -> httpx.Response:
        if (http.method, http.url.path) != ("POST", "/v1/chat/completions"):
            return _refusal(
                404, f"An episode's client has only chat completions, not {http.url.path}."
            )
        body = json.loads(http.content)
        for name in _IGNORED_PARAMETERS:
            if body.pop(name, None) is not None:
                _say_ignored(name)
        try:
            request = read_request(body)
            asked = (self._ask(request, body.get("tool_choice")) for _ in range(request.n))
            replies = await asyncio.gather(*asked)
        except DataError as error:
            return _refusal(400, str(error), error.field)
        except TaskError as error:
            return _refusal(400, str(error))
        except (ModelError, ServiceError) as error:
            if not isinstance(self.failure, ServiceError):
                self.failure = error
            return _refusal(502, str(error))

        head = wire.heading(body.get("model", ""))
        choices = [self._choice(reply, request) for reply in replies]
        used = wire.usage(replies[0].prompt_tokens, sum(r.completion_tokens for r in replies))
        if not body.get("stream"):
            return httpx.Response(200, json=wire.completion(head, choices, used))
        counted = (body.get("stream_options") or {}).get("include_usage")
        return _stream(head, choices, used if counted else None)

    async def _ask(self, request: ChatRequest, tool_choice: object) -> Reply:
        schema = request.reply_schema
        return await self._policy(
            request.messages,
            request.tools,
            schema=ForcedCall(schema, tool_choice) if schema and request.must_call else schema,
            stop=request.stop or (),
            max_tokens=request.max_tokens,
        )

    def _choice(self, reply: Reply, request: ChatRequest) -> wire.Choice:
        choice = wire.Choice.of(reply, request.parallel_tool_calls)
        # Random ids would make a run's prompts differ from one time to the next.
        named = tuple(call | {"id": next(self._ids)} for call in choice.tool_calls)
        return replace(choice, tool_calls=named)


def _stream(head: Json, choices: list[wire.Choice], used: Json | None) -> httpx.Response:
    """The chunks arrive together, because answers are drawn a batch at a time."""
    chunks = []
    for index, choice in enumerate(choices):
        chunks.append(wire.chunk(head, index, {"role": "assistant", "content": ""}))
        chunks += wire.last_chunks(head, index, choice)
    chunks += [wire.usage_chunk(head, used)] if used else []
    events = "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"])
    return httpx.Response(200, headers={"content-type": "text/event-stream"}, text=events)


def _refusal(status: int, message: str, parameter: str = "") -> httpx.Response:
    kind = "invalid_request_error" if status < 500 else "server_error"
    error = {"message": message, "type": kind, "param": parameter or None, "code": None}
    return httpx.Response(status, json={"error": error})


@cache
def _say_ignored(name: str) -> None:
    logger.warning("The agent's %s is ignored: the run decides how answers are drawn.", name)


@overload
async def run_agent(agent: Callable[[AsyncOpenAI], Awaitable[T]], policy: Policy) -> T: ...
@overload
async def run_agent(agent: Callable[[OpenAI], T], policy: Policy) -> T: ...
async def run_agent(agent: Callable[[Any], Any], policy: Policy) -> Any:
    """Call ``agent(client)``, whose chat completions are the turns of the policy's episode.

    An async function gets an `AsyncOpenAI`. A plain one gets an `OpenAI`, and a thread of its own.
    """
    endpoint = PolicyEndpoint(policy)
    try:
        if inspect.iscoroutinefunction(agent):
            http: Any = httpx.AsyncClient(transport=httpx.MockTransport(endpoint.answer))
            return await agent(AsyncOpenAI(http_client=http, **_OPTIONS))
        return await _in_a_thread(agent, endpoint)
    finally:
        if endpoint.failure:  # even if the client or the agent caught it
            raise endpoint.failure


async def _in_a_thread(agent: Callable[[OpenAI], T], endpoint: PolicyEndpoint) -> T:
    transport = _ThreadTransport(endpoint)
    http: Any = httpx.Client(transport=transport)
    # A shared pool would hold back some episodes of a batch until others have ended.
    thread = concurrent.futures.ThreadPoolExecutor(1, "ratoon-episode")
    try:
        client = OpenAI(http_client=http, **_OPTIONS)
        _ = client.chat.completions  # import now, or the first batch would time out waiting
        return await asyncio.get_running_loop().run_in_executor(thread, agent, client)
    finally:
        transport.end()
        thread.shutdown(wait=False)


class _ThreadTransport(httpx.BaseTransport):
    """Carries a thread's requests to the event loop, for as long as the episode lasts."""

    def __init__(self, endpoint: PolicyEndpoint) -> None:
        self._endpoint = endpoint
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._calls: list[concurrent.futures.Future[httpx.Response]] = []
        self._ended = False

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        request.read()
        with self._lock:
            if self._ended:
                raise asyncio.CancelledError
            call = asyncio.run_coroutine_threadsafe(self._endpoint.answer(request), self._loop)
            self._calls.append(call)
        try:
            return call.result()
        except concurrent.futures.CancelledError:
            raise asyncio.CancelledError from None  # `except Exception` cannot catch this

    def end(self) -> None:
        """Unblock any waiting thread, since the event loop may never run again."""
        with self._lock:
            self._ended = True
            for call in self._calls:
                call.cancel()
