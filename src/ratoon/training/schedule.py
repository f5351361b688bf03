"""The learning rate at each step."""

import math
from dataclasses import dataclass
from typing import Literal

Decay = Literal["cosine", "linear", "constant"]


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up, then a decay towards ``floor``. No step has a rate of zero."""

    steps: int
    peak: float
    warmup_steps: int = 0
    decay: Decay = "cosine"
    floor: float = 0.0

    def rate(self, step: int) -> float:
        """The rate of a step, counted from 1."""
        if step <= self.warmup_steps:
            return self.peak * step / self.warmup_steps
        done = (step - 1 - self.warmup_steps) / (self.steps - self.warmup_steps)
        left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}
        return self.floor + (self.peak - self.floor) * left[self.decay]
