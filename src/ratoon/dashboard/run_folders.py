"""Finding runs, and reading how each stands from its folder."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Literal

from ratoon.core.errors import RatoonError, describe
from ratoon.core.seeds import fingerprint
from ratoon.dashboard.journal import END, SortedLines
from ratoon.evaluation.breakdowns import Table, label_tables
from ratoon.evaluation.cases import Cases
from ratoon.evaluation.evidence import START, Evidence
from ratoon.evaluation.results import Evaluation
from ratoon.store.runs import RunFolder
from ratoon.training.settings import TrainConfig
from ratoon.training.status import Status

MAX_DEPTH = 3

IDLE_SECONDS = 600
"""A run that cannot be seen to be training or to have ended is idle after this long unwritten."""

State = Literal["training", "idle", "stopped", "failed", "finished", "damaged"]

_Tests = tuple[tuple[str, float], ...]
"""The tested stages, each with its file's time, so that a cache sees when one is made again."""

_DAMAGE = (RatoonError, OSError, ValueError, LookupError, TypeError)


@dataclass(frozen=True)
class Finding:
    """What a run's tests have shown so far. It holds no trials, so that many can be cached."""

    metric: str
    score: str
    gain: str
    in_words: str
    tone: str
    sentences: list[str]
    stages: Table
    slices: Table
    label_tables: dict[str, Table]
    test: str
    """A fingerprint of the metric and the problems' names."""


@dataclass
class Run:
    """A run as its folder shows it now, as far as that can be read."""

    name: str
    folder: RunFolder
    written: datetime
    state: State = "damaged"
    config: TrainConfig | None = None
    step: int = 0
    steps: int = 0
    tests: _Tests = ()
    finding: Finding | None = None
    warnings: list[str] = field(default_factory=list)
    problem: str | None = None
    """Why it failed, or what is damaged."""

    @property
    def key(self) -> str:
        return fingerprint(self.name)

    @property
    def ended_early(self) -> bool:
        return self.state == "finished" and self.step < self.steps

    @property
    def result(self) -> Finding | None:
        """The finding of the whole run."""
        return self.finding if self.state == "finished" else None

    @property
    def cases(self) -> Cases | None:
        return _cases(self.folder, self.tests) if self.result else None


def read_run(path: Path, name: str) -> Run:
    folder = RunFolder(path.absolute())
    run = Run(name, folder, datetime.fromtimestamp(written(path), UTC))
    try:
        folder.manifest()
        run.config = config = TrainConfig.load(folder.config)
        with folder.probing() as is_locked:
            status = Status.read(folder)
        run.steps = sum(config.of_stage(stage, "steps") for stage in config.stages)
        last = SortedLines(path / "metrics.jsonl").before(END) or {}
        run.step = last.get("step", 0)
        run.warnings, run.problem = ([*status.warnings], status.error) if status else ([], None)
        stages = status.tested if status else [START, *config.stages]
        times = ((stage, _time(path / "evaluations" / f"{stage}.json")) for stage in stages)
        run.tests = tuple(pair for pair in times if pair[1])
        if len(run.tests) > 1:
            run.finding = _finding(folder, run.tests, bool(run.warnings))
        run.state = _state(run, status, is_locked, last.get("seconds/step", 0))
    except _DAMAGE as error:
        run.problem = describe(error)
    return run


def _state(run: Run, status: Status | None, is_locked: bool | None, pace: float) -> State:
    folder = run.folder
    if status and status.state != "training":
        return status.state
    if is_locked:
        return "training"
    if status and status.is_from_here and is_locked is False:
        return "stopped"  # by a signal that left it no time to say so
    is_extended = run.step < run.steps and _time(folder.config) > _time(folder.report)
    if not status and folder.finished and not is_extended:
        return "finished"
    silence = time.time() - run.written.timestamp()
    return "training" if silence < max(IDLE_SECONDS, 3 * pace) else "idle"


def run_folders(root: Path, depth: int = MAX_DEPTH) -> Iterator[Path]:
    """The runs in a folder, in a sweep there, and so on. What cannot be listed holds none."""
    _, folders, files = next(os.walk(root), (root, [], []))
    if "run.json" in files and "config.toml" in files:
        yield root
    elif depth:
        for name in folders:
            yield from () if name.startswith(".") else run_folders(root / name, depth - 1)


def written(folder: Path) -> float:
    """When a run last wrote, in seconds since 1970."""
    return max(_time(folder / name) for name in ("config.toml", "metrics.jsonl", "evaluations"))


def _time(path: Path) -> float:
    """When a file was last written, or 0 if it is not there."""
    try:
        return path.stat().st_mtime
    except OSError:
        return 0


def _evidence(folder: RunFolder, tests: _Tests) -> Evidence:
    return Evidence({stage: Evaluation.read(folder.evaluation(stage)) for stage, _ in tests})


@lru_cache(2)
def _cases(folder: RunFolder, tests: _Tests) -> Cases:
    return Cases(_evidence(folder, tests))


@lru_cache(256)
def _finding(folder: RunFolder, tests: _Tests, is_warned: bool) -> Finding:
    evidence = _evidence(folder, tests)
    last = evidence.last
    return Finding(
        metric=last.metric,
        score=last.describe(last.estimate),
        gain=last.describe(evidence.overall.gain, "+"),
        in_words=evidence.in_words,
        tone=evidence.tone(is_warned=is_warned),
        sentences=[evidence.conclusion, *evidence.baselines],
        stages=evidence.table(),
        slices=evidence.slice_table(),
        label_tables=label_tables(last),
        test=fingerprint([last.metric, sorted(trial.problem for trial in last.trials)]),
    )
