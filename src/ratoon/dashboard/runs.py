"""The dashboard's pages on runs."""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Literal

from ratoon.core.errors import RatoonError, describe
from ratoon.core.seeds import fingerprint
from ratoon.dashboard.journal import END, Curves, Place, SortedLines, surroundings
from ratoon.dashboard.pages import Page, Paged, PageNumber
from ratoon.evaluation.comparison import Comparison
from ratoon.evaluation.evidence import START, Evidence
from ratoon.evaluation.results import Evaluation
from ratoon.store.database import NotFoundError
from ratoon.store.runs import RunFolder
from ratoon.training.settings import TrainConfig

MAX_DEPTH = 3

IDLE_SECONDS = 600
"""A run with no writes for this long is idle. Probing its lock instead could block a resume."""

Status = Literal["training", "idle", "finished", "damaged"]

_DAMAGE = (RatoonError, OSError, ValueError, LookupError, TypeError)


@dataclass(frozen=True)
class Finding:
    """What a run's tests have shown so far. It holds no trials, so that many can be cached."""

    metric: str
    gain: str
    overall: Comparison
    sentences: list[str]
    table: list[list[str]]


@dataclass
class Run:
    """A run as its folder shows it now, as far as that can be read."""

    key: str
    name: str
    written: datetime
    status: Status = "damaged"
    config: TrainConfig | None = None
    step: int = 0
    steps: int = 0
    finding: Finding | None = None
    problem: str | None = None


class RunPages:
    """Requests name a run by a key, which is looked up among the folders that hold one."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._curves = lru_cache(8)(Curves)

    def routes(self) -> dict[str, Callable[..., Page]]:
        return {"/": self.runs, "/runs/{key}": self.run, "/runs/{key}/rollouts": self.rollouts}

    def runs(self, page: PageNumber = 1) -> Page:
        paged = Paged(sorted(_folders(self._root), key=_written, reverse=True), page)
        return Page("runs", paged=paged, runs=list(map(self._read, paged.rows)), root=self._root)

    def run(self, key: str) -> Page:
        folder = self._find(key)
        run = self._read(folder)
        curves, damaged = self._curves(folder / "metrics.jsonl").read()
        last = SortedLines(folder / "rollouts.jsonl").before(END)
        return Page(
            "run",
            run=run,
            curves=curves,
            damaged=damaged,
            last_played=last and last["step"],
            settings=run.config.saved() if run.config else {},
        )

    def rollouts(self, key: str, step: int = 0, group: int = 0) -> Page:
        folder = self._find(key)
        found = surroundings(folder / "rollouts.jsonl", Place(step, group))
        return Page("rollouts", key=key, name=self._name(folder), found=found)

    def locator(self) -> Callable[[str], tuple[str, str] | None]:
        """Gives the key and the name of the run that an absolute path lies in, if one is found."""
        names = {path.resolve(): self._name(path) for path in _folders(self._root)}

        def locate(path: str) -> tuple[str, str] | None:
            found = (names[each] for each in (Path(path), *Path(path).parents) if each in names)
            return next(((fingerprint(name), name) for name in found), None)

        return locate

    def _name(self, folder: Path) -> str:
        return "/".join(folder.relative_to(self._root).parts) or folder.resolve().name

    def _find(self, key: str) -> Path:
        for folder in _folders(self._root):
            if fingerprint(self._name(folder)) == key:
                return folder
        raise NotFoundError("There is no such run. Its folder may have been moved or removed.")

    def _read(self, path: Path) -> Run:
        name, folder, written = self._name(path), RunFolder(path), _written(path)
        run = Run(fingerprint(name), name, datetime.fromtimestamp(written, UTC))
        try:
            folder.manifest()
            run.config = config = TrainConfig.load(folder.config)
            stages = config.stages
            run.steps = sum(config.of_stage(stage, "steps") for stage in stages)
            last = SortedLines(path / "metrics.jsonl").before(END) or {}
            run.step = last.get("step", 0)
            patience = max(IDLE_SECONDS, 3 * last.get("seconds/step", 0))
            status: Status = "training" if time.time() - written < patience else "idle"
            is_extended = run.step < run.steps and _time(folder.config) > _time(folder.report)
            tested = [(s, _time(path / "evaluations" / f"{s}.json")) for s in (START, *stages)]
            run.finding = _finding(folder, tuple(pair for pair in tested if pair[1]))
            run.status = "finished" if folder.finished and not is_extended else status
        except _DAMAGE as error:
            run.problem = describe(error)
        return run


def _folders(root: Path, depth: int = MAX_DEPTH) -> Iterator[Path]:
    """The runs in a folder, in a sweep there, and so on. What cannot be listed holds none."""
    _, folders, files = next(os.walk(root), (root, [], []))
    if "run.json" in files and "config.toml" in files:
        yield root
    elif depth:
        for name in folders:
            yield from () if name.startswith(".") else _folders(root / name, depth - 1)


def _time(path: Path) -> float:
    """When a file was last written, or 0 if it is not there."""
    try:
        return path.stat().st_mtime
    except OSError:
        return 0


def _written(folder: Path) -> float:
    return max(_time(folder / name) for name in ("config.toml", "metrics.jsonl", "evaluations"))


@lru_cache(256)
def _finding(folder: RunFolder, tested: tuple[tuple[str, float], ...]) -> Finding | None:
    """Summarise the tested stages. The files' times are in ``tested`` to invalidate the cache."""
    if len(tested) < 2:
        return None
    results: dict[str, Evaluation] = {
        stage: Evaluation.read(folder.evaluation(stage)) for stage, _ in tested
    }
    evidence = Evidence(results)
    overall, last = evidence.overall, evidence.last
    sentences = [evidence.conclusion, *evidence.baselines]
    gain = last.describe(overall.gain, "+")
    return Finding(last.metric, gain, overall, sentences, evidence.table())
