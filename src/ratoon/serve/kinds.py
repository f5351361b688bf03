"""Answering a recurring sort of call with a small model, in place of the one that was asked."""

import asyncio
import logging
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

from ratoon.core.errors import ConfigError, DataError, describe
from ratoon.formats import chat_completions as wire
from ratoon.formats.chat_completions import Choice
from ratoon.formats.chat_requests import ChatRequest, Json, read_request
from ratoon.serve.calls import CONFIDENCES, Call
from ratoon.serve.routing import Model
from ratoon.serve.settings import ServeConfig
from ratoon.store.corrections import Corrections
from ratoon.store.database import StoreError
from ratoon.store.history import BASE
from ratoon.store.records import GATE_SUFFIX

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 20
"""How long a call waits for the small model, before it goes to the large one."""

_MAX_LENGTH = 1024


class CallKind(Protocol):
    """A recurring sort of call."""

    @property
    def labels(self) -> Sequence[str]:
        """The answers that its small model chooses from."""

    def view(self, request: ChatRequest) -> str | None:
        """What the small model reads, or ``None`` for a request that is not surely of this kind."""

    def write(self, request: ChatRequest, answer: str) -> Choice | None:
        """The small model's answer as the client asked for it, or ``None`` if it is not enough."""


@dataclass(frozen=True)
class Ready:
    """A `Model` whose answer is known already."""

    name: str
    choice: Choice
    usage: Json
    version: int = BASE

    async def complete(self, body: Json) -> Json:
        return wire.completion(wire.heading(self.name), [self.choice], self.usage)

    async def stream(self, body: Json) -> AsyncGenerator[Json, None]:
        head = wire.heading(self.name)
        yield wire.chunk(head, 0, {"role": "assistant", "content": ""})
        for chunk in wire.last_chunks(head, 0, self.choice):
            yield chunk
        if (body.get("stream_options") or {}).get("include_usage"):
            yield wire.usage_chunk(head, self.usage)


class Responder(Protocol):
    """Is offered each call before the model that was asked."""

    async def answer(self, call: Call) -> Ready | None:
        """``None`` leaves the call to the large model, as any failure must."""

    def status(self) -> list[Json]:
        """An entry for each kind of call that it knows."""


class Overruled:
    """The views that a small model may not answer, since a person has overruled an answer.

    The store is asked for each call, so a correction holds from the moment that it is saved. The
    views are read again only if one was made or undone.
    """

    def __init__(self, corrections: Corrections, read: Callable[[], set[str]]) -> None:
        self._corrections, self._read = corrections, read
        self._views: set[str] = set()
        self._stamp: object = None
        self._reading = threading.Lock()

    async def holds(self, view: str) -> bool:
        try:
            return view in await asyncio.to_thread(self._current)
        except StoreError as error:
            logger.warning("Corrections cannot be read, so the call is passed on. %s", error)
            return True

    def _current(self) -> set[str]:
        stamp = self._corrections.stamp()
        with self._reading:
            if stamp != self._stamp:
                self._views, self._stamp = self._read(), stamp
            return self._views


@dataclass
class Specialist:
    """A `Responder` for one kind of call. Its calls are answered and captured under its name."""

    name: str
    kind: CallKind
    model: Model
    overruled: Overruled
    answered: int = 0
    failed: int = 0

    async def answer(self, call: Call) -> Ready | None:
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                ready = await self._answer(call)
        except Exception as error:
            self.failed += 1
            logger.warning("%s failed, so the call is passed on: %s", self.name, describe(error))
            return None
        if ready:
            self.answered += 1
            call.stand_alone()
        return ready

    def status(self) -> list[Json]:
        return [{"name": self.name, "answered": self.answered, "failed": self.failed}]

    async def _answer(self, call: Call) -> Ready | None:
        if not (read := await asyncio.to_thread(_read, self.kind, call.body)):
            return None
        request, view = read
        if await self.overruled.holds(view):
            return None
        completion = await self.model.complete(_asking(view))
        call.note.confidence = completion.get(CONFIDENCES, {}).get(0)
        choice = self.kind.write(request, wire.read_choices([completion])[0].content)
        return Ready(self.name, choice, completion["usage"]) if choice else None


def _read(kind: CallKind, body: Json) -> tuple[ChatRequest, str] | None:
    try:
        request = read_request(body)
    except DataError:  # The large model may know what it asks for.
        return None
    view = kind.view(request) if request.n == 1 else None
    return (request, view) if view else None


def _overruled_views(corrections: Corrections, name: str, kind: CallKind) -> set[str]:
    calls = (one.call for one in corrections.current(name) if one.verdict != "good")
    bodies = (
        call.note.get("asked", {})
        | {"messages": call.logged.get("messages"), "tools": call.logged.get("tools") or None}
        for call in calls
    )
    return {read[1] for body in bodies if (read := _read(kind, body))}


@asynccontextmanager
async def open_gate(
    config: ServeConfig, gate: Path, kind: CallKind, corrections: Corrections
) -> AsyncIterator[Specialist]:
    """Load a classifier on its own base model, which need not be the one that is served."""
    from ratoon.serve.local import open_beside  # it loads torch, which a proxy does not need

    with closing(open_beside(config, _MAX_LENGTH, adapter=gate)) as weights:
        if set(weights.labels) != set(kind.labels):
            raise ConfigError(
                f"--gate {gate} is not a classifier with the labels {', '.join(kind.labels)}. "
                "Make one with: ratoon train --task should-respond --output gate"
            )
        model = await weights.local("gate", weights.adapter)
        await model.complete(_asking("Hello"))  # The first answer is the slowest.
        name = config.name + GATE_SUFFIX
        overruled = Overruled(corrections, partial(_overruled_views, corrections, name, kind))
        yield Specialist(name, kind, model, overruled)


def _asking(view: str) -> Json:
    return {"messages": [{"role": "user", "content": view}]}
