"""Rewards relative to other rewards: ranks, pairwise preferences and a running standard score."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ratoon.core.episodes import as_reward

Item = TypeVar("Item", bound=Hashable)

_PRIOR_PRECISION = 0.1
_NEGLIGIBLE = 1e-6


def rank_scores(rewards: Sequence[float | None]) -> list[float | None]:
    """Ranks from 0 for the worst to 1 for the best. Ties share theirs, and ``None`` has none."""
    ordered = sorted(as_reward(reward) for reward in rewards if reward is not None)

    def rank(reward: float) -> float:
        place = (bisect_left(ordered, reward) + bisect_right(ordered, reward) - 1) / 2
        return place / (len(ordered) - 1) if len(ordered) > 1 else 0.5

    return [None if reward is None else rank(reward) for reward in rewards]


def preference_scores(preferences: Iterable[tuple[Item, Item]]) -> dict[Item, float]:
    """Fit Bradley-Terry to (winner, loser) pairs: each item's chance to beat an average one.

    Beating a strong item counts for more than beating a weak one. A weak normal prior keeps an
    unbeaten item's strength finite.
    """
    import numpy as np
    from scipy.optimize import minimize
    from scipy.special import expit, log_expit

    places: dict[Item, int] = {}
    pairs = [[places.setdefault(item, len(places)) for item in pair] for pair in preferences]
    if not pairs:
        return {}
    winners, losers = np.array(pairs).T

    def loss_and_gradient(strengths: Any) -> tuple[float, Any]:
        margins = strengths[winners] - strengths[losers]
        gradient = _PRIOR_PRECISION * strengths
        np.add.at(gradient, winners, -expit(-margins))
        np.add.at(gradient, losers, expit(-margins))
        return _PRIOR_PRECISION * strengths @ strengths / 2 - log_expit(margins).sum(), gradient

    fit = minimize(loss_and_gradient, np.zeros(len(places)), jac=True, method="L-BFGS-B", tol=1e-12)
    return dict(zip(places, expit(fit.x).tolist(), strict=True))


@dataclass
class RunningNormaliser:
    """Standard scores against all rewards seen so far. Its fields are its whole state."""

    count: int = 0
    mean: float = 0.0
    squared_deviations: float = 0.0

    def update(self, reward: float) -> None:
        """Take in one more reward, by Welford's method."""
        step = as_reward(reward) - self.mean
        self.count += 1
        self.mean += step / self.count
        self.squared_deviations += step * (reward - self.mean)

    def normalise(self, reward: float) -> float:
        """Standard deviations above the mean, or 0 until rewards differ by more than rounding."""
        deviation = math.sqrt(self.squared_deviations / max(1, self.count - 1))
        if deviation <= _NEGLIGIBLE * abs(self.mean):
            return 0.0
        return (as_reward(reward) - self.mean) / deviation
