"""How much better an episode did than the others of its group."""

from collections.abc import Sequence
from statistics import fmean, stdev

from ratoon.core.rewards import is_tie


def group_advantages(rewards: Sequence[float | None], *, scale: bool = True) -> list[float | None]:
    """Each reward less the group's mean and, with ``scale``, over its standard deviation.

    Each episode counts once, however many turns it has. One without a score stays out of the
    mean and gets ``None``. Rewards that differ only by float32 rounding are tied, and get 0.
    """
    scored = [reward for reward in rewards if reward is not None]
    if len(scored) < 2 or is_tie(scored):
        return [None if reward is None else 0.0 for reward in rewards]
    mean, spread = fmean(scored), stdev(scored) if scale else 1.0
    return [None if reward is None else (reward - mean) / spread for reward in rewards]
