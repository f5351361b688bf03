"""What `compare` returns, and keeps in the store."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from ratoon.core.task import Metric
from ratoon.evaluation.comparison import Match
from ratoon.evaluation.results import Evaluation
from ratoon.evaluation.statistics import Estimate
from ratoon.evaluation.verdicts import Verdict

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Latency:
    """Seconds per reply. For a local model, a batch's time is divided among its replies."""

    median: float
    p95: float

    @staticmethod
    def of(seconds: list[float]) -> "Latency | None":
        return Latency(*np.percentile(seconds, [50, 95]).tolist()) if seconds else None


@dataclass(frozen=True)
class SideResult:
    name: str
    model: str
    evaluation: Evaluation
    latency: Latency | None
    """``None`` if the score reads recorded answers, and draws none."""
    adapter: str | None = None
    url: str | None = None
    trained_on: int = 0
    """How many of the problems it is known to have been trained on."""

    def summary(self) -> dict[str, Any]:
        evaluation = self.evaluation
        failures = [trial for trial in evaluation.trials if trial.value is None]
        errors = (f"{trial.problem}: {trial.error or 'the reward was None'}" for trial in failures)
        return {
            **{name: getattr(self, name) for name in ("name", "model", "adapter", "url")},
            **{name: getattr(evaluation, name) for name in ("score", "interval", "valid_format")},
            "rollouts": len(evaluation.trials),
            "failed": len(failures),
            "first_error": next(errors, None),
            "latency": self.latency and asdict(self.latency),
            "trained_on": self.trained_on,
        }


@dataclass(frozen=True)
class CompareResult:
    """B against A. The difference, its interval and the verdict are about B."""

    a: SideResult
    b: SideResult
    match: Match
    settings: dict[str, Any]
    """Those of the task or the suite, resolved."""
    refused: tuple[str, ...]
    """A message for each record of the data that could not be used."""
    id: int | None = None
    """Its number in the store."""

    @property
    def metric(self) -> Metric:
        return self.match.b.metric

    @property
    def difference(self) -> float:
        """Positive if B did better, also where a lower score is the better one."""
        return self.match.comparison.gain.value

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95 % interval of the difference."""
        return self.match.comparison.gain.interval

    @property
    def verdict(self) -> Verdict:
        return self.match.comparison.verdict

    @property
    def n(self) -> int:
        """The problems on which both have a score."""
        return self.match.comparison.n

    @property
    def needed(self) -> int | None:
        """About how many problems in total would settle an inconclusive comparison."""
        return self.match.comparison.needed

    @property
    def format_difference(self) -> Estimate | None:
        """B's share of replies in the task's format less A's, if it has a format."""
        return self.match.format_difference

    @property
    def in_words(self) -> str:
        """The verdict with both names, and for an open one what would settle it."""
        a, b = f"A ({self.a.name})", f"B ({self.b.name})"
        gain = self.match.b.describe(self.match.comparison.gain, "+")
        figures = f"B's gain in {self.metric} is {gain} on {self.n} problems."
        figures = f"{figures} {self.match.comparison.missing}".strip()
        if self.verdict == "inconclusive":
            return f"Inconclusive: {b} is not shown to differ from {a}. {figures}"
        return f"{b} is {self.verdict} than {a}: {figures}"

    def table(self) -> list[list[str]]:
        """A header, and a row of text for each figure that either side has."""
        figures: dict[str, Callable[[SideResult], str | None]] = {
            f"{self.metric.capitalize()} (95% interval)": _score,
            "Valid format": _valid_format,
            "Seconds a reply (95th percentile)": _latency,
            "Rollouts without a score": _failures,
            "Problems it was trained on": lambda side: str(side.trained_on or ""),
        }
        rows = [["", f"A: {self.a.name}", f"B: {self.b.name}"]]
        for title, figure in figures.items():
            if any(cells := [figure(self.a), figure(self.b)]):
                rows.append([title, *(cell or "-" for cell in cells)])
        return rows

    def record(self) -> dict[str, Any]:
        """What the store keeps."""
        names = ("metric", "difference", "interval", "verdict", "n", "needed")
        return {
            "version": FORMAT_VERSION,
            **{name: self.settings.get(name) for name in ("task", "suite")},
            **{name: getattr(self, name) for name in names},
            "missing": self.match.comparison.missing or None,
            "winner": {"better": "b", "worse": "a"}.get(self.verdict),
            "conclusion": self.in_words,
            "format_difference": self.format_difference and asdict(self.format_difference),
            "a": self.a.summary(),
            "b": self.b.summary(),
            "settings": self.settings,
            "refused": self.refused,
        }

    def summary(self) -> dict[str, Any]:
        return {"id": self.id, **self.record()}


def _score(side: SideResult) -> str:
    return side.evaluation.describe(side.evaluation.estimate)


def _valid_format(side: SideResult) -> str | None:
    share = side.evaluation.valid_format
    return None if share is None else f"{share:.1%}"


def _latency(side: SideResult) -> str | None:
    if side.latency is None:
        return None
    return f"{side.latency.median:.3g} ({side.latency.p95:.3g})" + ("" if side.url else ", batched")


def _failures(side: SideResult) -> str:
    trials = side.evaluation.trials
    return f"{sum(trial.value is None for trial in trials)} of {len(trials)}"
