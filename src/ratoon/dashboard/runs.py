"""The dashboard's pages on runs."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Annotated

from fastapi import Query

from ratoon.core.seeds import fingerprint
from ratoon.dashboard.journal import END, Curves, Place, SortedLines, surroundings
from ratoon.dashboard.pages import Page, Paged, PageNumber
from ratoon.dashboard.run_folders import Run, read_run, run_folders, written
from ratoon.evaluation.charts import Chart
from ratoon.evaluation.markup import TEMPLATES
from ratoon.evaluation.report import listed
from ratoon.store.database import NotFoundError

MAX_OVERLAID = 8
"""As many as the charts have colours."""

_page = partial(Page, shared=TEMPLATES.get_template("findings.html"))


class _Report(Page):
    """A run's own ``report.html``, to be saved. The dashboard's policy runs nothing in it."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def render(self, root: str) -> bytes:
        return self._path.read_bytes()


class RunPages:
    """Requests name a run by a key, which is looked up among the folders that hold one."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._curves = lru_cache(2 * MAX_OVERLAID)(Curves)

    def routes(self) -> dict[str, Callable[..., Page]]:
        return {
            "/": self.runs,
            "/overlay": self.overlay,
            "/runs/{key}": self.run,
            "/runs/{key}/rollouts": self.rollouts,
            "/runs/{key}/report.html": self.report,
        }

    def runs(self, page: PageNumber = 1) -> Page:
        paged = Paged(sorted(run_folders(self._root), key=written, reverse=True), page)
        runs = [read_run(path, self._name(path)) for path in paged.rows]
        return Page("runs", paged=paged, runs=runs, root=self._root)

    def run(
        self, key: str, label: str | None = None, before: bool = False, page: PageNumber = 1
    ) -> Page:
        """``label``, ``before`` and ``page`` choose among the test cases."""
        run = self._read(key)
        curves, damaged = self._curves(run.folder.path / "metrics.jsonl").read()
        last = SortedLines(run.folder.path / "rollouts.jsonl").before(END)
        cases = run.cases
        return _page(
            "run",
            run=run,
            cases=cases,
            label=label,
            before=before,
            paged=Paged(cases.worst(label, before=before) if cases else [], page),
            curves=curves,
            damaged=damaged,
            last_played=last and last["step"],
            has_report=run.state == "finished" and run.folder.report.is_file(),
            settings=listed(run.config) if run.config else [],
        )

    def report(self, key: str) -> Page:
        if not (path := self._find(key) / "report.html").is_file():
            raise NotFoundError("This run has no report. It writes one when it finishes.")
        return _Report(path)

    def rollouts(self, key: str, step: int = 0, group: int = 0) -> Page:
        folder = self._find(key)
        found = surroundings(folder / "rollouts.jsonl", Place(step, group))
        return _page("rollouts", key=key, name=self._name(folder), found=found)

    def overlay(self, run: Annotated[list[str] | None, Query()] = None) -> Page:
        """``run`` is given once for each."""
        keys = list(dict.fromkeys(run or ()))
        runs = [self._read(key) for key in keys[:MAX_OVERLAID]]
        names = sorted(map(self._name, run_folders(self._root)))
        curves = {r.name: self._curves(r.folder.path / "metrics.jsonl").read()[0] for r in runs}
        return _page(
            "run_overlay",
            runs=runs,
            left_out=len(keys) - len(runs),
            others={key: name for name in names if (key := fingerprint(name)) not in keys},
            most=MAX_OVERLAID,
            tests={each.result.test for each in runs if each.result},
            differences=_differences(runs),
            curves=_overlaid(curves),
        )

    def locator(self) -> Callable[[str], tuple[str, str] | None]:
        """Gives the key and the name of the run that an absolute path lies in, if one is found."""
        names = {path.resolve(): self._name(path) for path in run_folders(self._root)}

        def locate(path: str) -> tuple[str, str] | None:
            found = (names[each] for each in (Path(path), *Path(path).parents) if each in names)
            return next(((fingerprint(name), name) for name in found), None)

        return locate

    def _name(self, folder: Path) -> str:
        return "/".join(folder.relative_to(self._root).parts) or folder.resolve().name

    def _find(self, key: str) -> Path:
        for folder in run_folders(self._root):
            if fingerprint(self._name(folder)) == key:
                return folder
        raise NotFoundError("There is no such run. Its folder may have been moved or removed.")

    def _read(self, key: str) -> Run:
        folder = self._find(key)
        return read_run(folder, self._name(folder))


def _differences(runs: Sequence[Run]) -> dict[str, dict[str, str | None]]:
    """For each setting in which the runs differ, in order of name, its value by run."""
    own = {r.name: {s.name: s.value for s in listed(r.config)} for r in runs if r.config}
    names = sorted({name for settings in own.values() for name in settings})
    values = {name: {run: settings.get(name) for run, settings in own.items()} for name in names}
    return {name: by_run for name, by_run in values.items() if len({*by_run.values()}) > 1}


def _overlaid(curves: Mapping[str, Mapping[str, Sequence[Chart]]]) -> dict[str, list[Chart]]:
    """Join the runs' charts of one stage and title. A run has the same colour in each."""
    stages: dict[str, dict[str, Chart]] = defaultdict(dict)
    for run, own in curves.items():
        for stage, chart in ((stage, chart) for stage, charts in own.items() for chart in charts):
            blank = replace(chart, lines=dict.fromkeys(curves, ()), note="")
            joined = stages[stage].get(chart.title, blank)
            note = f"{joined.note} {run}: {chart.note}".lstrip() if chart.note else joined.note
            lines = {**joined.lines, run: chart.points}
            stages[stage][chart.title] = replace(joined, lines=lines, note=note)
    return {stage: list(charts.values()) for stage, charts in stages.items()}
