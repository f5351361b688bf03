"""Data-parallel updates over several learners.

The loss is a sum over weighted tokens, so the shards' gradients add up to the batch's, but for
rounding. This process computes one shard, sums the gradients, and has the only optimizer.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, count, pairwise, takewhile
from operator import eq
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ratoon.backends.torch.backend import TorchBackend
from ratoon.backends.torch.learner import Arrays
from ratoon.core.backend import CURRENT, Continuation, Example, Logprobs, StepResult, Update

if TYPE_CHECKING:
    from ratoon.integrations.ray.pool import ActorPool


class Replica:
    """A copy of the model in another process, which is sent the adapter with each job."""

    def __init__(self, backend: TorchBackend) -> None:
        self.backend = backend
        self._stamp: int | None = None

    def take(self, stamp: int, weights: Arrays) -> None:
        """Put the weights in the model, unless those with this stamp are there already."""
        if stamp != self._stamp:
            self.backend.assign(weights)
            self._stamp = stamp

    def logprobs(
        self, stamp: int, weights: Arrays, items: Sequence[Continuation], temperature: float
    ) -> list[Logprobs]:
        self.take(stamp, weights)
        return self.backend.logprobs(items, temperature=temperature)

    def differentiate(
        self, stamp: int, weights: Arrays, examples: Sequence[Example], update: Update
    ) -> tuple[StepResult, Arrays]:
        self.take(stamp, weights)
        return self.backend.differentiate(examples, update), self.backend.gradient()


class ParallelBackend:
    """A `Backend` that shares each update, and each pass of the reference, with a pool."""

    def __init__(self, backend: TorchBackend, pool: "ActorPool[Replica]") -> None:
        self.context_length, self.sample = backend.context_length, backend.sample
        self.export, self.save = backend.export, backend.save
        self.reset_optimizer = backend.reset_optimizer
        self._backend = backend
        self._pool = pool
        self._stamps = count()
        self._shared: dict[str, tuple[int, object]] = {}

    def logprobs(
        self,
        continuations: Sequence[Continuation],
        *,
        temperature: float = 1.0,
        version: str = CURRENT,
    ) -> list[Logprobs]:
        shares = split(continuations, self._pool.size + 1)
        own, *others = ([continuations[index] for index in share] for share in shares)
        jobs = [self._start(Replica.logprobs, version, share, temperature) for share in others]
        found = self._backend.logprobs(own, temperature=temperature, version=version)
        return _in_order(shares, [found, *(wait() for wait in jobs)])

    def train_step(self, examples: Sequence[Example], update: Update) -> StepResult:
        shares = split(examples, self._pool.size + 1)
        own, *others = ([examples[index] for index in share] for share in shares)
        jobs = [self._start(Replica.differentiate, CURRENT, share, update) for share in others]
        results = [self._backend.differentiate(own, update)]
        for wait in jobs:
            result, gradient = wait()
            self._backend.add_gradient(gradient)
            results.append(result)
        self._shared.pop(CURRENT, None)
        return StepResult(
            sum(result.loss for result in results),
            self._backend.descend(update),
            _in_order(shares, [result.logprobs for result in results]),
        )

    def freeze(self, version: str) -> None:
        self._shared.pop(version, None)
        self._backend.freeze(version)

    def load(self, folder: Path) -> None:
        self._shared.clear()
        self._backend.load(folder)

    def _start(self, work: Callable[..., Any], version: str, *rest: object) -> Callable[[], Any]:
        if version not in self._shared:
            weights = self._pool.share(self._backend.weights(version))
            self._shared[version] = next(self._stamps), weights
        return self._pool.start(work, *self._shared[version], *rest)


def split(items: Sequence[Continuation], parts: int) -> list[list[int]]:
    """The indices of at most so many shares, each with about as many distinct tokens.

    Neighbours in sorted order stay together, so few prefixes are computed twice.
    """
    if not items:
        return [[]]
    order = sorted(range(len(items)), key=lambda index: items[index].prompt)
    costs = [len(items[order[0]].prompt) + len(items[order[0]].tokens)]
    costs += [_added(items[before], items[index]) for before, index in pairwise(order)]
    total = sum(costs)
    shares: list[list[int]] = [[] for _ in range(parts)]
    for index, cost, end in zip(order, costs, accumulate(costs), strict=True):
        shares[(2 * end - cost) * parts // (2 * total)].append(index)
    return [share for share in shares if share]


def _added(before: Continuation, item: Continuation) -> int:
    if item.prompt == before.prompt:
        return len(item.tokens)
    shared = sum(takewhile(bool, map(eq, before.prompt, item.prompt)))
    return len(item.prompt) - shared + len(item.tokens)


def _in_order(shares: list[list[int]], results: list[list[Logprobs]]) -> list[Logprobs]:
    found: dict[int, Logprobs] = {}
    for share, logprobs in zip(shares, results, strict=True):
        found.update(zip(share, logprobs, strict=True))
    return [found[index] for index in range(len(found))]
