"""What an agent did in an episode, in figures."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate
from statistics import fmean

from ratoon.core.actions import as_number, first
from ratoon.core.trajectories import Trajectory
from ratoon.rewards.outcomes import OPENINGS, SOCIAL, TRADES, Deed, deed_of, reported_pnl, step_pnls

Metrics = dict[str, float | None]

_RUNNING_TOTALS = {
    "reputation_delta": "reputationDelta",
    "followers_gained": "followersGained",
    "positive_reactions": "positiveReactions",
    "information_spread": "informationSpread",
}
_MAX_SHARPE = 3.0


def behaviour_metrics(trajectory: Trajectory) -> Metrics:
    """Every metric by name, or ``None`` where the log cannot tell. Failed actions do not count."""
    deeds = [deed_of(step) for step in trajectory.steps]
    done = [deed for deed in deeds if deed and not deed.failed]
    counts = _counts(done, len(deeds))
    stakes = [abs(deed.amount) for deed in done if deed.kind in OPENINGS and deed.amount]
    verdicts = [deed.correct for deed in done if deed.correct is not None]
    answered = [
        deed.kind == "dm" and not deed.failed
        for step, deed in zip(trajectory.steps, deeds, strict=True)
        if deed and as_number(step.state.get("unreadMessages"))
    ]
    return {
        **_profits(trajectory, deeds),
        **(counts if any(deeds) else dict.fromkeys(counts)),
        **{name: _running_total(trajectory, key) for name, key in _RUNNING_TOTALS.items()},
        "avg_position_size": _mean(stakes),
        "consistency_score": 1 / (1 + _deviation(stakes) / fmean(stakes)) if stakes[1:] else None,
        "prediction_accuracy": _mean(verdicts),
        "correct_predictions": sum(verdicts) if verdicts else None,
        "dm_response_rate": _mean(answered),
        "market_data_queries": _lookups(trajectory, "market|price|perp|prediction"),
        "news_consumed": _lookups(trajectory, "news|feed|headline"),
        "action_success_rate": success_rate(trajectory),
        "episode_length": len(deeds),
    }


def success_rate(trajectory: Trajectory) -> float | None:
    """The share of finished actions that succeeded, among those for which the log says."""
    actions = [step.action for step in trajectory.steps if step.action]
    return _mean([a.success for a in actions if a.success is not None and a.type != "pending"])


def _counts(done: Sequence[Deed], ticks: int) -> Metrics:
    kinds = Counter(deed.kind for deed in done)
    trades = sum(kinds[kind] for kind in TRADES)
    return {
        "trades_executed": trades,
        "markets_traded": len({deed.market for deed in done} - {None}),
        "predictions_made": sum(d.kind == "predict" or d.correct is not None for d in done),
        "unique_users_interacted": len({person for deed in done for person in deed.people}),
        "group_chats_joined": kinds["join_group"],
        "group_messages_sent": kinds["group_message"],
        "dms_initiated": kinds["dm"],
        "posts_created": kinds["post"],
        "comments_made": kinds["comment"],
        "mentions_given": sum(deed.mentions for deed in done),
        "research_actions": kinds["research"],
        "info_requests_sent": kinds["request_info"],
        "info_shared": kinds["share_info"],
        "social_to_trade_ratio": sum(kinds[kind] for kind in SOCIAL) / max(1, trades),
        "actions_per_tick": (len(done) - kinds["wait"]) / max(1, ticks),
    }


def _profits(trajectory: Trajectory, deeds: Sequence[Deed | None]) -> Metrics:
    pnls = step_pnls(trajectory)
    gains = [pnl for pnl in pnls if pnl is not None]
    results = [
        result
        for step, deed, pnl in zip(trajectory.steps, deeds, pnls, strict=True)
        if deed and deed.kind in TRADES and not deed.failed
        if (result := pnl if (reported := reported_pnl(step)) is None else reported)
    ]
    levels = [*accumulate(gains, initial=0.0)]
    falls = [peak - level for peak, level in zip(accumulate(levels, max), levels, strict=True)]
    return {
        "total_pnl": trajectory.profit,
        "sharpe_ratio": _sharpe(gains),
        "max_drawdown": max(falls) if gains else None,
        "win_rate": _mean([result > 0 for result in results]),
        "largest_win": max([0.0, *results]) if gains else None,
        "largest_loss": abs(min([0.0, *results])) if gains else None,
    }


def _sharpe(gains: Sequence[float]) -> float | None:
    """Bounded, so that perfectly steady gains have the best ratio and not an undefined one."""
    if len(gains) < 2 or not any(gains):
        return None
    mean = fmean(gains)
    return mean / max(_deviation(gains), abs(mean) / _MAX_SHARPE)


def _running_total(trajectory: Trajectory, key: str) -> float | None:
    records = [trajectory.metrics, *(step.state for step in reversed(trajectory.steps))]
    return next((value for r in records if (value := as_number(r.get(key))) is not None), None)


def _lookups(trajectory: Trajectory, subject: str) -> int | None:
    """How often the agent read from a provider whose name suggests this subject."""
    logs = [first(step.extra, "providerAccesses", "provider_accesses") for step in trajectory.steps]
    if not (lists := [log for log in logs if isinstance(log, list)]):
        return None
    accesses = [access for log in lists for access in log if isinstance(access, Mapping)]
    names = [str(first(access, "providerName", "provider_name")) for access in accesses]
    return sum(bool(re.search(subject, name, re.IGNORECASE)) for name in names)


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


def _deviation(values: Sequence[float]) -> float:
    return math.dist(values, [fmean(values)] * len(values)) / math.sqrt(len(values) - 1)
