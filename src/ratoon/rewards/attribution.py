"""Splitting an episode's reward over its ticks and calls."""

import math
from collections import Counter
from collections.abc import Collection
from itertools import accumulate, groupby, pairwise

from ratoon.core.actions import as_number
from ratoon.core.rewards import as_reward
from ratoon.core.trajectories import Step, Trajectory
from ratoon.rewards.deeds import step_pnls
from ratoon.rewards.outcomes import spread

_PURPOSES = {"action": 0.5, "reasoning": 0.25, "response": 0.15}
_OTHER_PURPOSE = 0.1


def credit(
    trajectory: Trajectory, reward: float, calls: Collection[tuple[int, int]] | None = None
) -> dict[tuple[int, int], float]:
    """Split a reward or an advantage into shares that keep its sign and add up to it exactly.

    A tick that earned more, or whose action did not fail, takes more of a gain and less of a loss,
    by a factor of at most four. Its calls then share by purpose.

    Args:
        trajectory: The episode.
        reward: What to split.
        calls: The (step index, call index) of the calls that share it, by default all. Call 0 of
            a step without calls is taken for an action call.
    """
    reward, steps = as_reward(reward), trajectory.steps
    if calls is None:
        calls = [(i, j) for i, step in enumerate(steps) for j in range(len(step.calls))]
    merits = _merits(trajectory)
    weights = {}
    for tick, keys in groupby(sorted({*calls}), key=lambda key: key[0]):
        weight = 2 ** (merits[tick] if reward > 0 else -merits[tick])
        for index, share in _call_shares(steps[tick], [index for _, index in keys]).items():
            weights[tick, index] = weight * share
    return dict(zip(weights, _split(reward, [*weights.values()]), strict=True))


def _merits(trajectory: Trajectory) -> list[float]:
    """From -1 to 1: a tick's reward, or else its P&L, beside the others', less 1 for a failure."""
    gains = [as_number(step.reward) for step in trajectory.steps]
    if len({*gains} - {None}) < 2:
        gains = step_pnls(trajectory)
    return [
        (0.5 if place is None else place) - bool(step.action and step.action.success is False)
        for step, place in zip(trajectory.steps, spread(gains, over=gains), strict=True)
    ]


def _call_shares(step: Step, indices: list[int]) -> dict[int, float]:
    """Shares that add up to 1, equal among the calls of one purpose."""
    purposes = {i: step.calls[i].purpose if step.calls or i else "action" for i in indices}
    counts = Counter(purposes.values())
    weights = {purpose: _PURPOSES.get(purpose, _OTHER_PURPOSE) for purpose in counts}
    total = sum(weights.values())
    return {i: weights[purpose] / counts[purpose] / total for i, purpose in purposes.items()}


def _split(amount: float, weights: list[float]) -> list[float]:
    """Shares in whole multiples of the amount's last bit, so that adding them never rounds."""
    unit = math.ulp(amount)
    sums = [*accumulate(weights)]
    cuts = [0, *(round(amount / unit * (partial / sums[-1])) for partial in sums)]
    return [(end - start) * unit for start, end in pairwise(cuts)]
