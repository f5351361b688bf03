"""What a trading model reads and writes. A small model pays for every token, so all is terse."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from ratoon.core.actions import Decision
from ratoon.core.chats import Message
from ratoon.core.observations import Notice, Observation

_FIELDS = {
    "buy": {"market": "target", "side": "side", "amount": "amount"},
    "sell": {"market": "target", "side": "side", "amount": "amount"},
    "open_perp": {
        "ticker": "target",
        "direction": "side",
        "size": "amount",
        "leverage": "leverage",
    },
    "close_perp": {"ticker": "target", "size": "amount"},
    "close_position": {"positionId": "target"},
    "post": {"content": "target"},
    "send_dm": {"recipient": "target"},
}
"""For each action, its keys in order, and the attributes of a `Decision` that they hold."""


def system_message(observation: Observation, role: str | None = None) -> Message:
    """The fixed text, which all episodes in worlds of one kind share."""
    lines = [f"You are a {role} in a market game." if role else "You trade for profit."]
    lines += ["Reply with one JSON action:"]
    lines += ['{"action":"buy","market":ID,"side":"yes" or "no","amount":N}', '{"action":"wait"}']
    return {"role": "system", "content": "\n".join(lines)}


def user_message(observation: Observation, refusal: str | None = None) -> Message:
    """An observation, after the reason why the last action was refused, if it was."""
    lines = [f"Refused: {refusal}"] if refusal else []
    return {"role": "user", "content": "\n".join([*lines, *_describe(observation)])}


def reply_text(decision: Decision) -> str:
    """A decision as a model should write it."""
    return json.dumps(reply_fields(decision), separators=(",", ":"), ensure_ascii=False)


def reply_fields(decision: Decision) -> dict[str, Any]:
    """A decision as the flat JSON object that `parse_reply` reads."""
    keys = _FIELDS.get(decision.action, {})
    values = {key: getattr(decision, attribute) for key, attribute in keys.items()}
    return {"action": decision.action} | {
        key: plain_number(value) if isinstance(value, float) else value
        for key, value in values.items()
        if value is not None
    }


def plain_number(number: float) -> float:
    """100 for 100.0, which takes two tokens fewer."""
    return int(number) if number == int(number) else number


def _describe(seen: Observation) -> Iterator[str]:
    status = [f"Cash {seen.balance:.0f}"]
    status += [] if seen.max_stake is None else [f"max stake {seen.max_stake:g}"]
    status += [] if seen.ticks_left is None else [f"turns left {seen.ticks_left}"]
    yield ", ".join(status)
    for market in seen.predictions:
        yield f"{market.id}: {market.question} yes {market.yes_price:.0%}"
    for perp in seen.perps:
        yield f"{perp.ticker}: {perp.price:.5g} {perp.change:+.1%}"
    for held in seen.holdings:
        yield f"Held: {held.market} {held.side} {held.size:.0f} ({held.unrealized_pnl:+.0f})"
    yield from _notices("News", seen.news)
    yield from _notices("Posts", seen.posts)
    yield from _notices("Messages", seen.messages)


def _notices(title: str, notices: Sequence[Notice]) -> list[str]:
    return [f"{title}:", *(f"{n.source}: {n.text}" for n in notices)] if notices else []
