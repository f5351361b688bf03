"""What a trading model reads and writes. A small model pays for every token, so all is terse."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from ratoon.core.actions import Decision
from ratoon.core.chats import Message
from ratoon.core.observations import Notice, Observation

WITH_A_MESSAGE = ("send_dm", "comment", "mention", "share_info")
"""The actions that say something to one person."""

_ORDER = {"market": "target", "side": "side", "amount": "amount"}
_FIELDS = {
    **dict.fromkeys(("buy", "sell", "trade", "predict", "research"), _ORDER),
    "open_perp": {
        "ticker": "target",
        "direction": "side",
        "size": "amount",
        "leverage": "leverage",
    },
    "close_perp": {"ticker": "target", "size": "amount"},
    "close_position": {"positionId": "target"},
    "post": {"content": "target"},
    **{
        action: {"recipient": "target", "amount": "amount", "content": "content"}
        for action in (*WITH_A_MESSAGE, "request_info", "tip")
    },
    "join_group": {"group": "target"},
    "group_message": {"group": "target", "content": "content"},
}
"""For each action, its keys in order, and the attributes of a `Decision` that they hold."""


def system_message(observation: Observation, role: str | None = None) -> Message:
    """The fixed text, which all episodes in worlds of one kind share."""
    aim = f"You play the {role} in a market." if role else "You trade for profit."
    lines = [f"{aim} Reply with one JSON action:", *_forms(observation)]
    return {"role": "system", "content": "\n".join(lines)}


def user_message(observation: Observation, refusal: str | None = None) -> Message:
    """An observation, after the reason why the last action was refused, if it was."""
    lines = [*([f"Refused: {refusal}"] if refusal else []), *_describe(observation)]
    return {"role": "user", "content": "\n".join(" ".join(line.split()) for line in lines)}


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
    return int(number) if number % 1 == 0 else number


def _forms(seen: Observation) -> Iterator[str]:
    yield '{"action":"buy","market":ID,"side":"yes"|"no","amount":N}'
    if seen.perps:
        yield '{"action":"open_perp","ticker":ID,"direction":"long"|"short","size":N,"leverage":N}'
    if seen.ticks_left != 1 or seen.holdings:
        yield '{"action":"close_position","positionId":ID}'
    if seen.contacts:
        actions = "|".join(f'"{action}"' for action in WITH_A_MESSAGE)
        yield f'{{"action":{actions},"recipient":NAME,"content":TEXT}}'
        yield '{"action":"request_info","recipient":NAME}'
        yield '{"action":"tip","recipient":NAME,"amount":N}'
        yield '{"action":"post","content":TEXT}'
        yield '{"action":"research"}'
    if seen.groups:
        yield '{"action":"join_group","group":NAME}'
        yield '{"action":"group_message","group":NAME,"content":TEXT}'
    yield '{"action":"wait"}'


def _describe(seen: Observation) -> Iterator[str]:
    status = [f"Cash {seen.balance:.0f}"]
    status += [] if seen.max_stake is None else [f"max stake {plain_number(seen.max_stake)}"]
    status += [] if seen.ticks_left is None else [f"turns left {seen.ticks_left}"]
    status += [] if seen.reputation is None else [f"reputation {seen.reputation:g}"]
    yield ", ".join(status)
    for title, names in (("Contacts", seen.contacts), ("Groups", seen.groups)):
        if names:
            yield f"{title}: {', '.join(names)}"
    for market in seen.predictions:
        yield f"{market.id}: {market.question} yes {market.yes_price:.0%}"
    for perp in seen.perps:
        yield f"{perp.ticker}: {perp.price:.5g} {perp.change:+z.1%}"
    for held in seen.holdings:
        what = f"{held.market} {held.side} {held.size:.0f}"
        yield f"Held {held.id}: {what} ({held.unrealized_pnl:+z.0f})"
    yield from _notices("", seen.news)
    yield from _notices("Post by ", seen.posts)
    yield from _notices("From ", seen.messages)


def _notices(kind: str, notices: Sequence[Notice]) -> list[str]:
    return [f"{kind}{notice.source}: {notice.text}" for notice in notices]
