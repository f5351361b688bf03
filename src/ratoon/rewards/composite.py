"""One reward for each episode of a cohort, by an archetype's aim."""

from collections.abc import Sequence
from statistics import fmean

from ratoon.core.episodes import Outcome
from ratoon.core.replies import ParsedReply, parse_reply
from ratoon.core.trajectories import Step, Trajectory
from ratoon.rewards.answers import format_score, opened_side, reasoning_score
from ratoon.rewards.archetypes import Archetype
from ratoon.rewards.metrics import behaviour_metrics
from ratoon.rewards.outcomes import TRADES, deed_of, pnl_scores, risk_score, spread

Column = Sequence[float | None]
"""One figure for each trajectory of a cohort."""


def score_trajectories(trajectories: Sequence[Trajectory], archetype: Archetype) -> list[Outcome]:
    """The weighted mean of P&L, format, reasoning and behaviour, less a penalty for risk.

    A part that cannot be measured is absent from `Outcome.parts`, and neither helps nor harms.
    A trajectory has no score if it lacks the outcome that the others have, or every part.
    """
    columns = {
        "pnl": pnl_scores(trajectories, archetype.loss_weight),
        "format": [_format(trajectory) for trajectory in trajectories],
        "reasoning": [_reasoning(trajectory) for trajectory in trajectories],
        "behaviour": behaviour_scores(trajectories, archetype),
        "risk": [risk_score(trajectory) for trajectory in trajectories],
    }
    weighted = [(weight, columns[name]) for name, weight in archetype.weights.items()]
    means = _weighted_means(weighted, len(trajectories))
    risks = _filled(columns["risk"]) or [0.0] * len(trajectories)
    needs_pnl = archetype.weights["pnl"] and _filled(columns["pnl"])
    counted = {name: w for name, w in archetype.weights.items() if w and _filled(columns[name])}
    weights = {name: weight / sum(counted.values()) for name, weight in counted.items()}
    weights["risk"] = -archetype.risk_penalty
    outcomes = []
    for i, (mean, risk) in enumerate(zip(means, risks, strict=True)):
        parts = {name: value for name in columns if (value := columns[name][i]) is not None}
        if mean is None or (needs_pnl and "pnl" not in parts):
            outcomes.append(Outcome(None, parts))
        else:
            outcomes.append(Outcome(mean - archetype.risk_penalty * risk, parts, weights=weights))
    return outcomes


def behaviour_scores(
    trajectories: Sequence[Trajectory], archetype: Archetype
) -> list[float | None]:
    """The priority metrics, scaled from 0 to 1 within the cohort and weighted 1, 1/2, 1/3, ...

    An agent that did nothing scores 0, although it has no drawdown and leaked no secret.
    """
    measured = [behaviour_metrics(trajectory) for trajectory in trajectories]
    weighted = []
    for place, priority in enumerate(archetype.priorities, 1):
        sign = -1 if priority.lower_is_better else 1
        values = [(value := metrics[priority.metric]) and sign * value for metrics in measured]
        weighted.append((1 / place, spread(values, over=[0.0, *values])))
    return [
        0.0 if metrics["actions_per_tick"] == 0 else score
        for metrics, score in zip(measured, _weighted_means(weighted, len(measured)), strict=True)
    ]


def _weighted_means(weighted: Sequence[tuple[float, Column]], size: int) -> list[float | None]:
    """The mean of each row that has a figure, over the columns that have one."""
    usable = [(weight, column) for weight, column in weighted if weight and _filled(column)]
    weights = [weight for weight, _ in usable]
    filled = [_filled(column) for _, column in usable]
    return [
        fmean([column[i] for column in filled], weights)
        if any(column[i] is not None for _, column in usable)
        else None
        for i in range(size)
    ]


def _filled(column: Column) -> list[float]:
    """Fill missing values with the mean, so they get no advantage. Empty if all are missing."""
    mean = _mean(column)
    return [] if mean is None else [mean if value is None else value for value in column]


def _mean(values: Column) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _format(trajectory: Trajectory) -> float | None:
    return _mean([format_score(reply) for step in trajectory.steps for reply in _replies(step)])


def _reasoning(trajectory: Trajectory) -> float | None:
    return _mean([_step_reasoning(step) for step in trajectory.steps])


def _step_reasoning(step: Step) -> float | None:
    """The highest reasoning score among the fields in which a logger may record reasoning."""
    replies = _replies(step)
    recorded = [
        step.action and step.action.reasoning,
        *(call.reasoning for call in step.calls),
        *(call.response for call in step.calls if call.purpose == "reasoning"),
    ]
    texts = [reply.reasoning for reply in replies] + [text for text in recorded if text]
    side = opened_side(replies[-1]) if replies else None
    return max((reasoning_score(text, side) for text in texts), default=None)


def _replies(step: Step) -> list[ParsedReply]:
    """The replies that should be decisions. The text of a post or a tool call is not one."""
    calls = [call for call in step.calls if call.purpose == "action" and not call.tool_calls]
    replies = [parse_reply(call.response) for call in calls]
    if all(reply.readable for reply in replies):
        return replies
    deed = deed_of(step)
    is_prose = deed and not deed.failed and deed.kind not in {*TRADES, "wait"}
    return [reply for reply in replies if reply.readable or not is_prose]
