"""The canary's test, which stays valid however often one looks.

It bets, from a user's rewards, on which version that user was given. Between equal policies the
rewards say nothing of that draw, so the bet is fair whatever they are: unbounded, skewed or
drifting. By Ville's inequality, a fair bet ever multiplies its stake by 1/p with a chance of at
most p.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from ratoon.evaluation.statistics import Verdict

LEVEL = 0.05
"""Between equal policies, this bounds the chance of ever saying ``better``, and of ``worse``."""

DEPTHS = (1, 4, 16)
"""A fair bet meets each user once. There is one on each of these numbers of first rewards."""

_GAINS = 0.05 * 2.0 ** np.arange(6)
_SLOPES = np.array([_GAINS, -_GAINS])
"""The differences, in standard deviations, over which the stake is spread."""


class CanaryTest:
    """Whether the canary's users are rewarded more than the live version's.

    Args:
        share: The chance with which each user was given the canary.

    Example:
        >>> test = CanaryTest(share=0.1)
        >>> test.add("ada", 1.0, canary=True)
        >>> test.verdict
        'inconclusive'
    """

    def __init__(self, share: float) -> None:
        if not 0 < share < 1:
            raise ValueError(f"a canary's share must be between 0 and 1, not {share}")
        self._bets = {depth: _Bet(share) for depth in DEPTHS}
        self._users: dict[tuple[str, bool], _User] = defaultdict(_User)
        self._live, self._canary = _Arm(), _Arm()

    def add(self, user: str | None, reward: float, *, canary: bool) -> None:
        """Count a reward. They must come in the order of their arrival, and each only once.

        One without a ``user`` is taken to have had a draw of its own.
        """
        record = _User() if user is None else self._users[user, canary]
        change = (reward - record.mean) / (record.rewards + 1)
        record.mean += change
        record.rewards += 1

        arm = self._canary if canary else self._live
        arm.users += record.rewards == 1
        arm.rewards += 1
        arm.total += change
        if bet := self._bets.get(record.rewards):
            bet.settle(record.mean, canary)

    @property
    def difference(self) -> float | None:
        """The canary's mean less the live version's, in which each user counts once."""
        live, canary = self._live.mean, self._canary.mean
        return None if live is None or canary is None else canary - live

    @property
    def p_value(self) -> float:
        """Of the canary being no different, on the side to which the difference leans."""
        if not (difference := self.difference):
            return 1.0
        peak = max(bet.peaks[int(difference < 0)] for bet in self._bets.values())
        return min(1.0, len(DEPTHS) * math.exp(-peak))

    @property
    def verdict(self) -> Verdict:
        """On the canary."""
        if self.p_value > LEVEL:
            return "inconclusive"
        return "better" if (self.difference or 0) > 0 else "worse"

    def summary(self) -> dict[str, Any]:
        arms = {"live": self._live, "canary": self._canary}
        return {"verdict": self.verdict, "difference": self.difference, "p_value": self.p_value} | {
            name: {"users": arm.users, "rewards": arm.rewards, "mean": arm.mean}
            for name, arm in arms.items()
        }


@dataclass(slots=True)
class _User:
    rewards: int = 0
    mean: float = 0.0


@dataclass
class _Arm:
    users: int = 0
    rewards: int = 0
    total: float = 0.0
    """Of its users' means."""

    @property
    def mean(self) -> float | None:
        return self.total / self.users if self.users else None


class _Bet:
    """The likelihood of the draws, were their log-odds to rise with the reward, over chance's.

    Attributes:
        peaks: The logarithm of the most that it has won, betting on better and on worse.
    """

    def __init__(self, share: float) -> None:
        self.peaks = np.zeros(2)
        self._log_chances = math.log1p(-share), math.log(share)
        self._log_wealth = np.full(_SLOPES.shape, -math.log(len(_GAINS)))
        self._count, self._mean, self._squares = 0, 0.0, 0.0

    def settle(self, value: float, canary: bool) -> None:
        tilt = _SLOPES * self._standardise(value)
        live_chance, canary_chance = self._log_chances
        self._log_wealth += canary * tilt - np.logaddexp(live_chance, canary_chance + tilt)
        self.peaks = np.maximum(self.peaks, np.logaddexp.reduce(self._log_wealth, axis=1))

    def _standardise(self, value: float) -> float:
        """Among all values so far, of either side. Nothing here may depend on a draw."""
        self._count += 1
        step = value - self._mean
        self._mean += step / self._count
        self._squares += step * (value - self._mean)
        spread = math.sqrt(self._squares / self._count)
        return (value - self._mean) / spread if spread else 0.0
