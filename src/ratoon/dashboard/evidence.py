"""The pages on what was measured: comparisons and suites."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any

from ratoon.core.errors import RatoonError
from ratoon.dashboard.pages import Page, Paged, PageNumber
from ratoon.evaluation.breakdowns import slice_table
from ratoon.evaluation.charts import Chart, chart
from ratoon.evaluation.compared import Compared, read_compared
from ratoon.evaluation.suites import History, history
from ratoon.evaluation.verdicts import Verdict
from ratoon.store.database import NotFoundError
from ratoon.store.store import Store

_Row = tuple[int, datetime | None, Compared | str]
"""A comparison's id and time, and its content or what is wrong with that."""


@dataclass(frozen=True)
class Outline:
    """A suite at a glance."""

    task: str
    problems: int
    runs: int
    trend: str
    verdict: Verdict | None
    curve: Chart | None


class EvidencePages:
    """Stored evaluations never change, so a suite's pages are cached until it gets a new one."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._outline = lru_cache(256)(lambda name, _: _outline(history(store, name)))
        self._suite = lru_cache(16)(lambda name, _, page: _suite(history(store, name), page))

    def routes(self) -> dict[str, Callable[..., Page]]:
        return {
            "/comparisons": self.comparisons,
            "/comparisons/{number}": self.comparison,
            "/suites": self.suites,
            "/suite": self.suite,
        }

    def comparisons(self, page: PageNumber = 1) -> Page:
        paged = Paged(self._store.evidence.ids("comparison")[::-1], page)
        return Page("comparisons", paged=paged, comparisons=self._comparisons(paged.rows))

    def comparison(self, number: int) -> Page:
        saved = self._store.evidence.get(number)
        if saved.kind != "comparison":
            raise NotFoundError(f"No comparison has the id {number}.")
        return Page("comparison", time=saved.time, found=read_compared(saved))

    def suites(self, page: PageNumber = 1) -> Page:
        paged = Paged(sorted(self._store.evidence.suite_names()), page)
        outlines: dict[str, Outline | str] = {}
        for name in paged.rows:
            try:
                outlines[name] = self._outline(name, self._evaluations(name))
            except RatoonError as error:
                outlines[name] = str(error)
        compared = {name: len(self._store.evidence.ids("comparison", name)) for name in outlines}
        return Page("suites", paged=paged, suites=outlines, compared=compared)

    def suite(self, name: str, page: PageNumber = 1, comparisons: PageNumber = 1) -> Page:
        if name not in self._store.evidence.suite_names():
            raise NotFoundError("The store has no suite of this name.")
        scores = self._suite(name, self._evaluations(name), page)
        compared = Paged(self._store.evidence.ids("comparison", name)[::-1], comparisons)
        rows = self._comparisons(compared.rows)
        return Page("suite", compared=compared, comparisons=rows, **scores)

    def _comparisons(self, numbers: Sequence[int]) -> list[_Row]:
        rows: list[_Row] = []
        for number in numbers:
            try:
                saved = self._store.evidence.get(number)
                rows.append((number, saved.time, read_compared(saved)))
            except RatoonError as error:
                rows.append((number, None, str(error)))
        return rows

    def _evaluations(self, suite: str) -> int:
        return len(self._store.evidence.ids("evaluation", suite))


def _outline(past: History) -> Outline:
    fair = {run.id for run in past.fair_runs}
    scores = [(n, run.evaluation.score) for n, run in enumerate(past.runs, 1) if run.id in fair]
    curve = chart(past.metric.capitalize(), scores, "run") if scores else None
    verdict = past.trend.verdict if past.trend else None
    return Outline(past.task, past.problems, len(past.runs), past.trend_in_words, verdict, curve)


def _suite(past: History, page: int) -> dict[str, Any]:
    """A suite's scores. They hold no trials, so that they are small enough to cache."""
    paged = Paged(range(len(past.runs), 0, -1), page)
    rows = [
        {
            "number": number,
            "time": run.time,
            "policy": run.label,
            "estimate": run.evaluation.estimate,
            "failure_rate": run.evaluation.failure_rate,
            "standing": past.standing(run),
            "verdict": gain.verdict if (gain := past.gain(run)) else None,
        }
        for number in paged.rows
        for run in [past.runs[number - 1]]
    ]
    return {
        "name": past.name,
        "metric": past.metric,
        "outline": _outline(past),
        "baseline": past.baseline and past.baseline.evaluation.score,
        "paged": paged,
        "runs": rows,
        "slices": slice_table(past.runs[-1].evaluation) if past.runs else [],
    }
