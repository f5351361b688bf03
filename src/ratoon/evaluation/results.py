"""How a policy did on held-out problems."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any

from pydantic import TypeAdapter

from ratoon.core.episodes import Message
from ratoon.core.task import DIVERGENCE, Metric
from ratoon.evaluation.statistics import Estimate, Observation, estimate
from ratoon.evaluation.verdicts import Range

MAX_PREDICTION_COLUMNS = 7
OTHER_PREDICTIONS = "(other)"
_SHARES = ("accuracy", "balanced accuracy", "preference")


@dataclass(frozen=True)
class Trial:
    """The result of one rollout of one problem in an evaluation."""

    problem: str
    value: float | None
    """``None`` if it failed or got no score."""
    weight: float = 1.0
    label: str | None = None
    family: str | None = None
    prediction: str | None = None
    valid: bool | None = None
    cut_off: bool = False
    messages: tuple[Message, ...] = ()
    error: str | None = None
    parts: Mapping[str, float] = field(default_factory=dict)
    """Those of its `Outcome`."""
    baselines: Mapping[str, float] = field(default_factory=dict)
    """What scripted agents scored with the same randomness, where the task has any."""
    level: str | None = None
    archetype: str | None = None
    probability: float | None = None
    unrelated: bool = False
    """The value compares answers to different prompts, so verdicts ignore it."""
    malformed_calls: int = 0
    earlier: tuple[tuple[Message, ...], ...] = ()
    """In a run's test, the episode's conversations besides ``messages``."""
    recorded: tuple[Message, ...] = ()
    """In a run's test, the conversation whose likelihood was scored, or the best of several."""


@dataclass(frozen=True)
class Evaluation:
    """A policy's trials, at least one of which has a value."""

    metric: Metric
    trials: tuple[Trial, ...]
    reward_range: Range | None = None
    """The least and the most that a value can be, as the task or the user stated it."""
    caveat: str = ""
    """What a reader of the score must know, such as that the right answers are a model's."""

    @property
    def range(self) -> Range | None:
        """The possible range of a trial's value, if known."""
        return (0.0, 1.0) if self.metric in _SHARES else self.reward_range

    @cached_property
    def estimate(self) -> Estimate:
        """The headline score, over the trials that have a value."""
        seen = [self.observe(t, t.value) for t in self.trials if t.value is not None]
        found = estimate(seen, (0.0, 1.0) if self.is_right_or_wrong else None)
        return found.within(0, 1) if self.metric == "preference" else found

    @property
    def score(self) -> float:
        return self.estimate.value

    @property
    def interval(self) -> tuple[float, float] | None:
        return self.estimate.interval

    @property
    def n(self) -> int:
        """How many problems have a score."""
        return len(self.trials) - self.failed

    @property
    def failed(self) -> int:
        """How many problems have none. They are left out of the score, not counted as zero."""
        return sum(trial.value is None for trial in self.trials)

    @property
    def failure_rate(self) -> float:
        return self.failed / len(self.trials)

    @property
    def malformed_calls(self) -> int:
        """How many tool calls were malformed or cut off, and so stayed text."""
        return sum(trial.malformed_calls for trial in self.trials)

    @property
    def by_rollout(self) -> dict[tuple[str, int], Trial]:
        """Each trial under its problem's name and its place among that problem's trials."""
        seen: Counter[str] = Counter()
        rollouts = {}
        for trial in self.trials:
            seen[trial.problem] += 1
            rollouts[trial.problem, seen[trial.problem]] = trial
        return rollouts

    @property
    def worst_first(self) -> list[int]:
        """The places of the trials: those without a value, and then from the worst to the best."""
        sign, values = direction(self.metric), [trial.value for trial in self.trials]
        ranks = [-math.inf if value is None else sign * value for value in values]
        return sorted(range(len(ranks)), key=ranks.__getitem__)

    @property
    def valid_format(self) -> float | None:
        """The share of replies in the task's format, if it has one."""
        verdicts = [trial.valid for trial in self.trials if trial.valid is not None]
        return fmean(verdicts) if verdicts else None

    @property
    def parts(self) -> dict[str, Estimate]:
        """The mean of each named part of the outcomes, over the trials that have it."""
        seen = defaultdict(list)
        for trial in self.trials:
            for name, value in trial.parts.items():
                seen[name].append(Observation(value, cluster=trial.family))
        return {name: estimate(values) for name, values in seen.items()}

    @property
    def is_right_or_wrong(self) -> bool:
        is_money = self.metric == "mean profit"  # an agent that always waits has only zeros
        return not is_money and all(trial.value in (0, 1, None) for trial in self.trials)

    @property
    def confusion(self) -> dict[str, dict[str, int]]:
        """For each label, how often each prediction was made. The rarest share one column."""
        pairs = [(t.label, t.prediction) for t in self.trials if t.label and t.prediction]
        labels = sorted({label for label, _ in pairs})
        strays = Counter(prediction for _, prediction in pairs if prediction not in labels)
        columns = labels + [p for p, _ in strays.most_common(MAX_PREDICTION_COLUMNS - len(labels))]
        counts = Counter((label, p if p in columns else OTHER_PREDICTIONS) for label, p in pairs)
        if strays.keys() - columns:
            columns.append(OTHER_PREDICTIONS)
        return {label: {column: counts[label, column] for column in columns} for label in labels}

    def observe(self, trial: Trial, value: float) -> Observation:
        """A value with the weight that the trial has in this metric's mean."""
        stratum = trial.label if self.metric == "balanced accuracy" else None
        return Observation(value, trial.weight, stratum, trial.family)

    def format(self, value: float, sign: str = "") -> str:
        """A score or a gain, as people read this metric."""
        if self.metric == "mean profit":
            return f"{value:{sign}z.2f}"
        return f"{value:{sign}.1%}" if self.metric in _SHARES else f"{value:{sign}.4g}"

    def describe(self, estimate: Estimate, sign: str = "") -> str:
        """A score or a gain with its interval."""
        ends = " to ".join(self.format(end, sign) for end in estimate.interval or ())
        return f"{self.format(estimate.value, sign)} ({ends or 'no interval'})"

    def record(self) -> dict[str, Any]:
        trials = [vars(trial) for trial in self.trials]
        caveat = {"caveat": self.caveat} if self.caveat else {}
        return {"metric": self.metric, "reward_range": self.reward_range, "trials": trials} | caveat

    @staticmethod
    def read(record: Mapping[str, Any]) -> "Evaluation":
        return _EVALUATION.validate_python(record)


_EVALUATION = TypeAdapter(Evaluation)


def direction(metric: Metric) -> int:
    """1 where a higher score is better, and -1 where a lower one is."""
    return -1 if metric in ("loss per token", DIVERGENCE) else 1
