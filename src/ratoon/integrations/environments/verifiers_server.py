"""Playing a verifiers environment, whose calls to the model reach each episode's policy."""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AsyncExitStack
from functools import partial
from statistics import fmean
from typing import Any

import verifiers.v1 as vf
from aiohttp import web
from openai import APIStatusError, AsyncOpenAI

from ratoon.core.episodes import Outcome
from ratoon.core.errors import ServiceError, TaskError, describe
from ratoon.core.task import Policy
from ratoon.rollout.client import run_agent
from ratoon.rollout.player import set_patience

_MAX_REQUEST_BYTES = 2**26
_PATIENCE_SECONDS = 5
"""How long a batch waits for an episode, which may be starting a tool server."""


class EnvironmentServer:
    """Serves an environment from its first episode until the event loop closes.

    verifiers keeps a connection pool for each key that it has ever used. So all episodes share one
    endpoint, and each is known there by a secret model name.
    """

    def __init__(self, environment: Any, agent: str) -> None:
        self._environment = environment
        self._agent = agent
        self._clients: dict[str, AsyncOpenAI] = {}
        self._serving: asyncio.Task[None] | None = None
        self._endpoint: asyncio.Future[Any]

    async def play(self, task: Any, policy: Policy) -> Outcome:
        if not self._serving or self._serving.done():
            self._endpoint = asyncio.get_running_loop().create_future()
            self._serving = asyncio.create_task(self._serve())
        endpoint = await asyncio.shield(self._endpoint)
        set_patience(_PATIENCE_SECONDS)
        episode = await run_agent(partial(self._run, task, endpoint), policy)
        if not episode.ok:
            errors = [*episode.errors, *(e for trace in episode.traces for e in trace.errors)]
            raise TaskError("; ".join(f"{error.type}: {error.message}" for error in errors))
        return _outcome([trace for trace in episode.traces if trace.agent.name == self._agent])

    async def _run(self, task: Any, endpoint: Any, client: AsyncOpenAI) -> Any:
        self._clients[model := secrets.token_urlsafe()] = client
        try:
            return await self._environment.run_episode(task, vf.ModelContext(model, endpoint))
        finally:
            del self._clients[model]

    async def _serve(self) -> None:
        app = web.Application(client_max_size=_MAX_REQUEST_BYTES)
        app.router.add_post("/v1/{path:.+}", self._answer)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        async with AsyncExitStack() as stack:
            try:
                await runner.setup()
                stack.push_async_callback(runner.cleanup)
                await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
                await stack.enter_async_context(self._environment.serving())
            except Exception as error:
                failure = ServiceError(f"The environment did not start: {describe(error)}")
                self._endpoint.set_exception(failure)
                return
            url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
            self._endpoint.set_result(vf.EvalClientConfig(base_url=url, api_key_var=""))
            await asyncio.Event().wait()

    async def _answer(self, request: web.Request) -> web.Response:
        body = await request.json()
        if not (client := self._clients.get(body.get("model"))):
            raise web.HTTPNotFound(text="No episode has this model.")
        try:
            path = f"/{request.match_info['path']}"
            text = await client.post(path, body=body | {"model": "policy"}, cast_to=str)
        except APIStatusError as error:
            return web.Response(status=error.status_code, text=error.response.text)
        kind = "text/event-stream" if body.get("stream") else "application/json"
        return web.Response(text=text, content_type=kind)


def _outcome(traces: Sequence[Any]) -> Outcome:
    """The weighted sum of a run's rewards. If the agent ran several times, the mean of those."""
    if not traces or not all(trace.rewards and all(trace.rewards.values()) for trace in traces):
        raise TaskError("The environment gave no reward, or ran out of time for one.")
    parts = defaultdict(list)
    for trace in traces:
        scores = {name: reward.score for name, reward in trace.rewards.items()}
        for name, value in (trace.metrics | scores).items():
            if value is not None:
                parts[name].append(value)
    means = {name: fmean(values) for name, values in parts.items()}
    weights = {name: reward.weight for trace in traces for name, reward in trace.rewards.items()}
    return Outcome(fmean(trace.reward for trace in traces), means, weights=weights)
