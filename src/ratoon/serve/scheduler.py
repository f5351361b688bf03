"""Runs a live sampler in a thread of its own, for callers on an event loop."""

import asyncio
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Self

from ratoon.core.backend import Completion, LiveSampler, Request, Sampling
from ratoon.core.errors import RunError
from ratoon.web.responses import QueueFullError

WAKES_PER_SECOND = 1000
"""How often readers are woken, all of them together. Streaming a piece of an answer takes about a
tenth of a millisecond from the model's thread, so under load a piece holds several tokens."""

_Job = Callable[[], None]


class Ticket:
    """One answer. ``async for`` reads its new token ids, or raises its failure.

    Whoever stops reading early must `cancel`, which does nothing to an answer that has ended.
    """

    def __init__(self, release: Callable[["Ticket"], None]) -> None:
        self._release = release
        self._loop = asyncio.get_running_loop()
        self._tokens: deque[int] = deque()
        self._news = asyncio.Event()
        self._outcome: Completion | Exception | None = None
        self._over = False

    @property
    def completion(self) -> Completion:
        """The whole answer, once its tokens have been read to the end."""
        if not isinstance(self._outcome, Completion):
            raise RunError("The answer was not finished.")
        return self._outcome

    def cancel(self) -> None:
        """Free the answer's place in the queue, and end the iteration over its tokens."""
        self._release(self)
        self._over = True
        self.wake([self])

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[int]:
        while not (self._over or self._tokens):
            self._news.clear()
            await self._news.wait()
        if self._tokens:
            return [self._tokens.popleft() for _ in range(len(self._tokens))]
        raise self._outcome if isinstance(self._outcome, Exception) else StopAsyncIteration

    def on_token(self, token: int) -> None:
        """The reader learns of it at the next `wake`."""
        self._tokens.append(token)

    def on_end(self, outcome: Completion | Exception) -> None:
        self._outcome = outcome
        self.cancel()

    @staticmethod
    def wake(tickets: Iterable["Ticket"]) -> None:
        """Tell the readers of what is new, with one call to each event loop. For any thread."""
        news: dict[asyncio.AbstractEventLoop, list[asyncio.Event]] = defaultdict(list)
        for ticket in tickets:
            if ticket._over or ticket._tokens:
                news[ticket._loop].append(ticket._news)
        for loop, events in news.items():
            with suppress(RuntimeError):  # the loop has closed, so nobody is reading
                loop.call_soon_threadsafe(_set_all, events)


class Scheduler:
    """Steps the sampler while it has answers to draw, and lets requests in between steps.

    Calls take effect in the order in which they are made, so a request that is submitted before
    its version is unloaded or replaced is answered by that version.
    """

    def __init__(self, sampler: LiveSampler, max_queue: int) -> None:
        """``max_queue`` bounds the unfinished requests, whether waiting or under way."""
        self.context_length = sampler.context_length
        self._sampler = sampler
        self._max_queue = max_queue
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._closed = False
        self._unfinished: set[Ticket] = set()
        self._begun: set[Ticket] = set()
        """The tickets that the sampler has started. Only the worker thread touches this."""
        self._worker = threading.Thread(target=self._work, name="sampler", daemon=True)
        self._worker.start()

    def submit(self, request: Request, sampling: Sampling, version: str) -> Ticket:
        """Ask for an answer under a loaded version.

        Raises:
            QueueFullError: There are ``max_queue`` unfinished requests already.
        """
        ticket = Ticket(self._release)
        with self._lock:
            if len(self._unfinished) >= self._max_queue:
                raise QueueFullError(
                    f"The server has {self._max_queue} requests in hand. Try again shortly."
                )
            self._send(partial(self._begin, request, sampling, version, ticket))
            self._unfinished.add(ticket)
        return ticket

    async def load(self, version: str, adapter: Path | None) -> None:
        """Give a name to an adapter or, with None, to the base model. See `LiveSampler.load`."""
        await self._call(partial(self._sampler.load, version, adapter))

    async def unload(self, version: str) -> None:
        """Forget a name. Requests that were submitted under it still finish."""
        await self._call(partial(self._sampler.unload, version))

    def close(self) -> None:
        """Wait for the step in hand, and fail the requests that are left."""
        with self._lock:
            self._closed = True
            self._jobs.put(None)
        self._worker.join()

    async def _call(self, action: _Job) -> None:
        done: Future[None] = Future()
        with self._lock:
            self._send(partial(_settle, done, action))
        await asyncio.wrap_future(done)

    def _send(self, job: _Job) -> None:
        if self._closed:
            raise _stopping()
        self._jobs.put(job)

    def _release(self, ticket: Ticket) -> None:
        with self._lock:
            if ticket in self._unfinished:
                self._unfinished.remove(ticket)
                self._jobs.put(partial(self._drop, ticket))

    def _work(self) -> None:
        woken = 0.0
        while True:
            # Jobs that arrive meanwhile wait for the next round, so they cannot hold up a step.
            for _ in range(max(self._jobs.qsize(), 0 if self._begun else 1)):
                if (job := self._jobs.get()) is None:
                    return self._fail_all(_stopping())
                job()
            try:
                self._sampler.step()
            except Exception as error:
                self._fail_all(error)
            if (now := time.monotonic()) - woken >= len(self._begun) / WAKES_PER_SECOND:
                Ticket.wake(self._begun)
                woken = now

    def _begin(self, request: Request, sampling: Sampling, version: str, ticket: Ticket) -> None:
        self._begun.add(ticket)
        try:
            self._sampler.begin(request, sampling, version, ticket)
        except Exception as error:
            ticket.on_end(error)

    def _drop(self, ticket: Ticket) -> None:
        self._begun.discard(ticket)
        self._sampler.cancel(ticket)

    def _fail_all(self, error: Exception) -> None:
        with self._lock:
            tickets = self._begun & self._unfinished
        for ticket in tickets:
            ticket.on_end(error)


def _set_all(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()


def _settle(future: Future[None], action: _Job) -> None:
    if future.set_running_or_notify_cancel():
        try:
            action()
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(None)


def _stopping() -> RunError:
    return RunError("The server is stopping.")
