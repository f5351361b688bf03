"""A match between two policies, either of which may have failed on some problems."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from scipy.special import ndtri

from ratoon.evaluation.results import Comparison, Evaluation, Trial, compare, direction
from ratoon.evaluation.statistics import (
    MIN_CLUSTERS,
    QUANTILE,
    Estimate,
    Observation,
    Verdict,
    estimate,
)

POWER = 0.8
"""The chance of a verdict that `Match.needed` plans for."""

_MARGINS_NEEDED = float(1 + ndtri(POWER) / ndtri(QUANTILE))


@dataclass(frozen=True)
class Match:
    """B against A on one exam. Every figure is about B, and positive is better.

    A side that fails where it would have done badly must not gain by it. So B is better only if
    it stays so with its own failures counted as the worst score seen, and worse only if it stays
    so with A's counted that way. What both failed on is left out.
    """

    a: Evaluation
    b: Evaluation
    """Trial by trial, on the same problems as ``a``."""

    @staticmethod
    def of(a: Evaluation, b: Evaluation) -> "Match":
        """Line up two evaluations. A problem that one of them lacks is a failure of that side.

        A loss is spread over A's tokens on both sides, so that two tokenizers compare.
        """
        ours, theirs = a.by_rollout, b.by_rollout
        lined_a, lined_b = [], []
        for key, either in (ours | theirs).items():
            missing = replace(either, value=None, valid=None, error="it could not read the problem")
            old, new = ours.get(key, missing), theirs.get(key, missing)
            if new.value is not None and new.weight != old.weight:
                new = replace(new, value=new.value * new.weight / old.weight, weight=old.weight)
            lined_a.append(old)
            lined_b.append(new)
        return Match(replace(a, trials=tuple(lined_a)), replace(b, trials=tuple(lined_b)))

    @cached_property
    def difference(self) -> Estimate:
        """Over the rollouts that both finished, with an interval that allows for the others.

        Raises:
            TaskError: There is no such rollout.
        """
        paired = self._plain.gain
        if not (
            paired.interval and (low := self._least.interval) and (high := self._most.interval)
        ):
            return Estimate(paired.value, None)
        ends = min(paired.interval[0], low[0]), max(paired.interval[1], high[1])
        return Estimate(paired.value, ends)

    @property
    def verdict(self) -> Verdict:
        return Comparison(self.difference, self.n).verdict

    @property
    def n(self) -> int:
        """The problems on which both have a score."""
        return len({trial.problem for trial in self._paired})

    @property
    def is_open_for_failures(self) -> bool:
        """Whether the rollouts that both finished would have given a verdict, and the rest not."""
        return self.verdict == "inconclusive" != self._plain.verdict

    @property
    def needed(self) -> int | None:
        """About how many problems in all would settle an open match, if the difference is real.

        ``None`` if it is settled, or if no number would: the sides tie, or failures outweigh
        the difference.
        """
        value = self.difference.value
        bound = self._least if value > 0 else self._most
        if self.verdict != "inconclusive" or bound.value * value <= 0:
            return None
        if not (self.difference.interval and bound.interval):
            clusters = len({trial.family or trial.problem for trial in self._paired})
            return max(self.n + 1, math.ceil(self.n * MIN_CLUSTERS / clusters))
        margin = bound.value - self.difference.interval[value < 0]
        factor = (_MARGINS_NEEDED * margin / bound.value) ** 2
        return math.ceil(len({trial.problem for trial in self.a.trials}) * factor)

    @property
    def format_difference(self) -> Estimate | None:
        """Of the shares of replies in the task's format, if it has one."""
        changes = [
            Observation(new.valid - old.valid, cluster=new.family)
            for old, new in zip(self.a.trials, self.b.trials, strict=True)
            if old.valid is not None and new.valid is not None
        ]
        return estimate(changes, (-1.0, 1.0)) if changes else None

    @property
    def _paired(self) -> list[Trial]:
        pairs = zip(self.a.trials, self.b.trials, strict=True)
        return [new for old, new in pairs if old.value is not None and new.value is not None]

    @cached_property
    def _plain(self) -> Comparison:
        return compare(self.a, self.b)

    @cached_property
    def _least(self) -> Estimate:
        return (compare(self.a, self._at_its_worst(self.b)) if self.b.failed else self._plain).gain

    @cached_property
    def _most(self) -> Estimate:
        return (compare(self._at_its_worst(self.a), self.b) if self.a.failed else self._plain).gain

    def _at_its_worst(self, side: Evaluation) -> Evaluation:
        seen = [trial.value for trial in self.a.trials + self.b.trials if trial.value is not None]
        if self.a.is_right_or_wrong and self.b.is_right_or_wrong:
            seen.append(0.0)
        worst = min(seen) if direction(side.metric) > 0 else max(seen)
        trials = (replace(t, value=worst) if t.value is None else t for t in side.trials)
        return replace(side, trials=tuple(trials))
