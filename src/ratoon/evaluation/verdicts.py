"""The hypothesis test of a mean behind every verdict, and its sequential form for canaries.

It is Gaffke's test for bounded values (2005), with the interval of Learned-Miller and Thomas
(2019). One pseudo-observation at the bound stands for the worst case that the sample may have
missed. The statistic is the log-wealth of the best constant bet against the null mean, as in
Waudby-Smith and Ramdas's tests. For binary values it gives the Clopper-Pearson interval.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal

import numpy as np
from scipy.optimize import brentq
from scipy.special import bdtr, ndtri

Verdict = Literal["better", "worse", "inconclusive"]

Range = tuple[float, float]

LEVEL = 0.025
"""The chance of a false ``better``, and that of a false ``worse``. It gives a 95 % interval."""

RARE = 0.02
"""Without a known range, a verdict must rule out unseen outcomes on this share of problems."""

_RANGE_MARGIN = 1.25
_EPSILON = 1e-12

LOOKS = tuple(round(12 * 2 ** (look / 2)) for look in range(16))
"""The counts of canary rewards at which `CanaryTest` tests. They share its error rate equally."""


def verdict_of(interval: Range | None) -> Verdict:
    low, high = interval or (0, 0)
    return "better" if low > 0 else "worse" if high < 0 else "inconclusive"


def level_of(attempt: int) -> float:
    """The significance level of the nth try. The first is `LEVEL`, and all add up to 5 %.

    Without a known range, the second try needs 237 problems and the tenth 381.
    """
    return 2 * LEVEL / (attempt * (attempt + 1))


def lower_bound(
    values: np.ndarray, weights: np.ndarray, least: float, level: float, unseen: float = 0
) -> float:
    """A lower confidence bound on the weighted mean of independent values of at least ``least``.

    ``unseen`` is the weight of the pseudo-observation, by default the largest weight.
    """
    heights = np.append(np.maximum(values - least, 0), 0)
    weights = np.append(weights, unseen or weights.max()) / weights.max()
    if not (top := float(np.average(heights, weights=weights))):
        return least

    def excess(share: float) -> float:
        return _z_score(weights * (heights / top - share)) + float(ndtri(level))

    return (
        least
        if excess(_EPSILON) <= 0
        else least + top * float(brentq(excess, _EPSILON, 1, xtol=1e-9))
    )


def upper_bound(
    values: np.ndarray, weights: np.ndarray, most: float, level: float, unseen: float = 0
) -> float:
    return 0.0 - lower_bound(-values, weights, -most, level, unseen)


def assumed_reach(deviations: np.ndarray) -> float:
    """The bound assumed on either side for values of unknown range. See `rules_out_rare`."""
    return _RANGE_MARGIN * float(np.abs(deviations).max())


def rules_out_rare(problems: int, unscored: int, level: float) -> bool:
    """Whether the sample is large enough to show that unobserved outcomes are rarer than `RARE`."""
    return bool(bdtr(min(unscored, problems), problems, RARE) <= level)


def unseen_risk(problems: int, level: float) -> str:
    """The caveat that goes with a verdict on values of unknown range."""
    share = 1 - level ** (1 / problems)
    return f"With no known range, that leaves open extreme outcomes rarer than {share:.1%}."


def problems_needed(level: float) -> int:
    """The fewest problems that pass `rules_out_rare`."""
    return math.ceil(math.log(level) / math.log1p(-RARE))


def _z_score(gains: np.ndarray) -> float:
    """The evidence for a positive mean, by Barndorff-Nielsen's saddlepoint formula.

    At least one of the gains is negative.
    """
    if gains.sum() <= 1e-3 * np.linalg.norm(gains):
        return 0.0
    gains = gains / -gains.min()
    stake = brentq(lambda share: (gains / (1 + share * gains)).sum(), 0, 1 - _EPSILON)
    root = math.sqrt(2 * np.log1p(stake * gains).sum())
    spread = stake * float(np.linalg.norm(gains / (1 + stake * gains)))
    return root + math.log(spread / root) / root


@dataclass(slots=True)
class _User:
    rewards: int = 0
    total: float = 0.0


class CanaryTest:
    """Whether the canary has a higher mean reward than the live version, by user and by reward.

    Args:
        reward_range: The least and the most that a reward can be, if that is known.
        level: The chance of ever saying ``better`` of a canary that is not.

    Example:
        >>> test = CanaryTest((0, 1))
        >>> test.add("ada", 1.0, canary=True)
        >>> test.verdict
        'inconclusive'
    """

    def __init__(self, reward_range: Range | None = None, level: float = LEVEL) -> None:
        self.verdict: Verdict = "inconclusive"
        self._range, self._level = reward_range, level
        self._stray: float | None = None
        self._interval: Range | None = None
        self._users: list[dict[str | int, _User]] = [defaultdict(_User), defaultdict(_User)]
        self._rewards = [0, 0]

    def add(self, user: str | None, reward: float, *, canary: bool) -> None:
        """Count a reward. Add each reward once, in order of arrival.

        A reward without a ``user`` counts as a separately randomised user.
        """
        if self.is_over:
            return
        self._rewards[canary] += 1
        record = self._users[canary][self._rewards[canary] if user is None else user]
        record.rewards += 1
        record.total += reward
        if self._range and not self._range[0] <= reward <= self._range[1]:
            self._range, self._stray = None, reward
        if canary and self._rewards[canary] in LOOKS and self._users[False]:
            self._look()

    @property
    def is_over(self) -> bool:
        """Whether it has a verdict, or has had its last look."""
        return self.verdict != "inconclusive" or self._rewards[True] >= LOOKS[-1]

    @property
    def difference(self) -> float | None:
        """The canary's mean less the live version's, in which each user counts once."""
        return fmean(self._means(True)) - fmean(self._means(False)) if all(self._users) else None

    @property
    def missing(self) -> str | None:
        """Why ``better`` is not yet possible however well the canary does, if it is not."""
        needed = problems_needed(self._level)
        if self._range or min(map(len, self._users)) >= needed:
            return None
        lack = f"so it takes {needed} users of each version to rule out a rare disaster."
        if self._stray is not None:
            return f"A reward of {self._stray:g} lay outside --reward-range, {lack}"
        return f"The rewards have no known range, {lack} Give `ratoon serve` a --reward-range."

    @property
    def caveat(self) -> str:
        """What a verdict leaves open."""
        return "" if self._range else unseen_risk(min(map(len, self._users)), self._level)

    def summary(self) -> dict[str, Any]:
        arms = {
            name: {
                "users": len(means := self._means(arm)),
                "rewards": self._rewards[arm],
                "mean": fmean(means) if means else None,
            }
            for name, arm in (("live", False), ("canary", True))
        }
        found = {"verdict": self.verdict, "difference": self.difference, "interval": self._interval}
        return found | {"missing": self.missing if self.verdict == "inconclusive" else None} | arms

    def _means(self, canary: bool) -> list[float]:
        return [user.total / user.rewards for user in self._users[canary].values()]

    def _look(self) -> None:
        """Test now. A canary must win per user and per reward, or it could fail the heavy users."""
        means = [np.array(self._means(arm)) for arm in (False, True)]
        counts = [np.array([user.rewards for user in arm.values()]) for arm in self._users]
        if np.ptp(np.concatenate(means)) == 0:  # or else rounding would decide
            return
        weightings = [[np.ones(len(arm)) for arm in means]]
        if any(arm.max() > 1 for arm in counts):  # or else the two are the same
            weightings.append(counts)
        intervals = [self._interval_of(means, weights) for weights in weightings]
        verdicts = set(map(verdict_of, intervals))
        # Ending a canary is the safe side, so "worse" does not wait for rare outcomes.
        if "worse" in verdicts:
            self._interval, self.verdict = min(intervals, key=max), "worse"
        elif not self.missing:
            self._interval = min(intervals)
            self.verdict = verdict_of(self._interval)

    def _interval_of(self, means: list[np.ndarray], weights: list[np.ndarray]) -> Range:
        """An interval for the difference in means, from each user's influence on it."""
        everyone, weight = np.concatenate(means), np.concatenate(weights)
        live, canary = (np.average(m, weights=w) for m, w in zip(means, weights, strict=True))
        share, centre = weights[True].sum() / weight.sum(), everyone.mean()
        reach = assumed_reach(everyone - centre)
        ends = np.array(self._range or (centre - reach, centre + reach))

        def pulls(of_live: np.ndarray, of_canary: np.ndarray) -> np.ndarray:
            both = [(live - of_live) / (1 - share), (of_canary - canary) / share]
            return np.asarray(canary - live + np.concatenate(both))

        values, extremes, level = pulls(*means), pulls(ends, ends), self._level / len(LOOKS)
        # The unseen user is an average one. Were it the heaviest, hardly any canary would win.
        return (
            lower_bound(values, weight, float(extremes.min()), level, weight.mean()),
            upper_bound(values, weight, float(extremes.max()), level, weight.mean()),
        )
