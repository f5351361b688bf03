"""Training on groups from Atropos environments, which sample from this run."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from ratoon.core.backend import Sampler
from ratoon.core.episodes import Episode, Group, Outcome, Problem, Turn
from ratoon.core.errors import DataError, ServiceError
from ratoon.core.seeds import derive_seed
from ratoon.core.task import EventLoop, Task
from ratoon.integrations.atropos.api import AtroposApi, read_group
from ratoon.integrations.atropos.generation import Generations, generating
from ratoon.services.processes import Service
from ratoon.training.session import Session

logger = logging.getLogger(__name__)


POLL_SECONDS = 0.05

MAX_AGE = 8
"""The most updates that may lie between drawing a group and training on it."""


@dataclass(kw_only=True)
class Feed:
    """Validates the groups that arrive from the API, and tracks how stale they are.

    Atropos does not say which weights sampled a group, so each answer served is remembered with the
    update count at the time. A row that the environment changed counts as fresh. A resumed run gets
    new groups, so it differs from an unbroken one.
    """

    refused: list[str]
    """Gets a message for each group that cannot be used."""
    api: AtroposApi
    generations: Generations
    loop: EventLoop
    rows: int
    """In a batch."""
    vocabulary: int
    max_length: int
    remote_timeout: float
    """Seconds to wait for a usable group."""
    updates: Callable[[], int]
    services: Sequence[Service]
    _drawn_at: dict[int, int] = field(default_factory=dict)
    _unread: list[dict[str, Any]] = field(default_factory=list)
    _arrived: int = 0

    def groups(self, sampler: Sampler, max_age: int) -> Iterator[list[Episode]]:
        """Each next group that is recent enough. ``sampler`` answers while one is waited for."""
        deadline = time.monotonic() + self.remote_timeout
        while True:
            if episodes := self._next(sampler, max_age):
                yield episodes
                deadline = time.monotonic() + self.remote_timeout
            elif time.monotonic() > deadline:
                raise ServiceError(self._why_starved())

    def _next(self, sampler: Sampler, max_age: int) -> list[Episode] | None:
        self._unread = self._unread or self.loop.run(self.api.batch())
        if not self._unread:
            for service in self.services:
                service.check()
            for turn, text in self.generations.answer(sampler, self.rows):
                for key in (_token_key(turn), _text_key(turn, text)):
                    self._drawn_at[key] = self.updates()
            time.sleep(POLL_SECONDS)
            return None
        self._arrived += 1
        if self._arrived == 1 and not self._drawn_at:
            logger.warning(
                "Groups arrive, but no environment has sampled from this run. "
                "One that samples elsewhere never sees what is learned."
            )
        try:
            episodes = read_group(self._unread.pop(), self.vocabulary, self.max_length)
        except DataError as error:
            self.refused.append(f"Atropos group {self._arrived}: {error}")
            logger.warning("%s", self.refused[-1])
            return None
        age = max(self._age(turn) for episode in episodes for turn in episode.turns)
        return episodes if age <= max_age else None

    def _age(self, turn: Turn) -> int:
        text = self.generations.text(turn.tokens)
        key = _token_key(turn) if turn.logprobs else _text_key(turn, text)
        return self.updates() - self._drawn_at.get(key, self.updates())

    def _why_starved(self) -> str:
        if self.refused:
            cause = f"The last to be refused was {self.refused[-1]}"
        elif refusals := self.generations.refusals:
            cause = f"A request for a sample was refused: {refusals[-1]}"
        elif self._drawn_at:
            cause = (
                f"Its groups must add up to exactly {self.rows} rows (--batch-size times "
                "--group-size), and by default it drops those whose scores all tie. "
                "If it fails to send them, its log says so."
            )
        else:
            cause = "No environment has asked for a sample. Start one, or give --atropos-env."
        return (
            f"No usable group came from Atropos within {self.remote_timeout:g} s "
            f"(--remote-timeout). {cause}"
        )


@dataclass(frozen=True)
class AtroposPlayer:
    """Gives the loop the next groups in place of playing its problems."""

    task: Task
    feed: Feed
    sampler: Sampler
    temperature: float

    def play(self, problems: Sequence[Problem], group_size: int, seed: int) -> list[Group]:
        arriving = self.feed.groups(self.sampler, MAX_AGE)
        return [Group(problem, self._with_logprobs(next(arriving))) for problem in problems]

    def _with_logprobs(self, episodes: list[Episode]) -> tuple[Episode, ...]:
        """Fill in missing logprobs from the current weights, so that clipping and KL still work."""
        bare = [turn for episode in episodes for turn in episode.turns if not turn.logprobs]
        found = iter(self.sampler.logprobs(bare, temperature=self.temperature))
        return tuple(
            replace(e, turns=tuple(replace(t, logprobs=t.logprobs or next(found)) for t in e.turns))
            for e in episodes
        )


@dataclass(frozen=True)
class AtroposTester:
    """Tests on groups sampled by the current weights only. A group's mean is one trial."""

    task: Task
    feed: Feed
    sampler: Sampler

    def play(self, problems: Sequence[Problem], group_size: int, seed: int) -> list[Group]:
        groups = []
        for problem, episodes in zip(problems, self.feed.groups(self.sampler, 0), strict=False):
            scores = [episode.reward for episode in episodes if episode.reward is not None]
            outcome = Outcome(fmean(scores) if scores else None)
            groups.append(Group(problem, (Episode((), (), outcome),)))
        return groups


def _token_key(turn: Turn) -> int:
    return hash((turn.prompt, turn.tokens, turn.logprobs))


def _text_key(turn: Turn, text: str) -> int:
    """For an environment that sends no log-probabilities, and may have encoded the text anew."""
    return hash((turn.prompt, text.strip()))


def open_feed(session: Session, api: AtroposApi, refused: list[str], generate_port: int) -> Feed:
    """Register the run as the API's trainer, and serve its environments until the session ends."""
    model, config, state = session.plan.model, session.plan.config, session.state
    rows = config.of_stage("grpo", "batch_size") * config.group_size
    session.loop.run(api.register(state.run_id, rows, config.max_length))
    seed = derive_seed(config.seed, "generate", state.step)
    generations = Generations(
        model.renderer,
        model.sampling(config.temperature),
        model.vocabulary,
        config.max_length,
        seed,
    )
    session.stack.enter_context(generating(generations, generate_port))
    return Feed(
        refused=refused,
        api=api,
        generations=generations,
        loop=session.loop,
        rows=rows,
        vocabulary=model.vocabulary,
        max_length=config.max_length,
        remote_timeout=config.remote_timeout,
        updates=lambda: state.updates,
        services=session.services,
    )
