"""Data-parallel updates over several learners.

The loss is a sum over weighted tokens, so the shares' gradients add up to the batch's, but for
rounding. This process is rank 0 of a process group, which adds up the gradients and spreads the
weights. It has the only optimizer, so a learner that is lost takes nothing of value with it.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, TypeVar

from ratoon.backends.torch.backend import TorchBackend
from ratoon.backends.torch.tree import common_prefix
from ratoon.core.backend import CURRENT, Continuation, Example, Logprobs, StepResult, Update
from ratoon.core.errors import ServiceError
from ratoon.integrations.ray.collective import Collective, CollectiveError, Meeting, host
from ratoon.integrations.ray.pool import MAX_ATTEMPTS, Actor, ActorPool, DiedError, LostError
from ratoon.training.algorithms.batch import LocalBatch

logger = logging.getLogger(__name__)

T = TypeVar("T")

Deal = Callable[[int], Sequence[tuple[object, ...]]]
"""Gives the arguments for each of so many learners."""

MIN_COLLECTIVE_SECONDS = 60
"""A collective begins once all learners are idle, so it gets only a tenth of a job's time."""


class Replica:
    """One learner's copy of the model. All learners call the same method at the same time.

    Attributes:
        batch: The share of a batch that was last unpacked here, after what identifies it.
    """

    def __init__(self, backend: TorchBackend) -> None:
        self.backend = backend
        self.batch: tuple[object, LocalBatch] | None = None
        self._group: Collective | None = None

    def join(self, meeting: Meeting, rank: int) -> None:
        self.leave()
        self._group = Collective(meeting, rank, self.backend.device)

    def leave(self) -> None:
        if self._group:
            self._group.close()

    def follow(self, version: str) -> None:
        """Take a version of the weights from rank 0."""
        assert self._group
        weights = self.backend.weights(CURRENT if self._group.rank else version)
        self._group.broadcast(weights)
        if self._group.rank:
            self.backend.assign(weights, version)

    def add_up(self) -> None:
        """Give rank 0 the sum of the gradients."""
        assert self._group
        gradient = self.backend.gradient()
        self._group.reduce(gradient)
        if not self._group.rank:
            self.backend.assign_gradient(gradient)

    def logprobs(
        self, items: Sequence[Continuation], temperature: float, version: str
    ) -> list[Logprobs]:
        return self.backend.logprobs(items, temperature=temperature, version=version)

    def differentiate(self, examples: Sequence[Example], update: Update) -> StepResult:
        if examples:
            return self.backend.differentiate(examples, update)
        for parameter in self.backend.parameters.values():
            parameter.grad = None
        return StepResult(0.0, None, [])


class ParallelBackend:
    """A `Backend` that shares each update, and each pass of the reference, with a pool."""

    def __init__(self, backend: TorchBackend, pool: ActorPool[Replica]) -> None:
        self.context_length, self.sample = backend.context_length, backend.sample
        self.export, self.save = backend.export, backend.save
        self.reset_optimizer = backend.reset_optimizer
        self._backend = backend
        self._own = Replica(backend)
        self._pool = pool
        self._members: list[Actor] | None = None
        """The other ranks, while there is a group."""
        self._store: object = None
        self._sent: set[str] = set()
        """The versions of the weights that all members have."""

    def logprobs(
        self,
        continuations: Sequence[Continuation],
        *,
        temperature: float = 1.0,
        version: str = CURRENT,
    ) -> list[Logprobs]:
        shares = _Shares(continuations, temperature, version)
        return shares.in_order(self.each(Replica.logprobs, shares.deal, version))

    def train_step(self, examples: Sequence[Example], update: Update) -> StepResult:
        shares = _Shares(examples, update)
        results, norm = self.step(Replica.differentiate, shares.deal, CURRENT, update)
        logprobs = shares.in_order(result.logprobs for result in results)
        return StepResult(sum(result.loss for result in results), norm, logprobs)

    def freeze(self, version: str) -> None:
        self._sent.discard(version)
        self._backend.freeze(version)

    def load(self, folder: Path) -> None:
        self._sent.clear()
        self._backend.load(folder)

    def each(self, work: Callable[..., T], deal: Deal, version: str) -> list[T]:
        """What ``work(replica, *arguments)`` gives on each learner, by rank.

        They have the current weights, and this version.
        """
        return self._attempt(work, deal, version, adding_up=False)

    def step(
        self, work: Callable[..., T], deal: Deal, version: str, update: Update
    ) -> tuple[list[T], float]:
        """Like `each`, and then descend the gradients that the work left. Also gives their norm."""
        results = self._attempt(work, deal, version, adding_up=True)
        self._sent.discard(CURRENT)
        return results, self._backend.descend(update)

    def close(self) -> None:
        """End the process group. Further work forms a new one."""
        self._own.leave()
        self._members = self._store = None
        self._sent.clear()

    def _attempt(
        self, work: Callable[..., T], deal: Deal, version: str, *, adding_up: bool
    ) -> list[T]:
        """No weight of this process changes here, so after a failure it can all be done again."""
        for _ in range(MAX_ATTEMPTS):
            try:
                size = self._form()
                for missing in sorted({CURRENT, version} - self._sent):
                    self._collectively(Replica.follow, missing)
                    self._sent.add(missing)
                results = self._together(work, deal(size))
                if adding_up:
                    self._collectively(Replica.add_up)
                return results
            except (CollectiveError, DiedError) as error:
                failure = str(error)
                self.close()
            except LostError:
                self.close()
                raise
        raise ServiceError(f"The learners failed {MAX_ATTEMPTS} times at the same work: {failure}")

    def _form(self) -> int:
        """Have a group of all learners that are ready, and return its size."""
        if self._members != self._pool.ready():
            self.close()
            if self._pool.replace_the_dead() and not self._pool.wait_for_replacements():
                logger.warning(
                    "Training goes on with fewer learners, until the new ones are ready."
                )
            self._members = members = self._pool.ready()
            if members:
                seconds = max(self._pool.remote_timeout / 10, MIN_COLLECTIVE_SECONDS)
                addresses = self._pool.addresses(members)
                self._store, meeting = host(addresses, timedelta(seconds=seconds))
                self._together(Replica.join, [(meeting, rank) for rank in range(len(addresses))])
        return len(self._members or ()) + 1

    def _collectively(self, work: Callable[..., None], *arguments: object) -> None:
        if self._members:
            self._together(work, [arguments] * (len(self._members) + 1))

    def _together(self, work: Callable[..., T], dealt: Sequence[tuple[Any, ...]]) -> list[T]:
        own, *others = dealt
        wait = self._pool.start_each(self._members or [], work, others)
        return [work(self._own, *self._pool.fetch(own)), *wait()]


class _Shares:
    """Deals out items that are in this process, and puts their log-probabilities back in order."""

    def __init__(self, items: Sequence[Continuation], *arguments: object) -> None:
        self._items = items
        self._arguments = arguments
        self._order, self._costs = by_prompt(items)

    def deal(self, learners: int) -> list[tuple[object, ...]]:
        shares: list[list[Continuation]] = [[] for _ in range(learners)]
        ranks = owners(self._costs, 0, sum(self._costs), learners)
        for index, rank in zip(self._order, ranks, strict=True):
            shares[rank].append(self._items[index])
        return [(share, *self._arguments) for share in shares]

    def in_order(self, results: Iterable[list[Logprobs]]) -> list[Logprobs]:
        found = dict(zip(self._order, (each for share in results for each in share), strict=True))
        return [found[index] for index in range(len(found))]


def by_prompt(items: Sequence[Continuation]) -> tuple[list[int], list[int]]:
    """The items' indices in the order of their prompts, and the distinct tokens that each adds.

    If neighbours in this order stay together, few prefixes are computed twice.
    """
    order = sorted(range(len(items)), key=lambda index: items[index].prompt)
    ordered = [Continuation((), ()), *(items[index] for index in order)]
    return order, [_added(before, item) for before, item in pairwise(ordered)]


def owners(costs: Sequence[int], start: int, total: int, learners: int) -> list[int]:
    """The rank that each item falls to, when a batch's ``total`` cost is cut into equal stretches.

    ``start`` is the cost of the batch's items before these.
    """
    return [
        (2 * (start + end) - cost) * learners // (2 * total)
        for cost, end in zip(costs, accumulate(costs), strict=True)
    ]


def _added(before: Continuation, item: Continuation) -> int:
    if item.prompt == before.prompt:
        return len(item.tokens)
    return len(item.prompt) - common_prefix(before.prompt, item.prompt) + len(item.tokens)
