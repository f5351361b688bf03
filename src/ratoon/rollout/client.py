"""The real `openai` client, answered in this process by an episode's policy."""

import asyncio
import concurrent.futures
import inspect
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, overload

import httpx
from openai import AsyncOpenAI, OpenAI

from ratoon.core.task import Policy
from ratoon.rollout.client_answers import PolicyEndpoint

T = TypeVar("T")

# No socket is opened. Code that copies the address into a client of its own reaches nothing.
_OPTIONS: dict[str, Any] = {"base_url": "http://127.0.0.1:0/v1", "api_key": "-", "max_retries": 0}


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
        if endpoint.failure:  # whatever the client and the agent have made of it
            raise endpoint.failure


async def _in_a_thread(agent: Callable[[OpenAI], T], endpoint: PolicyEndpoint) -> T:
    transport = _ThreadTransport(endpoint)
    http: Any = httpx.Client(transport=transport)
    # A shared pool would hold back some episodes of a batch until others have ended.
    thread = concurrent.futures.ThreadPoolExecutor(1, "ratoon-episode")
    try:
        client = OpenAI(http_client=http, **_OPTIONS)
        _ = client.chat.completions  # whose import would make the first batch give up waiting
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
            raise asyncio.CancelledError from None  # which passes an agent's `except Exception`

    def end(self) -> None:
        """Let go of a thread that waits, since the loop may never run again."""
        with self._lock:
            self._ended = True
            for call in self._calls:
                call.cancel()
