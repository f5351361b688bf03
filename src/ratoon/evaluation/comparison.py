"""How policies compare on the same problems, where any may have failed on some."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtri

from ratoon.core.errors import TaskError
from ratoon.evaluation.results import Evaluation, direction
from ratoon.evaluation.statistics import MIN_CLUSTERS, Estimate, Observation, estimate, pooled
from ratoon.evaluation.verdicts import (
    LEVEL,
    RARE,
    Range,
    Verdict,
    assumed_reach,
    lower_bound,
    problems_needed,
    rules_out_rare,
    unseen_risk,
    upper_bound,
    verdict_of,
)

POWER = 0.8
"""The statistical power that `Comparison.needed` plans for."""

_TOO_MANY = 1_000_000

_UNRELATED = (
    "No test prompt has two recorded answers, and answers to different prompts are no evidence. "
    "Test the model's own answers, with --reward, a --suite or a canary."
)

_FAILURES = "Rollouts that only one side failed could reverse that. Mend those first."


@dataclass(frozen=True)
class Comparison:
    """How much better one policy is than another on the same problems. Positive is better."""

    gain: Estimate
    n: int
    """The problems on which both have a score."""
    missing: str = ""
    """A sentence on what a verdict would need, or the caveat for scores of unknown range."""
    needed: int | None = None
    """About how many problems in all would settle it, if the gain is real and any number would."""

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.gain.interval)

    @property
    def in_words(self) -> str:
        if self.verdict != "inconclusive":
            return self.verdict
        return "no measurable gain" if self.gain.interval else "no verdict"

    def summary(self) -> dict[str, Any]:
        gain = {"gain": self.gain.value, "interval": self.gain.interval}
        return gain | {"verdict": self.verdict, "n": self.n, "missing": self.missing or None}


@dataclass(frozen=True)
class Match:
    """B against A on the same problems, trial by trial."""

    a: Evaluation
    b: Evaluation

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
    def comparison(self) -> Comparison:
        return compare(self.a, self.b)

    @property
    def format_difference(self) -> Estimate | None:
        """B's share of replies in the task's format minus A's, if the task has a format."""
        changes = [
            Observation(new.valid - old.valid, cluster=new.family)
            for old, new in zip(self.a.trials, self.b.trials, strict=True)
            if old.valid is not None and new.valid is not None
        ]
        return estimate(changes, (-1.0, 1.0)) if changes else None


def compare(before: Evaluation, after: Evaluation, level: float = LEVEL) -> Comparison:
    """Pair two evaluations of one suite, problem by problem.

    A side that fails where it would have done badly must not gain by it. So it wins only if it
    still does with the worst score in place of its own failures. What both failed is left out.

    Args:
        before: The baseline.
        after: The candidate, which the verdict is about.
        level: The chance of a false ``better``.

    Raises:
        TaskError: No problem has a score in both.
    """
    return contrast([before, after], [-1, 1], level)


def contrast(
    evaluations: Sequence[Evaluation], factors: Sequence[float], level: float = LEVEL
) -> Comparison:
    """The mean of a weighted sum of each problem's values, tested as `compare` does.

    The positive factors must add up to 1 and the negative ones to -1, as those of a difference do.
    """
    table = _Table(evaluations, factors)
    if not (paired := table.gains()):
        raise TaskError("No problem got a score both times, so there is nothing to compare.")
    values, weights = pooled(paired)
    gain, n = float(np.average(values, weights=weights)), table.scored_problems
    if table.is_unrelated:
        return Comparison(Estimate(gain, None), n, _UNRELATED)

    least, most = table.gains(penalised=1), table.gains(penalised=-1)
    ahead = least if gain > 0 else most
    leads, lead_weights = pooled(ahead)
    clusters = len(leads)
    unscored = math.ceil(clusters * (1 - len(paired) / len(ahead)) - 1e-9)
    if not table.range and not rules_out_rare(clusters, unscored, level):
        needed = max(n + 1, math.ceil(n * problems_needed(level) / len(values)))
        lack = f"it takes {problems_needed(level)} unrelated problems to rule out a rare disaster"
        if clusters >= problems_needed(level) or unscored > RARE * clusters:
            lack, needed = "the rollouts that only one side failed could hide a disaster", 0
        return Comparison(Estimate(gain, None), n, table.without_range(lack), needed or None)
    if len(values) < MIN_CLUSTERS:
        lack = f"A verdict needs at least {MIN_CLUSTERS} unrelated problems."
        return Comparison(Estimate(gain, None), n, lack, math.ceil(n * MIN_CLUSTERS / len(values)))

    def interval(below: list[Observation], above: list[Observation]) -> Range:
        lows, highs = pooled(below), pooled(above)
        seen = np.concatenate([lows[0], highs[0]])
        reach = table.range[1] - table.range[0] if table.range else assumed_reach(seen)
        low = lower_bound(*lows, -reach, level)
        return min(low, gain), max(upper_bound(*highs, reach, level), gain)

    found = Comparison(Estimate(gain, ends := interval(least, most)), n)
    if found.verdict != "inconclusive":
        return found if table.range else replace(found, missing=unseen_risk(clusters, level))
    if not gain:
        return replace(found, missing="More problems would not settle it while the two tie.")
    lead = float(np.average(leads, weights=lead_weights))
    if lead * gain <= 0 or (unscored and verdict_of(interval(paired, paired)) != "inconclusive"):
        return replace(found, missing=_FAILURES)
    margins = 1 - ndtri(POWER) / ndtri(level)
    needed = math.ceil(n * (margins * (lead - ends[gain < 0]) / lead) ** 2)
    number = "Over a million" if needed > _TOO_MANY else f"About {needed:,}"
    lack = f"{number} problems in all would settle it, if the difference is real."
    return replace(found, missing=lack, needed=needed)


class _Table:
    """For each rollout of the last evaluation, its values in all of them."""

    def __init__(self, evaluations: Sequence[Evaluation], factors: Sequence[float]) -> None:
        self._last, self._factors = evaluations[-1], factors
        found = [evaluation.by_rollout for evaluation in evaluations]
        rows = [
            (trial, [one[key].value if key in one else None for one in found])
            for key, trial in found[-1].items()
        ]
        related = [(trial, values) for trial, values in rows if not trial.unrelated]
        self.is_unrelated = all(None in values for _, values in related)
        self._rows = rows if self.is_unrelated else related
        self.scored_problems = len({t.problem for t, values in self._rows if None not in values})

        seen = [value for _, values in self._rows for value in values if value is not None] or [0]
        self._seen = min(seen), max(seen)
        self._stated = next(filter(None, (one.range for one in reversed(evaluations))), None)
        low, high = self._stated or self._seen
        slack = 1e-9 * (high - low)
        self.range = self._stated if low - slack <= min(seen) <= max(seen) <= high + slack else None

    def gains(self, penalised: int = 0) -> list[Observation]:
        """Each rollout's gain, skipping rollouts with a failure.

        A failure on a side whose factor has the sign of ``penalised`` gets the worst score instead.
        """
        sign = direction(self._last.metric)
        worst = (self.range or self._seen)[sign < 0]
        gains = []
        for trial, values in self._rows:
            pairs = zip(self._factors, values, strict=True)
            filled = [worst if v is None and f * penalised > 0 else v for f, v in pairs]
            if len(known := [value for value in filled if value is not None]) == len(filled):
                # Measured from the first, so that equal values give exactly zero.
                total = sum(f * (v - known[0]) for f, v in zip(self._factors, known, strict=True))
                gains.append(self._last.observe(trial, sign * total))
        return gains

    def without_range(self, lack: str) -> str:
        if self._stated:
            low, high = self._seen
            return f"The scores run from {low:g} to {high:g}, beyond their stated range, so {lack}."
        if direction(self._last.metric) < 0:
            return f"A loss has no upper bound, so {lack}."
        return f"The scores have no known range, so {lack}. State theirs with --reward-range."


def trend(evaluations: Sequence[Evaluation]) -> Comparison:
    """The gain per evaluation: a least-squares line through each problem's values, two or more.

    The interval is that of the mean slope, so it covers the choice of problems and no more.
    """
    offsets = [index - (len(evaluations) - 1) / 2 for index in range(len(evaluations))]
    reach = sum(offset for offset in offsets if offset > 0)
    found = contrast(evaluations, [offset / reach for offset in offsets])
    scale = reach / sum(offset**2 for offset in offsets)
    ends = found.gain.interval
    slope = Estimate(found.gain.value * scale, ends and (ends[0] * scale, ends[1] * scale))
    return Comparison(slope, found.n)
