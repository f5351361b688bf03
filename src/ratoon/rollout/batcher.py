"""Gathering the model calls of concurrent episodes into batches."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from ratoon.core.backend import Completion, Request

T = TypeVar("T")

PATIENCE_SECONDS = 0.25
"""How long a batch waits for an episode that is busy elsewhere, or blocked by another."""


class Batcher:
    """Samples once every unfinished episode is waiting for the model.

    Batches therefore do not depend on scheduling, and a run repeats to the last bit. An episode
    that has kept a batch waiting too long is not waited for again until it asks.
    """

    def __init__(self, sample: Callable[[list[Request]], list[Completion]]) -> None:
        self._sample = sample
        self._waiting: list[tuple[int, Request, asyncio.Future[Completion]]] = []
        self._changed = asyncio.Event()

    async def complete(self, episode: int, request: Request) -> Completion:
        """Queue a request on behalf of the episode at this index of `run`."""
        future: asyncio.Future[Completion] = asyncio.get_running_loop().create_future()
        self._waiting.append((episode, request, future))
        self._changed.set()
        return await future

    async def run(self, episodes: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
        """Run the episodes to their ends. A failure of one, or of the sampler, ends them all."""
        tasks = [asyncio.create_task(episode) for episode in episodes]
        for task in tasks:
            task.add_done_callback(lambda _: self._changed.set())
        away: set[int] = set()
        try:
            while live := {index for index, task in enumerate(tasks) if not task.done()}:
                for task in filter(asyncio.Task.done, tasks):
                    task.result()
                asking = {index for index, _, _ in self._waiting}
                if (asking and live <= asking | away) or await self._stalled():
                    away = live - asking
                    self._flush()
            return [task.result() for task in tasks]
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _stalled(self) -> bool:
        self._changed.clear()
        try:
            async with asyncio.timeout(PATIENCE_SECONDS if self._waiting else None):
                await self._changed.wait()
        except TimeoutError:
            return not self._changed.is_set()
        return False

    def _flush(self) -> None:
        batch = sorted((c for c in self._waiting if not c[2].cancelled()), key=lambda c: c[0])
        self._waiting = []
        completions = self._sample([request for _, request, _ in batch])
        for (_, _, future), completion in zip(batch, completions, strict=True):
            future.set_result(completion)
