"""The result that each half of the benchmark reports."""

import json
import resource
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Self


@dataclass(frozen=True)
class Result:
    """What a run cost and how much it sampled. The counts are totals over all its steps."""

    step_seconds: list[float]
    peak_memory_gb: float
    answers: int
    distinct_answers: int
    answer_tokens: int

    @classmethod
    def of(cls, step_seconds: Sequence[float], answers: Sequence[Sequence[int]]) -> Self:
        """Describe this process's run, given the token ids of every answer it sampled."""
        return cls(
            step_seconds=list(step_seconds),
            peak_memory_gb=peak_memory_gb(),
            answers=len(answers),
            distinct_answers=len({tuple(answer) for answer in answers}),
            answer_tokens=sum(len(answer) for answer in answers),
        )

    def print(self) -> None:
        """Write the result to stdout as one line of JSON."""
        print(json.dumps(asdict(self)), flush=True)


def peak_memory_gb() -> float:
    """Return the most resident memory this process has held, in units of 10^9 bytes."""
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e9
