"""Trying again, where the type of an error says that it may pass."""

from collections.abc import Callable
from typing import Any, TypeVar

from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_exponential_jitter

Function = TypeVar("Function", bound=Callable[..., Any])

ATTEMPTS = 3
PAUSE_SECONDS = 0.5


def patiently(passing: tuple[type[Exception], ...]) -> Callable[[Function], Function]:
    """Have a function retry these errors, after pauses that double and differ between clients."""
    return retry(
        retry=retry_if_exception_type(passing),
        stop=stop_after_attempt(ATTEMPTS),
        wait=wait_exponential_jitter(PAUSE_SECONDS, jitter=PAUSE_SECONDS),
        reraise=True,
    )
