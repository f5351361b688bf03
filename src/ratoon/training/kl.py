"""How hard the policy is held to where it started."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from ratoon.core.backend import Example, Logprobs

MIN_WEIGHT, MAX_WEIGHT = 1e-4, 10.0
ADAPTATION_RATE = 0.2


@dataclass
class KlControl:
    """The weight of the KL penalty. KL is in nats per token that was not forced."""

    weight: float
    target: float | None = None
    """Given, the weight rises while KL is above it and falls while KL is below."""
    limit: float | None = None
    """Given, training ends once KL is above it."""

    @property
    def active(self) -> bool:
        """Whether KL is needed at all. Measuring it costs a pass through the reference."""
        return self.weight > 0 or self.limit is not None

    def exceeded_by(self, kl: float) -> bool:
        return self.limit is not None and kl > self.limit

    def adapt(self, kl: float) -> None:
        if self.target is not None:
            error = min(kl / self.target - 1, 1.0)
            weight = self.weight * (1 + ADAPTATION_RATE * error)
            self.weight = min(max(weight, MIN_WEIGHT), MAX_WEIGHT)


def mean_kl(examples: Sequence[Example], present: Sequence[Logprobs] | None = None) -> float:
    """The KL from the reference of the weights that drew the examples.

    Given the ``present`` weights' log-probabilities, it is theirs: each token then counts by how
    much likelier they are to draw it.
    """
    own = present or [example.sampled_logprobs or () for example in examples]
    return fmean(
        math.exp(min(logprobs[place] - example.sampled_logprobs[place], 20.0))
        * token_kl(logprobs[place], example.reference_logprobs[place])
        for example, logprobs in zip(examples, own, strict=True)
        if example.sampled_logprobs and example.reference_logprobs
        for place in example.choice_places
    )


def token_kl(logprob: float, reference: float) -> float:
    """An estimate of KL from one sampled token, which is unbiased and never negative."""
    gap = min(reference - logprob, 20.0)
    return math.expm1(gap) - gap
