"""What an episode earned, and what it risked."""

import math
from collections.abc import Sequence

from ratoon.core.actions import as_number
from ratoon.core.episodes import Outcome
from ratoon.core.trajectories import Step, Trajectory
from ratoon.rewards.deeds import OPENINGS, deed_of

_MEASURES = ("final_pnl", "total_reward", "judge_reward")
_MAX_STAKE = 0.8
_MAX_POSITIONS = 8


def score_outcomes(trajectories: Sequence[Trajectory]) -> list[Outcome]:
    """The recorded outcomes of a cohort, in one measure, which is the only part.

    That is the first of ``final_pnl``, ``total_reward`` and ``judge_reward`` that tells two of
    them apart, or else that any has. A trajectory that lacks it has no score.
    """
    measure, values = _recorded(trajectories)
    return [Outcome(value, {} if value is None else {measure: value}) for value in values]


def pnl_scores(trajectories: Sequence[Trajectory], loss_weight: float = 1.0) -> list[float | None]:
    """The recorded outcomes of a cohort from 0 to 1, however small they are beside the balance.

    Args:
        trajectories: The cohort. One that ends bankrupt scores 0.
        loss_weight: How much a loss of money counts, from 0 to 1.
    """
    measure, values = _recorded(trajectories)
    if measure == "final_pnl":
        eased = [value and max(value, value * loss_weight) for value in values]
        scores = spread(eased, over=[0.0, *values])
    else:
        scores = spread(values, over=values)
    return [
        0.0 if score and _is_bankrupt(trajectory) else score
        for trajectory, score in zip(trajectories, scores, strict=True)
    ]


def risk_score(trajectory: Trajectory) -> float | None:
    """0 without a reckless trade, halfway nearer to 1 with each, and 1 for bankruptcy.

    A trade is reckless if its stake times its leverage is over 80 % of the balance, or if more
    than eight positions are open already. A log with neither figure has no score.
    """
    if _is_bankrupt(trajectory):
        return 1.0
    known = [verdict for step in trajectory.steps if (verdict := _is_reckless(step)) is not None]
    return 1 - 0.5 ** sum(known) if known else None


def spread(values: Sequence[float | None], over: Sequence[float | None]) -> list[float | None]:
    """Where values lie in the range of ``over``, from 0 to 1, or 0.5 if it is only rounding."""
    known = [value for value in over if value is not None]
    low, high = min(known, default=0.0), max(known, default=0.0)
    if math.isclose(low, high, abs_tol=1e-12):
        return [None if value is None else 0.5 for value in values]
    return [None if value is None else min(1.0, (value - low) / (high - low)) for value in values]


def _recorded(trajectories: Sequence[Trajectory]) -> tuple[str, list[float | None]]:
    """Loggers write 0 for a measure that nobody set, so a tie must not hide a later one."""
    columns = {name: [as_number(getattr(t, name)) for t in trajectories] for name in _MEASURES}
    return max(columns.items(), key=lambda column: min(2, len({*column[1]} - {None})))


def _is_bankrupt(trajectory: Trajectory) -> bool:
    """An empty balance without a loss means that there never was money, or that it is invested."""
    balance, pnl = trajectory.final_balance, trajectory.final_pnl
    return balance is not None and balance <= 0 and pnl is not None and pnl < 0


def _is_reckless(step: Step) -> bool | None:
    balance = as_number(step.state.get("agentBalance"))
    positions = as_number(step.state.get("openPositions"))
    if (deed := deed_of(step)) is None or (balance is None and positions is None):
        return None
    stake = abs(deed.amount or 0) * (deed.leverage or 1)
    too_large = balance is not None and stake > _MAX_STAKE * max(0, balance)
    return deed.kind in OPENINGS and (too_large or (positions or 0) > _MAX_POSITIONS)
