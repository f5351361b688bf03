"""Rules for one reply of a market agent. Each gives 0 to 1, and none prefers a trade to waiting.

The functions that end in ``_reward`` take ``(messages, reply, row)``, as ``--reward`` wants.
"""

from typing import Any

from ratoon.core.chats import Message
from ratoon.core.episodes import Outcome
from ratoon.core.replies import ParsedReply, parse_reply
from ratoon.rewards.archetypes import Archetype, load_archetypes
from ratoon.rewards.reasoning import reasoning_score

_ENOUGH_REASONING = 100
_LONGEST_REPLY = 1200
_LENGTH_WEIGHT = 0.15


def score_answer(reply: str, archetype: Archetype | None = None) -> Outcome:
    """Half for a valid action, and half for format, reasoning and length.

    No invalid reply beats a valid one. The archetype weighs format against reasoning.
    """
    parsed = parse_reply(reply)
    parts = {
        "action": float(parsed.fault is None),
        "format": format_score(parsed),
        "reasoning": reasoning_score(parsed.reasoning, opened_side(parsed)),
        "length": _length_score(reply, parsed),
    }
    weights = (archetype or load_archetypes()["default"]).weights
    both = weights["format"] + weights["reasoning"]
    share = weights["format"] / both if both else 0.5
    wording = share * parts["format"] + (1 - share) * parts["reasoning"]
    style = (1 - _LENGTH_WEIGHT) * wording + _LENGTH_WEIGHT * parts["length"]
    return Outcome((parts["action"] + style) / 2, parts, valid=parsed.fault is None)


def action_reward(messages: list[Message], reply: str, row: dict[str, Any]) -> float:
    """1 for a known action with all the fields that it needs."""
    return score_answer(reply).parts["action"]


def format_reward(messages: list[Message], reply: str, row: dict[str, Any]) -> float:
    """A quarter each for a known dialect, a valid action, given reasons and no stray text."""
    return score_answer(reply).parts["format"]


def reasoning_reward(messages: list[Message], reply: str, row: dict[str, Any]) -> float:
    """The `reasoning_score` of the think block, or else of the reasons beside the action."""
    return score_answer(reply).parts["reasoning"]


def length_reward(messages: list[Message], reply: str, row: dict[str, Any]) -> float:
    """1 for 100 characters of reasons or more, in at most 1,200 characters a decision."""
    return score_answer(reply).parts["length"]


def format_score(parsed: ParsedReply) -> float:
    """See `format_reward`."""
    return (parsed.readable + (parsed.fault is None) + bool(parsed.reasoning) + parsed.tidy) / 4


def opened_side(parsed: ParsedReply) -> str | None:
    """The side of the position that a reply opens, unless it makes several decisions."""
    match parsed.decisions:
        case [decision] if decision.action != "sell":
            return decision.side
    return None


def _length_score(reply: str, parsed: ParsedReply) -> float:
    """Only the reasons can be too short, or a trade would beat waiting by its longer JSON."""
    room = _LONGEST_REPLY * max(1, len(parsed.decisions))
    return min(1, len(parsed.reasoning) / _ENOUGH_REASONING) * room / max(room, len(reply))
