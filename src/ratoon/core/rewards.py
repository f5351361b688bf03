"""What counts as a reward."""

import math
import reprlib
from typing import SupportsFloat

from ratoon.core.errors import TaskError


def as_reward(value: object) -> float:
    """A number of any numeric type as a float. Anything else is refused."""
    if isinstance(value, SupportsFloat) and math.isfinite(number := float(value)):
        return number
    raise TaskError(f"a reward must be a finite number or None, not {reprlib.repr(value)}")
