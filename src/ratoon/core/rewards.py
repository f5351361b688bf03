"""What counts as a reward."""

import math
import reprlib
from collections.abc import Sequence
from typing import SupportsFloat

from ratoon.core.errors import TaskError

RELATIVE_NOISE = 1e-6
ABSOLUTE_NOISE = 1e-12


def as_reward(value: object) -> float:
    """A number of any numeric type as a float. Anything else is refused."""
    if isinstance(value, SupportsFloat) and math.isfinite(number := float(value)):
        return number
    raise TaskError(f"a reward must be a finite number or None, not {reprlib.repr(value)}")


def is_tie(rewards: Sequence[float]) -> bool:
    """Whether rewards differ by no more than float32 rounding."""
    noise = ABSOLUTE_NOISE + RELATIVE_NOISE * max(map(abs, rewards))
    return max(rewards) - min(rewards) <= noise
