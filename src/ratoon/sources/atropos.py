"""Groups that Atropos environments play, against weights that are served to them meanwhile."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from ratoon.core.backend import Logprobs, Sampler, Tokens
from ratoon.core.episodes import Episode, Group, Outcome, Problem, Turn
from ratoon.core.errors import DataError, ServiceError
from ratoon.core.event_loop import EventLoop
from ratoon.formats.atropos import read_group
from ratoon.rollout.generations import Generations
from ratoon.services.atropos import AtroposApi
from ratoon.tasks.atropos import AtroposTask

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.05
MAX_AGE = 8
"""The most updates that may lie between drawing a group and training on it."""


@dataclass(kw_only=True)
class Feed:
    """What arrives from the API, checked and dated.

    Atropos does not say which weights drew a group, so each answer served is remembered with the
    number of ``updates`` that those had had.
    """

    task: AtroposTask
    api: AtroposApi
    generations: Generations
    loop: EventLoop
    rows: int
    """In a batch."""
    vocabulary: int
    max_length: int
    patience: float
    """Seconds to wait for a usable group."""
    updates: Callable[[], int]
    check_services: Callable[[], None]
    _drawn_at: dict[int, int] = field(default_factory=dict)
    _unread: list[dict[str, Any]] = field(default_factory=list)
    _arrived: int = 0

    def groups(self, sampler: Sampler, max_age: int) -> Iterator[list[Episode]]:
        """Each next group that is recent enough. ``sampler`` answers while one is waited for."""
        deadline = time.monotonic() + self.patience
        while True:
            if episodes := self._next(sampler, max_age):
                yield episodes
                deadline = time.monotonic() + self.patience
            elif time.monotonic() > deadline:
                raise ServiceError(self._why_starved())

    def _next(self, sampler: Sampler, max_age: int) -> list[Episode] | None:
        self._unread = self._unread or self.loop.run(self.api.batch())
        if not self._unread:
            self.check_services()
            for request, answer in self.generations.answer(sampler, self.rows):
                for logprobs in (answer.logprobs, None):  # an environment may not send them on
                    self._drawn_at[_mark(request.prompt, answer.tokens, logprobs)] = self.updates()
            time.sleep(POLL_SECONDS)
            return None
        self._arrived += 1
        if self._arrived == 1 and not self._drawn_at:
            logger.warning(
                "Groups arrive, but no environment has sampled from this run's /generate. "
                "One that samples elsewhere never sees what is learned."
            )
        try:
            episodes = read_group(self._unread.pop(), self.vocabulary, self.max_length)
        except DataError as error:
            self.task.refused.append(f"Atropos group {self._arrived}: {error}")
            logger.warning("%s", self.task.refused[-1])
            return None
        age = max(self._age(turn) for episode in episodes for turn in episode.turns)
        return episodes if age <= max_age else None

    def _age(self, turn: Turn) -> int:
        now = self.updates()
        return now - self._drawn_at.get(_mark(turn.prompt, turn.tokens, turn.logprobs), now)

    def _why_starved(self) -> str:
        if self.task.refused:
            cause = f"The last to be refused was {self.task.refused[-1]}"
        elif self._drawn_at:
            cause = (
                f"Its groups must add up to exactly {self.rows} rows (--batch-size times "
                "--group-size), and by default it drops those whose scores all tie."
            )
        else:
            cause = "No environment has asked for a sample. Start one, or give --atropos-env."
        return (
            f"No usable group came from Atropos within {self.patience:g} s (--remote-timeout). "
            + cause
        )


@dataclass(frozen=True)
class AtroposPlayer:
    """Gives the loop the next groups in place of playing its problems."""

    task: AtroposTask
    feed: Feed
    sampler: Sampler
    temperature: float

    def play(self, problems: Sequence[Problem], group_size: int, seed: int) -> list[Group]:
        arriving = self.feed.groups(self.sampler, MAX_AGE)
        return [Group(problem, self._with_logprobs(next(arriving))) for problem in problems]

    def _with_logprobs(self, episodes: list[Episode]) -> tuple[Episode, ...]:
        """Where none came, the present weights' stand in, so that clipping and KL still work."""
        bare = [turn for episode in episodes for turn in episode.turns if not turn.logprobs]
        found = iter(self.sampler.logprobs(bare, temperature=self.temperature))
        return tuple(
            replace(e, turns=tuple(replace(t, logprobs=t.logprobs or next(found)) for t in e.turns))
            for e in episodes
        )


@dataclass(frozen=True)
class AtroposTester:
    """Scores the present weights alone. A group's mean counts as one trial."""

    task: AtroposTask
    feed: Feed
    sampler: Sampler

    def play(self, problems: Sequence[Problem], group_size: int, seed: int) -> list[Group]:
        groups = []
        for problem, episodes in zip(problems, self.feed.groups(self.sampler, 0), strict=False):
            scores = [episode.reward for episode in episodes if episode.reward is not None]
            outcome = Outcome(fmean(scores) if scores else None)
            groups.append(Group(problem, (Episode((), (), outcome),)))
        return groups


def _mark(prompt: Tokens, tokens: Tokens, logprobs: Logprobs | None) -> int:
    return hash((prompt, tokens, logprobs))
