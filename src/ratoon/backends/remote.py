"""Samplers behind HTTP, which take and give token ids."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from ratoon.backends.answers import Answer, begin_answers
from ratoon.core.backend import CURRENT, Completion, Continuation, Logprobs, Request, Sampling
from ratoon.core.errors import ConfigError
from ratoon.services.json_server import JsonServer

T = TypeVar("T")
Drawn = tuple[Sequence[int], Sequence[float]]

CONCURRENCY = 64


def check_unconstrained(requests: Sequence[Request], name: str) -> None:
    """Refuse constrained requests. This cannot be checked earlier: any turn may add a schema."""
    if any(request.constraint for request in requests):
        raise ConfigError(
            f"{name} cannot hold an answer to a schema. For --task trading, add "
            "--no-constrain. A task of your own must leave out the schema."
        )


class RemoteSampler(ABC):
    """A `Sampler` that makes a request for each answer, since each has a seed of its own."""

    name: str

    def __init__(
        self, server: JsonServer, context_length: int, decode: Callable[[list[int]], str]
    ) -> None:
        self.context_length = context_length
        self._server = server
        self._decode = decode

    def sample(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        *,
        version: str = CURRENT,
        on_token: Callable[[int, int], None] | None = None,
    ) -> list[Completion]:
        assert version == CURRENT
        check_unconstrained(requests, self.name)
        answers = begin_answers(requests, sampling, self.context_length, self._decode, on_token)
        drawn = aside(self._draw_all(answers))
        if not all(tokens and len(tokens) == len(logprobs) for tokens, logprobs in drawn):
            raise self._server.error("gave an answer without its tokens' log-probabilities")
        return [answer.replay(*own) for answer, own in zip(answers, drawn, strict=True)]

    def logprobs(
        self,
        continuations: Sequence[Continuation],
        *,
        temperature: float = 1.0,
        version: str = CURRENT,
    ) -> list[Logprobs]:
        raise ConfigError(f"{self.name} draws answers, and cannot score recorded ones.")

    @abstractmethod
    async def _draw(self, prompt: list[int], settings: dict[str, Any]) -> Drawn:
        """One answer's tokens and their log-probabilities, under vLLM's names for the settings."""

    async def _draw_all(self, answers: Sequence[Answer]) -> list[Drawn]:
        places = asyncio.Semaphore(CONCURRENCY)

        async def draw(answer: Answer) -> Drawn:
            settings = {
                "max_tokens": answer.limit,
                "temperature": answer.sampling.temperature,
                "top_p": answer.sampling.top_p,
                "seed": answer.request.seed,
                "stop_token_ids": answer.sampling.stop_tokens,
                "logprobs": 0,
            }
            async with places:
                return await self._draw(list(answer.request.prompt), settings)

        return await asyncio.gather(*map(draw, answers))


def aside(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine in another thread, as the caller's is already running an event loop."""
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    loop = runner.get_loop()
    task = loop.create_task(coroutine)
    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(loop.run_until_complete, task).result()
        finally:
            loop.call_soon_threadsafe(task.cancel)  # or Ctrl-C would wait for the server
            thread.submit(runner.close)
