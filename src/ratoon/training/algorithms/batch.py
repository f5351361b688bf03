"""The turns that a step of GRPO learns from, and their KL from the reference."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from ratoon.core.backend import Backend, Example, Logprobs, StepResult, Update
from ratoon.training.algorithms.base import REFERENCE
from ratoon.training.metrics import Mean, Metrics, Tally, combined, update_tally


class Batch(Protocol):
    """Weighted turns, which may be spread over several processes. Only metrics come back."""

    @property
    def is_empty(self) -> bool: ...

    @property
    def is_sampled(self) -> bool:
        """Whether any of the turns was sampled. Only those have a KL."""

    def kl(self, temperature: float, *, present: bool) -> Metrics:
        """The ``kl`` of the weights that drew the turns, or of the ``present`` ones.

        From now on, `learn` has the reference's log-probabilities for its penalty.
        """

    def learn(self, update: Update) -> Metrics:
        """Make an update and describe it. Its ``kl`` is that of the weights before it."""


class LocalBatch:
    """A `Batch` whose turns are in this process.

    Attributes:
        results: Those of the updates so far.
    """

    def __init__(self, backend: Backend, examples: Sequence[Example]) -> None:
        self.examples = examples
        self.results: list[StepResult] = []
        self.is_empty = not examples
        self.is_sampled = any(example.sampled_logprobs for example in examples)
        self._backend = backend
        self._has_reference = False

    def kl(self, temperature: float, *, present: bool) -> Metrics:
        return combined(self.kl_tally(temperature, present=present))

    def learn(self, update: Update) -> Metrics:
        self.results.append(self._backend.train_step(self.examples, update))
        return combined(self.tally(self.results[-1], update))

    def add_reference(self, temperature: float) -> None:
        """Give sampled examples the reference's log-probabilities, unless they have them."""
        if self._has_reference:
            return
        sampled = [example for example in self.examples if example.sampled_logprobs]
        scored = iter(self._backend.logprobs(sampled, temperature=temperature, version=REFERENCE))
        self.examples = [
            replace(e, reference_logprobs=next(scored)) if e.sampled_logprobs else e
            for e in self.examples
        ]
        self._has_reference = True

    def kl_tally(self, temperature: float, *, present: bool) -> Tally:
        self.add_reference(temperature)
        if present:
            return self._kl(self._backend.logprobs(self.examples, temperature=temperature))
        return self._kl([example.sampled_logprobs or () for example in self.examples])

    def tally(self, result: StepResult, update: Update) -> Tally:
        return update_tally(self.examples, result, update) | self._kl(result.logprobs)

    def _kl(self, policy: Sequence[Logprobs]) -> Tally:
        """The KL per token of the policy with these log-probabilities, by importance sampling."""
        estimates = (
            math.exp(min(logprobs[place] - example.sampled_logprobs[place], 20.0))
            * _token_kl(logprobs[place], example.reference_logprobs[place])
            for example, logprobs in zip(self.examples, policy, strict=True)
            if example.sampled_logprobs and example.reference_logprobs
            for place in example.choice_places
        )
        return {"kl": Mean.of(estimates)}


def _token_kl(logprob: float, reference: float) -> float:
    """An estimate of KL from one sampled token, which is unbiased and never negative."""
    gap = min(reference - logprob, 20.0)
    return math.expm1(gap) - gap
