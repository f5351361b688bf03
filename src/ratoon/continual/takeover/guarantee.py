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
    pilot: Sequence[Trial], trials: Sequence[Trial], level: float, risk: float
) -> Threshold | None:
    """Learn then Test (Angelopoulos and others, 2021), with a fixed sequence of binomial tests.

    The chance is at most ``risk`` that this returns a confidence above which true agreement is
    below ``level``. That needs a sequence that is chosen without sight of ``trials``. So it is the
    pilot's confidences, downwards from the one that promises the clearest result.
    """
    candidates = np.unique([trial.confidence for trial in pilot if trial.confidence > 0])
    if not (len(candidates) and trials):
        return None
    answered, agreed = _counts(pilot, candidates)
    scale, rate = len(trials) / len(pilot), (agreed + level) / (answered + 1)
    start = int(np.argmax((rate - level) * np.sqrt(answered * scale)))
    answered, agreed = _counts(trials, candidates)
    found = None
    for at in range(start, -1, -1):
        if bdtrc(agreed[at] - 1, answered[at], level) > risk:
            break
        found = Threshold(float(candidates[at]), len(trials), int(answered[at]), int(agreed[at]))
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

    While agreement is at the level, it raises a false alarm about once in 100,000 audits.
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
    """Counts the prompts in a row whose slots open or end with the same two words.

    An instruction that is added beside a slot still fits the template, and shows only in this way.

    Attributes:
        longest: The longest run so far, at each slot's opening and at its end.
    """

    def __init__(self) -> None:
        self.longest: list[int] = []
        self._slots: Sequence[str] = ()
        self._runs: list[tuple[list[str], int]] = []

    def add(self, slots: Sequence[str]) -> None:
        if slots == self._slots:  # a retry
            return
        edges = [
            edge for slot in slots for words in [slot.split()] for edge in (words[:2], words[-2:])
        ]
        before = self._runs or [([], 0)] * len(edges)
        self._slots = slots
        self._runs = [
            (edge, run + 1 if edge and edge == last else 1)
            for edge, (last, run) in zip(edges, before, strict=True)
        ]
        longest = self.longest or [0] * len(edges)
        self.longest = [max(most, run) for most, (_, run) in zip(longest, self._runs, strict=True)]

    def outlasts(self, usual: Sequence[int]) -> bool:
        """Whether a run is far longer than any in training, where those were short."""
        pairs = zip(self.longest, usual, strict=False)
        return any(most < 100 and run >= max(40, 4 * most) for run, most in pairs)
