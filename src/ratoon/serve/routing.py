"""Routing each request to the live model or the canary."""

import uuid
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from ratoon.core.seeds import derive_seed
from ratoon.formats.chat_requests import Json
from ratoon.store.captures import Arm


class Model(Protocol):
    """Answers the body of a chat request, in OpenAI's layout."""

    async def complete(self, body: Json) -> Json:
        """The whole completion."""

    def stream(self, body: Json) -> AsyncGenerator[Json, None]:
        """Its chunks. A request that is refused raises before the first."""


@dataclass(frozen=True)
class Contender:
    """A model that may answer."""

    model: Model
    version: int | str
    """Its number in the registry, or else its name."""


@dataclass(frozen=True)
class Lineup:
    """The live model, and perhaps a canary that has a share of the users."""

    live: Contender
    canary: Contender | None = None
    share: float = 0.0
    trial: str = ""
    """Names this canary's trial. Each trial draws its users anew."""

    def assign(self, user: str) -> tuple[Arm | None, Contender]:
        """The user's arm and model, by a hash that all processes share. No canary means no arm."""
        if self.canary is None:
            return None, self.live
        if derive_seed(self.trial, user) < self.share * 2**63:
            return "canary", self.canary
        return "live", self.live


class Router:
    """The lineup, which may be replaced at any time, and the requests in hand. For one event loop.

    Attributes:
        evidence: What is known so far of the canary, or was known of the last one.
        problem: Why the lineup could not be brought up to date.
    """

    def __init__(self, lineup: Lineup) -> None:
        self.lineup = lineup
        self.evidence: Json | None = None
        self.problem: str | None = None
        self._answering: Counter[int | str] = Counter()

    @property
    def in_flight(self) -> int:
        return self._answering.total()

    @contextmanager
    def route(self, user: str | None) -> Iterator[tuple[Arm | None, Contender]]:
        """Choose a request's model, and count it as in flight. Without a user, choose at random."""
        arm, contender = self.lineup.assign(user or uuid.uuid4().hex)
        self._answering[contender.version] += 1
        try:
            yield arm, contender
        finally:
            self._answering[contender.version] -= 1

    def needs(self, contender: Contender) -> bool:
        """Whether it is in the lineup, or still has a request to finish."""
        is_lined_up = contender in (self.lineup.live, self.lineup.canary)
        return is_lined_up or self._answering[contender.version] > 0

    def status(self) -> Json:
        lineup, canary = self.lineup, self.lineup.canary
        return {
            "live": lineup.live.version,
            "canary": canary and {"version": canary.version, "share": lineup.share},
            "evidence": self.evidence,
            "in_flight": self.in_flight,
            "problem": self.problem,
        }


@dataclass(frozen=True)
class Service:
    """What a server offers."""

    router: Router
    aliases: tuple[str, ...] | None
    """The names that a request may ask for, beside the server's own. With ``None``, any."""
    refresh: Callable[[], Awaitable[None]] | None = None
    """Brings the router up to date."""
    listing: Callable[[], Awaitable[Json]] | None = None
    """Answers ``/v1/models``, where there is more to list than the server's own name."""
    embed: Callable[[Json], Awaitable[Json]] | None = None
    """Answers ``/v1/embeddings``."""
