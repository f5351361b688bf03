"""The pages on what the store holds: windows, models, comparisons and suites."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ratoon.core.errors import DataError, RatoonError
from ratoon.core.task import Metric
from ratoon.dashboard.pages import Page, Paged, PageNumber
from ratoon.dashboard.runs import RunPages
from ratoon.evaluation.breakdowns import slice_table
from ratoon.evaluation.charts import Chart, chart
from ratoon.evaluation.compare_result import FORMAT_VERSION
from ratoon.evaluation.suites import History, damaged, history
from ratoon.evaluation.verdicts import Verdict
from ratoon.serve.routing import Router
from ratoon.store.database import NotFoundError
from ratoon.store.evidence import Saved
from ratoon.store.history import Model
from ratoon.store.selection import describe_reasons, left_out, select
from ratoon.store.settings import LogsConfig
from ratoon.store.store import Store


@dataclass(frozen=True)
class ModelPages:
    store: Store
    runs: RunPages
    served: str
    router: Router | None

    def routes(self) -> dict[str, Callable[..., Page]]:
        return {"/windows": self.windows, "/models": self.models, "/model": self.model}

    def windows(self, page: PageNumber = 1) -> Page:
        """What `ratoon windows` lists, a row per window. Each call scans all trajectories."""
        found = select(self.store.entries(), LogsConfig(), None)
        scenarios, rounds = defaultdict(list), defaultdict(list)
        for window in reversed(found):
            scenarios[window.window_id].append(window)
        for each in self.store.ledger.rounds():
            for window_id in each.details.get("windows", ()):
                rounds[window_id].append(each)
        paged = Paged(list(scenarios.items()), page)
        rows = [
            {
                "id": window_id,
                "start": min((part.start for part in parts if part.start), default=None),
                "scenarios": len(parts),
                "ready": sum(len(part.ready) for part in parts),
                "evaluation": sum(len(part.evaluation) for part in parts),
                "left_out": describe_reasons(left_out(parts)),
                "rounds": rounds[window_id],
            }
            for window_id, parts in paged.rows
        ]
        totals = {
            "Ready to train on": sum(len(window.ready) for window in found),
            "Kept for evaluation": sum(len(window.evaluation) for window in found),
            "Left out": left_out(found).total(),
        }
        return Page("windows", paged=paged, windows=rows, totals=totals)

    def models(self, page: PageNumber = 1) -> Page:
        paged = Paged(self._names(), page)
        models = list(map(self._model, paged.rows))
        server = self.router.status() if self.router else None
        return Page("models", paged=paged, models=models, name=self.served, server=server)

    def model(
        self, name: str, versions: PageNumber = 1, history: PageNumber = 1, rounds: PageNumber = 1
    ) -> Page:
        if name not in self._names():
            raise NotFoundError("The store has no model of this name.")
        model = self._model(name)
        return Page(
            "model",
            model=model,
            base=self.store.registry.base(name),
            versions=Paged(model.versions[::-1], versions),
            history=Paged(model.history[::-1], history),
            rounds=Paged(self.store.ledger.rounds(name)[::-1], rounds),
            run_at=self.runs.locator(),
        )

    def _names(self) -> list[str]:
        """A model's first round of training comes before its first version."""
        return sorted({*self.store.registry.names(), *(r.name for r in self.store.ledger.rounds())})

    def _model(self, name: str) -> Model:
        registry = self.store.registry
        return Model(name, tuple(registry.versions(name)), tuple(registry.history(name)))


@dataclass(frozen=True)
class Side:
    name: str
    model: str | None
    score: float
    interval: tuple[float, float] | None
    valid_format: float | None
    rollouts: int
    failed: int
    first_error: str | None
    latency: dict[str, float] | None
    trained_on: int


@dataclass(frozen=True)
class Compared:
    """What the pages show of a stored comparison."""

    task: str | None
    suite: str | None
    metric: Metric
    difference: float
    interval: tuple[float, float] | None
    verdict: Verdict
    n: int
    conclusion: str
    settings: dict[str, Any]
    a: Side
    b: Side


_COMPARED = TypeAdapter(Compared)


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
        rows: list[tuple[int, datetime | None, Compared | str]] = []
        for number in paged.rows:
            try:
                saved = self._store.evidence.get(number)
                rows.append((number, saved.time, _compared(saved)))
            except RatoonError as error:
                rows.append((number, None, str(error)))
        return Page("comparisons", paged=paged, comparisons=rows)

    def comparison(self, number: int) -> Page:
        saved = self._store.evidence.get(number)
        if saved.kind != "comparison":
            raise NotFoundError(f"No comparison has the id {number}.")
        return Page("comparison", time=saved.time, found=_compared(saved))

    def suites(self, page: PageNumber = 1) -> Page:
        paged = Paged(sorted(self._store.evidence.suite_names()), page)
        outlines: dict[str, Outline | str] = {}
        for name in paged.rows:
            try:
                outlines[name] = self._outline(name, self._evaluations(name))
            except RatoonError as error:
                outlines[name] = str(error)
        return Page("suites", paged=paged, suites=outlines)

    def suite(self, name: str, page: PageNumber = 1) -> Page:
        if name not in self._store.evidence.suite_names():
            raise NotFoundError("The store has no suite of this name.")
        return self._suite(name, self._evaluations(name), page)

    def _evaluations(self, suite: str) -> int:
        return len(self._store.evidence.ids("evaluation", suite))


def _compared(saved: Saved) -> Compared:
    origin = f"Comparison {saved.id}"
    if saved.content.get("version") != FORMAT_VERSION:
        raise DataError("was written by a newer Ratoon. Upgrade to open it.", origin)
    try:
        return _COMPARED.validate_python(saved.content)
    except ValidationError as error:
        raise damaged(error, origin) from None


def _outline(past: History) -> Outline:
    fair = {run.id for run in past.fair_runs}
    scores = [(n, run.evaluation.score) for n, run in enumerate(past.runs, 1) if run.id in fair]
    curve = chart(past.metric.capitalize(), scores, "run") if scores else None
    verdict = past.trend.verdict if past.trend else None
    return Outline(past.task, past.problems, len(past.runs), past.trend_in_words, verdict, curve)


def _suite(past: History, page: int) -> Page:
    """A suite's page. It holds no trials, so that it is small enough to cache."""
    paged = Paged(range(len(past.runs), 0, -1), page)
    rows = [
        {
            "number": number,
            "time": run.time,
            "policy": run.policy,
            "estimate": run.evaluation.estimate,
            "failure_rate": run.evaluation.failure_rate,
            "standing": past.standing(run),
            "verdict": gain.verdict if (gain := past.gain(run)) else None,
        }
        for number in paged.rows
        for run in [past.runs[number - 1]]
    ]
    return Page(
        "suite",
        name=past.name,
        metric=past.metric,
        outline=_outline(past),
        baseline=past.baseline and past.baseline.evaluation.score,
        paged=paged,
        runs=rows,
        slices=slice_table(past.runs[-1].evaluation) if past.runs else [],
    )
