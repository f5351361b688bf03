"""What a trading model reads and may write. A small model pays for every token, so all is terse."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ratoon.core.actions import Decision
from ratoon.core.episodes import Message
from ratoon.core.observations import Notice, Observation
from ratoon.market.agents import LEVERAGES, STAKES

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

Schema = dict[str, Any]
_SHORT_TEXT = {"type": "string", "pattern": "^[A-Za-z][A-Za-z0-9 ,.!?']{0,39}$"}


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


def reply_schema(observation: Observation) -> Schema:
    """One object for each action that is open, with its keys in the order of `reply_text`.

    Stakes and leverages are those of the random agent, which the warm start imitates.
    """
    stakes = [plain_number(round(share * observation.stake_limit, 2)) for share in STAKES]
    stakes = [stake for stake in stakes if 0 < stake <= observation.balance]
    actions = [*_orders(observation, stakes), *_gestures(observation, stakes), _action("wait")]
    return {"anyOf": actions}


def _orders(seen: Observation, stakes: Sequence[float]) -> Iterator[Schema]:
    if seen.predictions and stakes:
        markets = _one_of(market.id for market in seen.predictions)
        yield _action("buy", market=markets, side=_one_of(["yes", "no"]), amount=_one_of(stakes))
    if seen.perps and stakes:
        yield _action(
            "open_perp",
            ticker=_one_of(perp.ticker for perp in seen.perps),
            direction=_one_of(["long", "short"]),
            size=_one_of(stakes),
            leverage=_one_of(map(plain_number, LEVERAGES)),
        )
    if seen.holdings:
        yield _action("close_position", positionId=_one_of(held.id for held in seen.holdings))


def _gestures(seen: Observation, stakes: Sequence[float]) -> Iterator[Schema]:
    if seen.contacts:
        people = _one_of(seen.contacts)
        yield from (_action(name, recipient=people, content=_SHORT_TEXT) for name in WITH_A_MESSAGE)
        yield _action("request_info", recipient=people)
        if stakes:
            yield _action("tip", recipient=people, amount=_one_of(stakes[:1]))
        yield _action("post", content=_SHORT_TEXT)
        yield _action("research")
    if seen.groups:
        yield _action("join_group", group=_one_of(seen.groups))
        yield _action("group_message", group=_one_of(seen.groups), content=_SHORT_TEXT)


def _action(name: str, **fields: Schema) -> Schema:
    return {
        "type": "object",
        "properties": {"action": {"const": name}, **fields},
        "required": ["action", *fields],
        "additionalProperties": False,
    }


def _one_of(values: Iterable[object]) -> Schema:
    return {"enum": list(dict.fromkeys(values))}
