"""Saved suites as the store keeps them, with their scores and trends. Reading one runs no code."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ratoon.backends.settings import ModelConfig
from ratoon.core.errors import ConfigError, DataError, TaskError
from ratoon.core.seeds import fingerprint
from ratoon.core.task import Metric
from ratoon.core.validation import first_fault
from ratoon.evaluation.breakdowns import figures, slice_figures
from ratoon.evaluation.comparison import Comparison, Match, trend
from ratoon.evaluation.results import Evaluation
from ratoon.store.evidence import Saved
from ratoon.store.history import version_label
from ratoon.store.registry import cache_name
from ratoon.store.store import Store
from ratoon.tasks.builder import SavedProblems

FORMAT_VERSION = 1
TREND_RUNS = 5
_TRENDS = {"better": "improving", "worse": "declining", "inconclusive": "no measurable trend"}


@dataclass(frozen=True)
class SavedSuite(SavedProblems):
    """Problems in full, with all else that decides how a policy scores on them."""

    name: str
    seed: int
    settings: dict[str, Any]
    """The settings that the suite fixes."""
    code: tuple[str, ...]
    """A fingerprint of the task's code, and then one of each reward's."""
    from_python: bool
    """Whether any of that code was passed as a Python object, and so cannot be reloaded."""
    rules: str
    """A fingerprint of the scoring archetypes and of the simulator's behaviour on the problems."""
    release: str
    """The version of Ratoon that saved it."""
    version: int = FORMAT_VERSION

    def record(self) -> dict[str, Any]:
        """The suite as JSON values.

        Raises:
            TaskError: A problem would not come back as it is.
        """
        for problem in self.problems:
            if not _survives_json(problem.row):
                raise TaskError(
                    f"The problem {problem.id} cannot be saved. Its row may hold only text, "
                    "finite numbers, booleans, None, lists, and dicts whose keys are text."
                )
        return dict(json.loads(json.dumps(_SUITE.dump_python(self, warnings=False))))

    @staticmethod
    def read(record: Mapping[str, Any], origin: str) -> "SavedSuite":
        check_version(record, origin)
        try:
            return _SUITE.validate_python(record)
        except ValidationError as error:
            raise damaged(error, origin) from None


_SUITE = TypeAdapter(SavedSuite)


def read_suite(store: Store, name: str) -> SavedSuite:
    """The suite of this name, or a `ConfigError` that lists the others."""
    if (saved := store.evidence.suite(name)) is None:
        names = ", ".join(store.evidence.suite_names())
        others = f"which has: {names}." if names else "nor any other. See: ratoon suites --help"
        raise ConfigError(f"There is no suite {name!r} in {store.name}, {others}")
    return SavedSuite.read(saved.content, f"The suite {name}")


def check_version(record: Mapping[str, Any], origin: str) -> None:
    """Refuse a suite or an evaluation in a format that this release does not know."""
    if record.get("version") != FORMAT_VERSION:
        raise DataError("was written by a newer Ratoon. Upgrade to open it.", origin)


def damaged(error: ValidationError, origin: str) -> DataError:
    """The first fault of a stored record."""
    fault = first_fault(error)
    return DataError(f"is damaged: {fault.problem}", origin, fault.field)


def _survives_json(value: Mapping[str, Any]) -> bool:
    try:
        return fingerprint(json.loads(json.dumps(value, allow_nan=False))) == fingerprint(value)
    except (TypeError, ValueError, RecursionError):
        return False


@dataclass(frozen=True)
class SuiteRun:
    id: int
    time: datetime
    policy: str
    label: str
    """What people read for the policy: its version, if the registry has one."""
    evaluation: Evaluation
    trained_on: int
    """How many of the suite's problems the weights were trained on."""
    made_baseline: bool
    judge: str | None = None
    """A fingerprint of the judge that gave the scores, if one did."""


@dataclass(frozen=True)
class History:
    """A suite's description and its runs, oldest first.

    A run is left out of comparisons if its weights were trained on the suite, or if its judge
    differs from the last run's. Trends take the runs in the order scored, whatever their policy.
    """

    name: str
    task: str
    metric: Metric
    problems: int
    runs: tuple[SuiteRun, ...]

    @cached_property
    def fair_runs(self) -> list[SuiteRun]:
        return [run for run in self.runs if not run.trained_on and run.judge == self.runs[-1].judge]

    @property
    def baseline(self) -> SuiteRun | None:
        """The run that was last made the baseline, or else the first."""
        chosen = [run for run in self.fair_runs if run.made_baseline]
        return next(iter(chosen[-1:] or self.fair_runs), None)

    @cached_property
    def trend(self) -> Comparison | None:
        """The gain per run over the last `TREND_RUNS`. There is none before the third."""
        recent = [run.evaluation for run in self.fair_runs[-TREND_RUNS:]]
        return _if_paired(lambda: trend(recent)) if len(recent) > 2 else None

    @property
    def direction(self) -> str | None:
        return _TRENDS[self.trend.verdict] if self.trend else None

    @property
    def last_in_words(self) -> str:
        """The last run against the baseline."""
        last, baseline = self.runs[-1], self.baseline
        if baseline is None or baseline is last or last.trained_on:
            return f"On the suite {self.name}, this run {self.standing(last)}."
        score = baseline.evaluation.format(baseline.evaluation.score)
        result = f"Gain over the baseline, {baseline.label} at {score}: {self.standing(last)}."
        return f"{result} {gain.missing}".strip() if (gain := self.gain(last)) else result

    @property
    def trend_in_words(self) -> str:
        if not self.trend:
            if len(self.fair_runs) > 2:
                return "No trend: no problem has a score in each of the last runs."
            return "No trend yet: it takes three runs."
        recent = self.fair_runs[-TREND_RUNS:]
        slope = recent[-1].evaluation.describe(self.trend.gain, "+")
        result = f"Last {len(recent)} runs: {self.direction}, a gain of {slope} a run."
        return result if self.trend.gain.interval else f"{result} {self.trend.missing}"

    def gain(self, run: SuiteRun) -> Comparison | None:
        """A run's paired gain over the baseline, with the verdict that `compare` would give."""
        baseline = self.baseline
        if not baseline or run is baseline or run.trained_on or run.judge != baseline.judge:
            return None
        return _if_paired(lambda: Match.of(baseline.evaluation, run.evaluation).comparison)

    def standing(self, run: SuiteRun) -> str:
        """A run against the baseline, in a few words."""
        if gain := self.gain(run):
            return f"{run.evaluation.describe(gain.gain, '+')}, {gain.in_words}"
        if run.trained_on:
            return f"is not compared: trained on {run.trained_on} of its problems"
        if run.judge != self.runs[-1].judge:
            return "is not compared: the judge has changed since"
        return "is the baseline" if run is self.baseline else "no problem has both scores"

    def table(self) -> list[list[str]]:
        """A header, and a row of text for each run."""
        score = f"{self.metric.capitalize()} (95% interval)"
        return [["Time (UTC)", "Policy", score, "No score", "Gain over the baseline"]] + [
            [
                f"{run.time:%Y-%m-%d %H:%M}",
                run.label,
                run.evaluation.describe(run.evaluation.estimate),
                f"{run.evaluation.failure_rate:.1%}",
                self.standing(run),
            ]
            for run in self.runs
        ]

    def summary(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in ("name", "task", "metric", "problems")},
            "baseline": self.baseline and self.baseline.id,
            "trend": self.trend and self.trend.summary(),
            "runs": [
                {
                    "id": run.id,
                    "time": run.time.isoformat(),
                    "policy": run.policy,
                    **figures(run.evaluation),
                    "trained_on": run.trained_on,
                    "over_baseline": (gain := self.gain(run)) and gain.summary(),
                }
                for run in self.runs
            ],
        }


def histories(store: Store) -> list[History]:
    return [history(store, name) for name in store.evidence.suite_names()]


def history(store: Store, name: str) -> History:
    suite = read_suite(store, name)
    saved = store.evidence.evaluations(name)
    versions = [v for model in store.registry.names() for v in store.registry.versions(model)]
    bases = {version.base for version in versions}
    bases |= {each.content.get("model", "") for each in saved if each.content.get("adapter")}
    labels = {cache_name(v.checksum): version_label(v.name, v.number) for v in versions}

    def label(policy: str) -> str:
        return (
            f"{policy} (base model)" if policy in bases else labels.get(Path(policy).name, policy)
        )

    runs = tuple(_read_run(each, label(str(each.policy))) for each in saved)
    return History(name, suite.settings["task"], suite.metric, len(suite.problems), runs)


def add_run(
    store: Store,
    suite: str,
    policy: ModelConfig,
    evaluation: Evaluation,
    trained_on: int,
    *,
    baseline: bool,
    judge: str | None = None,
) -> int:
    """Keep an evaluation with each problem's result, but not what was said. Returns its id."""
    content = {
        "version": FORMAT_VERSION,
        **evaluation.record(),
        **policy.model_dump(mode="json", include={"model", "adapter", "backend", "precision"}),
        **figures(evaluation),
        **slice_figures(evaluation),
        "trained_on": trained_on,
        "judge": judge,
        "trials": [
            {name: value for name, value in vars(trial).items() if name != "messages"}
            for trial in evaluation.trials
        ],
    }
    name = str(policy.adapter or policy.model)
    return store.evidence.add_evaluation(suite, name, content, baseline=baseline).id


def _read_run(saved: Saved, label: str) -> SuiteRun:
    origin = f"Evaluation {saved.id} of the suite {saved.suite}"
    check_version(saved.content, origin)
    try:
        evaluation = Evaluation.read(saved.content)
    except ValidationError as error:
        raise damaged(error, origin) from None
    seen, judge = saved.content["trained_on"], saved.content.get("judge")
    return SuiteRun(
        saved.id, saved.time, str(saved.policy), label, evaluation, seen, saved.is_baseline, judge
    )


def _if_paired(comparing: Callable[[], Comparison]) -> Comparison | None:
    try:
        return comparing()
    except TaskError:
        return None
