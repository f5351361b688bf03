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
from ratoon.rollout.endpoint import PolicyEndpoint, open_endpoint

T = TypeVar("T")


@overload
async def run_agent(agent: Callable[[AsyncOpenAI], Awaitable[T]], policy: Policy) -> T: ...
@overload
async def run_agent(agent: Callable[[OpenAI], T], policy: Policy) -> T: ...
async def run_agent(agent: Callable[[Any], Any], policy: Policy) -> Any:
    """Call ``agent(client)``, whose calls of the model are the turns of the policy's episode.

    An async function gets an `AsyncOpenAI`. A plain one gets an `OpenAI`, and a thread of its own.
    Until the agent returns, any other client reaches the same episode with this one's ``base_url``
    and ``api_key``.
    """
    with open_endpoint(policy) as endpoint:
        if inspect.iscoroutinefunction(agent):
            http = httpx.AsyncClient(transport=httpx.ASGITransport(endpoint))
            return await agent(AsyncOpenAI(**_options(endpoint, http)))
        return await _in_a_thread(agent, endpoint)


def _options(endpoint: PolicyEndpoint, http: object) -> dict[str, Any]:
    """This client's own requests skip the socket, which keeps a run's batches reproducible."""
    return {
        "base_url": endpoint.url,
        "api_key": endpoint.key,
        "http_client": http,
        "max_retries": 0,
    }


async def _in_a_thread(agent: Callable[[OpenAI], T], endpoint: PolicyEndpoint) -> T:
    transport = _ThreadTransport(endpoint)
    # A shared pool would hold back some episodes of a batch until others have ended.
    thread = concurrent.futures.ThreadPoolExecutor(1, "ratoon-episode")
    try:
        client = OpenAI(**_options(endpoint, httpx.Client(transport=transport)))
        _ = client.chat.completions  # import now, or the first batch would time out waiting
        return await asyncio.get_running_loop().run_in_executor(thread, agent, client)
    finally:
        transport.end()
        thread.shutdown(wait=False)


class _ThreadTransport(httpx.BaseTransport):
    """Carries a thread's requests to the event loop, for as long as the episode lasts."""

    def __init__(self, endpoint: PolicyEndpoint) -> None:
        self._transport = httpx.ASGITransport(endpoint)
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._calls: list[concurrent.futures.Future[httpx.Response]] = []
        self._ended = False

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        request.read()
        with self._lock:
            if self._ended:
                raise asyncio.CancelledError
            call = asyncio.run_coroutine_threadsafe(self._answer(request), self._loop)
            self._calls.append(call)
        try:
            return call.result()
        except concurrent.futures.CancelledError:
            raise asyncio.CancelledError from None  # `except Exception` cannot catch this

    async def _answer(self, request: httpx.Request) -> httpx.Response:
        answer = await self._transport.handle_async_request(request)
        body = await answer.aread()
        return httpx.Response(answer.status_code, headers=answer.headers, content=body)

    def end(self) -> None:
        """Unblock any waiting thread, since the event loop may never run again."""
        with self._lock:
            self._ended = True
            for call in self._calls:
                call.cancel()
