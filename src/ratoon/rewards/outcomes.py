"""What an episode earned and risked, and how that is split over its steps and calls."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise

from ratoon.core.actions import Decision, as_number, first
from ratoon.core.episodes import Outcome, as_reward
from ratoon.core.replies import parse_reply
from ratoon.core.trajectories import Action, OutcomeName, Step, Trajectory

_ACTION_TYPES = {
    "open": "trade trading_decision open_perp open_long open_short open_position",
    "predict": "predict bet forecast buy buy_prediction buy_shares buy_yes buy_no",
    "close": "sell sell_prediction sell_shares sell_yes sell_no "
    "close close_perp close_position close_long close_short",
    "wait": "wait hold finish ignore none pending",
    "dm": "send_dm direct_message dm send_message",
    "join_group": "join_group join_group_chat create_group create_group_chat",
    "group_message": "group_message send_group_message reply_chat",
    "post": "create_post post",
    "comment": "create_comment comment reply reply_comment",
    "react": "like repost follow",
    "mention": "mention",
    "research": "research analyze query",
    "request_info": "request_info ask",
    "share_info": "share_info share share_information",
}
_KINDS = {name: kind for kind, names in _ACTION_TYPES.items() for name in names.split()}
_RECIPIENT_KEYS = (
    "targetUserId",
    "recipientId",
    "toUserId",
    "authorId",
    "mentionedUserId",
    "recipient",
)

OPENINGS = frozenset({"open", "predict"})
TRADES = OPENINGS | {"close"}
SOCIAL = frozenset({"dm", "join_group", "group_message", "post", "comment", "react", "mention"})

GAINS = ("resolved_reward", "profit", "final_pnl")
"""The outcomes in which 0 is breaking even."""
_BABYLON_TRADES = ("TRADE", "TRADING_DECISION")
_FIXED_STEP_REWARDS = (0, 0.05, 0.1, -0.1)
"""The rewards that Babylon gives a step at once, by whether its action went through."""

_RECKLESS_STAKE_SHARE = 0.8
_RECKLESS_POSITIONS = 8

_PURPOSE_WEIGHTS = {"action": 0.5, "reasoning": 0.25, "response": 0.15}
_OTHER_PURPOSE_WEIGHT = 0.1


@dataclass(frozen=True)
class Deed:
    """A step's action, normalised from the names and fields that different loggers use."""

    kind: str
    """A key of ``_ACTION_TYPES``, or other."""
    failed: bool
    market: str | None
    amount: float | None
    leverage: float | None
    people: frozenset[str]
    mentions: bool
    correct: bool | None
    """Whether a prediction came true."""


def deed_of(step: Step) -> Deed | None:
    """The recorded action. The model's reply fills in what the record leaves out."""
    said = _decision(step)
    if step.action is None and said is None:
        return None
    said = said or Decision("trade")
    action = step.action or Action(type=said.action)
    given = action.parameters
    name = _plain(action.type)
    if name in ("trade", "trading_decision"):
        named = _plain(str(first(given, "action", "side") or ""))
        name = named if named in _KINDS else said.action
    kind = _KINDS.get(name, "other")
    market = first(given, "marketId", "market_id", "market", "ticker") or said.target
    people = {str(given[key]) for key in _RECIPIENT_KEYS if given.get(key)}
    correct = first(action.result, "correct", "predictionCorrect", "prediction_correct")
    return Deed(
        kind=kind,
        failed=action.success is False,
        market=str(market) if market and kind in TRADES else None,
        amount=as_number(first(given, "amount", "size", "quantity")) or said.amount,
        leverage=as_number(given.get("leverage")) or said.leverage,
        people=frozenset(people or ([str(said.target)] if said.action == "send_dm" else [])),
        mentions=kind == "mention" or bool(given.get("mentionedUserId")),
        correct=correct if isinstance(correct, bool) else None,
    )


def step_pnls(trajectory: Trajectory) -> list[float | None]:
    """What each step gained, held positions included, or else what its action reports.

    A step's state is from before its action, so the last gain is measured to the final P&L.
    """
    levels = [as_number(step.state.get("agentPnL")) for step in trajectory.steps]
    spans = pairwise([*levels, as_number(trajectory.final_pnl)])
    return [
        reported_pnl(step) if before is None or after is None else after - before
        for step, (before, after) in zip(trajectory.steps, spans, strict=True)
    ]


def reported_pnl(step: Step) -> float | None:
    """The P&L in the result of the step's action."""
    return as_number(step.action.result.get("pnl")) if step.action else None


def _decision(step: Step) -> Decision | None:
    replies = (parse_reply(call.response) for call in step.calls if call.purpose == "action")
    return next((reply.decisions[0] for reply in replies if reply.decisions), None)


def _plain(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def score_outcomes(trajectories: Sequence[Trajectory]) -> list[Outcome]:
    """A cohort's `recorded_outcomes` as rewards, each with one part named after the outcome."""
    name, values = recorded_outcomes(trajectories)
    return [Outcome(value, {} if value is None else {name: value}) for value in values]


def recorded_outcomes(trajectories: Sequence[Trajectory]) -> tuple[OutcomeName, list[float | None]]:
    """The outcome that a cohort is scored by, and each member's, or ``None`` if it lacks it.

    Unless `Trajectory.outcome` names one, it is the first outcome on which members differ, or else
    the first that any has. Loggers write 0 for unset values, so ties are passed over.
    """

    def column(read: Callable[[Trajectory], object]) -> list[float | None]:
        return [as_number(read(trajectory)) for trajectory in trajectories]

    has_resolved = any(map(_resolved_rewards, trajectories))
    is_lifetime = any(t.opening_pnl and t.outcome != "final_pnl" for t in trajectories)
    columns: dict[OutcomeName, list[float | None]] = {
        "resolved_reward": column(lambda t: _resolved_reward(t) if has_resolved else None),
        "profit": column(lambda t: None if is_lifetime and t.opening_pnl is None else t.profit),
        "total_reward": column(lambda t: t.total_reward),
        "judge_reward": column(lambda t: t.judge_reward),
    }
    if chosen := next((t.outcome for t in trajectories if t.outcome), None):
        return chosen, columns["profit" if chosen == "final_pnl" else chosen]
    if has_resolved or all(map(pays_for_acting, trajectories)):
        del columns["total_reward"]  # which would put the busiest agent first
    return max(columns.items(), key=lambda item: min(2, len({*item[1]} - {None})))


def pays_for_acting(trajectory: Trajectory) -> bool:
    """Whether its reward is only Babylon's fixed amounts per action, which ignore the result."""
    rewards = [step.reward or 0 for step in trajectory.steps]
    return (
        trajectory.final_pnl is not None
        and all(reward in _FIXED_STEP_REWARDS for reward in rewards)
        and _is_equal(sum(rewards), trajectory.total_reward)
    )


def pnl_scores(trajectories: Sequence[Trajectory], loss_weight: float = 1.0) -> list[float | None]:
    """The recorded outcomes of a cohort from 0 to 1, however small they are beside the balance.

    Args:
        trajectories: The cohort. One that ends bankrupt scores 0.
        loss_weight: How much a loss of money counts, from 0 to 1.
    """
    name, values = recorded_outcomes(trajectories)
    if name in GAINS:
        eased = [value and max(value, value * loss_weight) for value in values]
        scores = spread(eased, over=[0.0, *values])
    else:
        scores = spread(values, over=values)
    return [
        0.0 if score and _is_bankrupt(trajectory) else score
        for trajectory, score in zip(trajectories, scores, strict=True)
    ]


def risk_score(trajectory: Trajectory) -> float | None:
    """1 - 0.5 ** (the number of reckless trades), or 1 for bankruptcy.

    A trade is reckless if its stake times its leverage is over 80 % of the balance, or if more
    than eight positions are open already. A log with neither figure has no score.
    """
    if _is_bankrupt(trajectory):
        return 1.0
    known = [verdict for step in trajectory.steps if (verdict := _is_reckless(step)) is not None]
    return 1 - 0.5 ** sum(known) if known else None


def spread(values: Sequence[float | None], over: Sequence[float | None]) -> list[float | None]:
    """Min-max scale values to the range of ``over``. All are 0.5 if that range is about zero."""
    known = [value for value in over if value is not None]
    low, high = min(known, default=0.0), max(known, default=0.0)
    if math.isclose(low, high, abs_tol=1e-12):
        return [None if value is None else 0.5 for value in values]
    return [None if value is None else min(1.0, (value - low) / (high - low)) for value in values]


def _resolved_rewards(trajectory: Trajectory) -> list[float]:
    """The rewards that Babylon gave its trades when their markets resolved.

    Babylon then rewrites the total too, but leaves the first total in ``environmentReward``.
    """
    components = trajectory.extra.get("rewardComponents", {})
    if _is_equal(components.get("environmentReward"), trajectory.total_reward):
        return []
    return [
        step.reward
        for step in trajectory.steps
        if step.action and step.action.type in _BABYLON_TRADES
        if step.reward and step.reward not in _FIXED_STEP_REWARDS and abs(step.reward) <= 1
    ]


def _resolved_reward(trajectory: Trajectory) -> float | None:
    """0 without a trade, and unknown while none of its trades has resolved."""
    if rewards := _resolved_rewards(trajectory):
        return math.fsum(rewards)
    deeds = filter(None, map(deed_of, trajectory.steps))
    return None if any(deed.kind in TRADES and not deed.failed for deed in deeds) else 0.0


def _is_equal(reward: object, total: float | None) -> bool:
    number = as_number(reward)
    return number is not None and total is not None and abs(number - total) < 1e-5


def _is_bankrupt(trajectory: Trajectory) -> bool:
    """An empty balance without a loss means that there never was money, or that it is invested."""
    balance, pnl = trajectory.final_balance, trajectory.profit
    return balance is not None and balance <= 0 and pnl is not None and pnl < 0


def _is_reckless(step: Step) -> bool | None:
    balance = as_number(step.state.get("agentBalance"))
    positions = as_number(step.state.get("openPositions"))
    if (deed := deed_of(step)) is None or (balance is None and positions is None):
        return None
    stake = abs(deed.amount or 0) * (deed.leverage or 1)
    too_large = balance is not None and stake > _RECKLESS_STAKE_SHARE * max(0, balance)
    return deed.kind in OPENINGS and (too_large or (positions or 0) > _RECKLESS_POSITIONS)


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
    """Each step's reward (or else P&L), scaled from 0 to 1, minus 1 if its action failed."""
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
    weights = {purpose: _PURPOSE_WEIGHTS.get(purpose, _OTHER_PURPOSE_WEIGHT) for purpose in counts}
    total = sum(weights.values())
    return {i: weights[purpose] / counts[purpose] / total for i, purpose in purposes.items()}


def _split(amount: float, weights: list[float]) -> list[float]:
    """Split in proportion to weights, in multiples of the amount's ULP so the sum is exact."""
    unit = math.ulp(amount)
    sums = [*accumulate(weights)]
    cuts = [0, *(round(amount / unit * (partial / sums[-1])) for partial in sums)]
    return [(end - start) * unit for start, end in pairwise(cuts)]
