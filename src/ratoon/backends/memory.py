"""Recognising out-of-memory errors, which each library reports differently."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from ratoon.core.errors import RatoonError, RunError

Exhausted = Literal["GPU", "machine"]

ADVICE = "Lower --token-budget, --max-length or --batch-size, or use a smaller model or less data."

_HOST_OUT_OF_MEMORY = re.compile(
    "|".join(
        [
            "DefaultCPUAllocator",
            "std::bad_alloc",
            "Cannot allocate memory",  # ENOMEM, as when weights are mapped
            "failed to map segment",  # a library that is imported late
            "can't start new thread",  # no room for its stack
            # oneDNN gives no reason. A missing kernel fails earlier, at the descriptor.
            "could not (create|execute) a (primitive|memory)(?! descriptor)",
            r"malloc\] (Unable|Attempting) to allocate",  # MLX
        ]
    )
)


def exhausted(error: BaseException | None) -> Exhausted | None:
    """Which memory ran out, if that caused this error. A `RatoonError` is already explained."""
    if error is None or isinstance(error, RatoonError):
        return None
    if type(error).__name__ == "OutOfMemoryError":  # by name, as torch may not have been imported
        return "GPU"
    if isinstance(error, MemoryError) or _HOST_OUT_OF_MEMORY.search(str(error)):
        return "machine"
    return exhausted(error.__cause__)


@contextmanager
def needing_memory(
    when: str = "", advice: str = ADVICE, kind: type[RatoonError] = RunError
) -> Iterator[None]:
    """Re-raise an out-of-memory error as ``kind``, with advice. Also works as a decorator."""
    try:
        yield
    except Exception as error:
        if place := exhausted(error):
            raise kind(f"The {place} ran out of memory{when and ' '}{when}. {advice}") from error
        raise
