"""Trying again, where the type of an error says that it may pass."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from tenacity import (
    retry,
    retry_if_exception_type,
    stop_after_attempt,
    wait_exponential,
    wait_random,
)

P = ParamSpec("P")
R = TypeVar("R")

ATTEMPTS = 3
PAUSE_SECONDS = 0.5


def patiently(passing: tuple[type[Exception], ...]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Have a function retry these errors, after pauses that double and differ between clients."""
    return retry(
        retry=retry_if_exception_type(passing),
        stop=stop_after_attempt(ATTEMPTS),
        wait=wait_exponential(PAUSE_SECONDS) + wait_random(0, PAUSE_SECONDS),
        reraise=True,
    )
