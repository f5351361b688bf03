"""GRPO whose turns go from the workers to the learners, without passing through this process.

A worker scores and credits its groups, and makes their metrics and their lines of the record. It
keeps the turns to train on in a parcel, in its machine's Ray store, from which learners fetch it.
"""

import logging
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar
from uuid import UUID, uuid4

from ratoon.core.backend import CURRENT, Backend, Tokens, Update
from ratoon.core.episodes import Group, GroupSource, Problem
from ratoon.integrations.ray.learners import ParallelBackend, Replica, by_prompt, owners
from ratoon.integrations.ray.pool import LostError
from ratoon.rollout.summaries import Summary, first_error, is_scored, promise, rollout_lines
from ratoon.training.algorithms.base import REFERENCE, Method, StepRecord
from ratoon.training.algorithms.batch import LocalBatch
from ratoon.training.algorithms.grpo import Grpo
from ratoon.training.metrics import Metrics, Tally, combined, rollout_tally, staleness

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Report:
    """What a worker tells of its part of a batch."""

    groups: list[dict[str, Any]]
    """The fields of each one's `PlayedGroup`."""
    tally: Tally
    tokens: int
    """Its part of the number that the loss is a mean over."""
    cost: int
    """The distinct tokens in its parcel."""
    warnings: Sequence[str]


def digest(grpo: Grpo, groups: Sequence[Group], warnings: Sequence[str]) -> tuple[Report, bytes]:
    """A worker's report on the groups that it played, and their parcel."""
    credited = [grpo.credited(group) for group in groups]
    turns, tokens = grpo.trained_turns(credited)
    order, costs = by_prompt([turn for turn, _ in turns])
    prompts: dict[Tokens, Tokens] = {}  # pickle stores an object once, but not an equal one
    ordered = [
        (replace(turn, prompt=prompts.setdefault(turn.prompt, turn.prompt)), advantage)
        for turn, advantage in map(turns.__getitem__, order)
    ]
    summaries = [
        {
            "lines": pickle.PickleBuffer(rollout_lines(each.group)),
            "error": first_error(each.group),
            "is_scored": is_scored(each.group),
            "promise": promise(each.group) if grpo.curriculum else None,
            "has_signal": each.has_signal,
        }
        for each in credited
    ]
    report = Report(summaries, rollout_tally(credited), tokens, sum(costs), tuple(warnings))
    return report, pickle.dumps((costs, ordered))


@dataclass(eq=False)
class Part:
    """One worker's part of a batch."""

    report: Report
    parcel: object
    """A reference to it."""
    start_again: Callable[[], Callable[[], tuple[Report, object]]]

    def groups(self, problems: Sequence[Problem]) -> list[Group]:
        pairs = zip(problems, self.report.groups, strict=True)
        return [PlayedGroup(problem, (), part=self, **fields) for problem, fields in pairs]


@dataclass(frozen=True, kw_only=True)
class PlayedGroup(Summary):
    has_signal: bool
    part: Part


@dataclass(frozen=True)
class SpreadGrpo(Method):
    """The step of `Grpo`, on a source of `PlayedGroup`s and a `ParallelBackend`."""

    grpo: Grpo

    def begin(self, backend: Backend) -> None:
        self.grpo.begin(backend)

    def step(
        self, backend: Backend, source: GroupSource, batch_size: int, update: Update
    ) -> StepRecord:
        assert isinstance(backend, ParallelBackend)
        step, draw = StepRecord(), source.next_groups
        with step.timed("sample"):
            groups = self.grpo.refilled(
                lambda count: [g for g in draw(count) if isinstance(g, PlayedGroup)], batch_size
            )
        parts = list(dict.fromkeys(group.part for group in groups))
        step.groups += groups
        step.metrics |= staleness(groups) | combined(*(part.report.tally for part in parts))
        self.grpo.learn(SpreadBatch(backend, parts), update, step)
        return step

    def state(self) -> dict[str, Any]:
        return self.grpo.state()

    def restore(self, state: Mapping[str, Any]) -> None:
        self.grpo.restore(state)


@dataclass(frozen=True)
class _Share:
    """Tells a learner which turns of some parcels are its own."""

    batch: UUID
    rank: int
    learners: int
    start: int
    """The cost of the batch's parcels before these."""
    total: int
    weight: float

    def unpack(self, replica: Replica, parcels: Sequence[bytes]) -> LocalBatch:
        if not (replica.batch and replica.batch[0] == self):
            opened = [pickle.loads(parcel) for parcel in parcels]
            costs = [cost for own, _ in opened for cost in own]
            ranks = owners(costs, self.start, self.total, self.learners)
            turns = (pair for _, own in opened for pair in own)
            examples = [
                turn.example(self.weight, advantage)
                for (turn, advantage), rank in zip(turns, ranks, strict=True)
                if rank == self.rank
            ]
            replica.batch = self, LocalBatch(replica.backend, examples)
        return replica.batch[1]


def _kl(
    replica: Replica, temperature: float, present: bool, share: _Share, *parcels: bytes
) -> Tally:
    return share.unpack(replica, parcels).kl_tally(temperature, present=present)


def _differentiate(
    replica: Replica, update: Update, version: str, share: _Share, *parcels: bytes
) -> Tally:
    batch = share.unpack(replica, parcels)
    if version == REFERENCE:
        batch.add_reference(update.temperature)  # which a new learner has yet to do
    return batch.tally(replica.differentiate(batch.examples, update), update)


class SpreadBatch:
    """A `Batch` of parcels, of which each learner takes an equal stretch."""

    def __init__(self, learners: ParallelBackend, parts: Sequence[Part]) -> None:
        self._learners = learners
        self._parts = parts
        self._id = uuid4()
        self._version = CURRENT
        self.is_empty = not any(part.report.cost for part in parts)
        self.is_sampled = True

    def kl(self, temperature: float, *, present: bool) -> Metrics:
        self._version = REFERENCE
        deal = partial(self._deal, (temperature, present))
        return combined(*self._replaying(partial(self._learners.each, _kl, deal, REFERENCE)))

    def learn(self, update: Update) -> Metrics:
        deal = partial(self._deal, (update, self._version))
        step = partial(self._learners.step, _differentiate, deal, self._version, update)
        tallies, norm = self._replaying(step)
        return combined(*tallies) | {"train/grad_norm": norm}

    def _deal(self, arguments: tuple[object, ...], learners: int) -> list[tuple[object, ...]]:
        total = sum(part.report.cost for part in self._parts)
        weight = 1 / sum(part.report.tokens for part in self._parts)
        parcels: list[list[object]] = [[] for _ in range(learners)]
        starts: dict[int, int] = {}
        start = 0
        for part in (part for part in self._parts if part.report.cost):
            end = start + part.report.cost
            for rank in range(start * learners // total, -(-end * learners // total)):
                starts.setdefault(rank, start)
                parcels[rank].append(part.parcel)
            start = end
        return [
            (*arguments, _Share(self._id, rank, learners, starts[rank], total, weight), *own)
            for rank, own in enumerate(parcels)
        ]

    def _replaying(self, work: Callable[[], T]) -> T:
        try:
            return work()
        except LostError:
            logger.warning("Episodes were lost with their machine, so the batch is played again.")
        waits = [part.start_again() for part in self._parts]
        for part, wait in zip(self._parts, waits, strict=True):
            part.report, part.parcel = wait()
        self._id = uuid4()
        return work()
