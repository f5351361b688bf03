"""How hard the policy is held to where it started."""

import math
from dataclasses import dataclass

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


def token_kl(logprob: float, reference: float) -> float:
    """An estimate of KL from one sampled token, which is unbiased and never negative."""
    gap = min(reference - logprob, 20.0)
    return math.expm1(gap) - gap
