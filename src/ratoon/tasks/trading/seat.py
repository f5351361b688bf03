"""One agent's side of a world as a conversation, and as the trajectory that it leaves."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Any, Literal

from ratoon.core.actions import Decision
from ratoon.core.episodes import Message
from ratoon.core.observations import Observation, Receipt
from ratoon.core.replies import parse_reply
from ratoon.core.seeds import derive_seed
from ratoon.core.trajectories import Action, Call, Step, Trajectory
from ratoon.market import AGENTS, World
from ratoon.tasks.trading.prompt import reply_fields, reply_text, system_message, user_message

LONGEST_CONVERSATION = 8
"""In turns. A longer episode then starts a new conversation, so that it fits the context."""
REFUSAL_COST = 0.1
"""In units of the stake limit. Without it, nonsense would be rewarded as well as waiting."""

_HINDSIGHT = 8
"""The most ticks that `Seat.profit_if_held` looks ahead, which keeps a long snapshot quick."""

_BETS = ("buy", "open_perp", "trade")
_TRADES = (*_BETS, "sell", "close_perp", "close_position")

Measure = Literal["expected", "realised"]

_NO_ACTION = "invalid"
_LOOKUPS = "providerAccesses"


@dataclass(frozen=True)
class Move:
    """One turn."""

    prompt: tuple[Message, ...]
    reply: str
    decision: Decision | None
    """``None`` if the reply was not one action."""
    receipt: Receipt

    @property
    def messages(self) -> tuple[Message, ...]:
        return (*self.prompt, {"role": "assistant", "content": self.reply})

    @property
    def done(self) -> str | None:
        """The action, if it was carried out."""
        return self.decision.action if self.decision and not self.receipt.refusal else None

    @property
    def stake(self) -> float | None:
        """The money that it put on a market, if it did."""
        if self.decision and self.done in _BETS:
            return self.decision.amount or self.receipt.details.get("amount")
        return None


def next_prompt(
    moves: Sequence[Move], seen: Observation, role: str | None = None
) -> tuple[Message, ...]:
    """The conversation after these moves, up to a new observation."""
    is_new = len(moves) % LONGEST_CONVERSATION == 0
    before = (system_message(seen, role),) if is_new else moves[-1].messages
    return (*before, user_message(seen, moves[-1].receipt.refusal if moves else None))


def read_decision(reply: str) -> Decision | Receipt:
    """The action of a reply, or its refusal if it does not hold exactly one."""
    parsed = parse_reply(reply)
    if len(parsed.decisions) == 1:
        return parsed.decisions[0]
    return Receipt(parsed.fault or "a turn has only one action")


def turn_rewards(moves: Sequence[Move], gains: Sequence[float]) -> tuple[float, ...]:
    """What each turn gained, in units of the stake limit, less the cost of a refusal."""
    pairs = zip(moves, gains, strict=True)
    return tuple(gain if move.done else gain - REFUSAL_COST for move, gain in pairs)


def habits(moves: Sequence[Move]) -> dict[str, float]:
    """How an agent traded. ``stake``, the mean size of a bet, is absent without one."""
    stakes = [move.stake for move in moves if move.stake]
    trades = sum(move.done in _TRADES for move in moves)
    return {
        "trades": trades,
        "trades_per_turn": trades / len(moves),
        "refusals": sum(not move.done for move in moves),
    } | ({"stake": fmean(stakes)} if stakes else {})


class Seat:
    """One agent in a world. Each tick, call `look`, `answer`, the world's `tick`, and `settle`.

    Attributes:
        seen: The last observation.
        prompt: The conversation up to it.
        moves: The turns so far.
        states: The agent's running totals before each of them.
        profits: By each measure, the profit at the start and after each tick.
    """

    def __init__(self, world: World, name: str, role: str | None = None) -> None:
        self.world, self.name = world, name
        self.seen = world.observe(name)
        self.prompt: tuple[Message, ...] = ()
        self.moves: list[Move] = []
        self.states: list[Mapping[str, Any]] = []
        self.profits: dict[Measure, list[float]] = {"expected": [0.0], "realised": [0.0]}
        self._role = role
        self._luck = random.Random(derive_seed(world.scenario.id, world.seed, name, "script"))

    def look(self) -> None:
        """Add a new observation to the conversation."""
        self.seen = self.world.observe(self.name)
        self.prompt = next_prompt(self.moves, self.seen, self._role)

    def scripted(self, agent: str) -> str:
        """What one of the market's scripted agents would reply."""
        return reply_text(AGENTS[agent](self.seen, self._luck))

    def answer(self, reply: str) -> None:
        """Carry out a reply. One that is not exactly one action is refused."""
        self.states.append(self.world.state(self.name))
        if isinstance(read := read_decision(reply), Decision):
            self.moves.append(Move(self.prompt, reply, read, self.world.act(self.name, read)))
        else:
            self.moves.append(Move(self.prompt, reply, None, read))

    def settle(self) -> None:
        """Record the profit after the world's tick."""
        self.profits["expected"].append(self.world.expected_profit(self.name))
        self.profits["realised"].append(self.world.profit(self.name))

    def profit_if_held(self, measure: Measure) -> float:
        """The profit in hindsight, had the agent only waited from now on.

        Its change over a turn is what that turn's order came to earn, so a late payout is credited
        to the bet that won it. Expected profit needs no hindsight, as it counts a bet at once.
        """
        if measure == "expected":
            return self.profits[measure][-1]
        world = self.world.fork()
        for _ in range(min(_HINDSIGHT, world.observe(self.name).ticks_left or 0)):
            world.tick()
        return world.profit(self.name)

    def gains(self, measure: Measure) -> tuple[float, ...]:
        """What each tick added to the profit, in units of the stake limit."""
        limit = self.world.scenario.max_stake
        return tuple((after - before) / limit for before, after in pairwise(self.profits[measure]))

    def figures(self) -> dict[str, float]:
        """The episode in numbers."""
        return {
            "profit": self.profits["realised"][-1],
            "expected_profit": self.profits["expected"][-1],
            **habits(self.moves),
        }


def record(seat: Seat, measure: Measure = "realised") -> Trajectory:
    """The episode as a trajectory. Step rewards are gains in units of the stake limit."""
    world, profits, figures = seat.world, seat.profits[measure], seat.figures()
    steps = []
    for number, (move, reward) in enumerate(zip(seat.moves, seat.gains(measure), strict=True)):
        action = _action(move, world)
        steps.append(
            Step(
                number=number,
                state={**seat.states[number], "agentPnL": profits[number]},
                calls=(Call(messages=move.prompt, response=move.reply, action_type=action.type),),
                action=action,
                reward=reward,
                extra={_LOOKUPS: move.receipt.details.get(_LOOKUPS, [])},
            )
        )
    last = world.state(seat.name)
    status = "completed_with_errors" if figures["refusals"] else "completed"
    return Trajectory(
        id=seat.name,
        agent_id=seat.name,
        window_id=f"world-{world.seed:016x}",
        scenario_id=world.scenario.id,
        steps=tuple(steps),
        total_reward=sum(seat.gains(measure)),
        final_pnl=profits[-1],
        final_balance=last["agentBalance"],
        metrics=last
        | {
            "episodeLength": len(steps),
            "finalStatus": status,
            "tradesExecuted": figures["trades"],
            "errorCount": figures["refusals"],
        },
    )


def _action(move: Move, world: World) -> Action:
    if not move.decision:
        return Action(type=_NO_ACTION, success=False, error=move.receipt.refusal)
    asked = reply_fields(move.decision)
    result = {**world.in_hindsight(move.receipt).details}
    result.pop(_LOOKUPS, None)
    traded = {name: result[name] for name in ("marketId", "ticker") if name in result}
    return Action(
        type=asked.pop("action"),
        parameters=asked | traded,
        success=not move.receipt.refusal,
        result=result,
        error=move.receipt.refusal,
        reasoning=parse_reply(move.reply).reasoning or None,
    )
