"""The confidence above which a small model agrees with the upstream, and the watch on it after."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import bdtrc


class Trial(NamedTuple):
    """The small model's try at a call. Its confidence is 0 if it has no answer."""

    confidence: float
    agrees: bool


@dataclass(frozen=True)
class Threshold:
    """A confidence, and how the calls that reach it went."""

    confidence: float
    calls: int
    answered: int
    agreed: int

    @property
    def share(self) -> float:
        return self.answered / self.calls


def calls_needed(level: float, risk: float) -> int:
    """The fewest calls that can show a level of agreement, if all of them agree."""
    return math.ceil(math.log(risk) / math.log(level))


def find_threshold(
    pilot: Sequence[Trial], samples: Sequence[Sequence[Trial]], level: float, risk: float
) -> Threshold | None:
    """Learn then Test (Angelopoulos and others, 2021), with a fixed sequence of binomial tests.

    The chance is at most ``risk`` that this returns a confidence above which true agreement is
    below ``level``, in any of the populations that ``samples`` are from. Its figures are the first
    sample's. The sequence must be chosen without sight of them. So it is the pilot's confidences,
    downwards from the one that promises the clearest result.
    """
    candidates = np.unique([0.5, 0.9, *(trial.confidence for trial in pilot if trial.confidence)])
    answered, agreed = _counts(pilot, candidates)
    start = int(np.argmax(((agreed + level) / (answered + 1) - level) * np.sqrt(answered)))
    counts = np.array([_counts(sample, candidates) for sample in samples])
    found = None
    for at in range(start, -1, -1):
        answered, agreed = counts[:, :, at].T
        if not (bdtrc(agreed - 1, answered, level) <= risk).all():
            break
        found = Threshold(float(candidates[at]), len(samples[0]), int(answered[0]), int(agreed[0]))
    return found


def _counts(trials: Sequence[Trial], thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    every = np.sort([trial.confidence for trial in trials])
    right = np.sort([trial.confidence for trial in trials if trial.agrees])
    return len(every) - every.searchsorted(thresholds), len(right) - right.searchsorted(thresholds)


def is_below(agreed: int, count: int, level: float) -> bool:
    """Whether so few agreements are measurably fewer than the level."""
    return bool(count and bdtrc(agreed, count, level) > 0.95)


@dataclass
class Audit:
    """Page's CUSUM test, of the level against twice its odds of disagreement.

    While agreement is at the level, it raises a false alarm about once in 50,000 audits.
    """

    level: float
    evidence: float = 0.0

    def add(self, agrees: bool) -> None:
        step = math.log((1 if agrees else 2) / (2 - self.level))
        self.evidence = max(self.evidence + step, 0.0)

    @property
    def is_suspicious(self) -> bool:
        """True after two disagreements close together. Every call is then audited."""
        return self.evidence > 1

    @property
    def has_failed(self) -> bool:
        return self.evidence > math.log(1000)


class Refrains:
    """Counts the prompts in a row whose slots open or end with the same few characters.

    An instruction that is added beside a slot still fits the template, and shows only in this way.
    """

    def __init__(self) -> None:
        self._slots: Sequence[str] = ()
        self._runs: dict[tuple[int, str], int] = {}

    def add(self, slots: Sequence[str]) -> list[int]:
        """The length of the run at each slot's opening and at its end. A retry is in no run."""
        if slots == self._slots:
            return [0] * 2 * len(slots)
        edges = enumerate(edge for slot in slots for edge in (slot[:10], slot[-10:]))
        self._slots, self._runs = slots, {edge: self._runs.get(edge, 0) + 1 for edge in edges}
        return [*self._runs.values()]
