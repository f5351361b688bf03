"""The rules of a trading conversation, in the simulator and through a bridge alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from ratoon.core.actions import Decision
from ratoon.core.chats import Message
from ratoon.core.observations import Observation, Receipt
from ratoon.core.replies import parse_reply
from ratoon.tasks.trading.prompt import system_message, user_message

LONGEST_CONVERSATION = 8
"""In turns. A longer episode, as a snapshot may be, begins a new one, and so fits in a context."""

REFUSAL_COST = 0.1
"""In units of the stake limit. Without it, nonsense would be rewarded as well as waiting."""

_BETS = ("buy", "open_perp", "trade")
_TRADES = (*_BETS, "sell", "close_perp", "close_position")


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
