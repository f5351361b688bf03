"""The actions of a market agent: their names, their spellings, and the fields that each needs."""

import reprlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ratoon.core.errors import DataError

Fields = Mapping[str, Any]

_REQUIRED_FIELDS = {
    "buy": ("market", "amount"),
    "sell": ("market", "amount"),
    "open_perp": ("ticker", "size"),
    "close_perp": ("ticker", "size"),
    "close_position": ("position", None),
    "wait": (None, None),
    "trade": ("market", None),
    "predict": ("market", None),
    "post": ("content", None),
    "send_dm": ("recipient", None),
    "research": (None, None),
    "comment": ("recipient", None),
    "mention": ("recipient", None),
    "share_info": ("recipient", None),
    "request_info": ("recipient", None),
    "tip": ("recipient", "amount"),
    "join_group": ("group", None),
    "group_message": ("group", None),
}
"""For each action, the fields that must hold its target and its amount."""

_SPELLINGS = {
    "buy_yes": {"action": "buy", "side": "yes"},
    "buy_no": {"action": "buy", "side": "no"},
    "sell_yes": {"action": "sell", "side": "yes"},
    "sell_no": {"action": "sell", "side": "no"},
    "open_long": {"action": "open_perp", "direction": "long"},
    "open_short": {"action": "open_perp", "direction": "short"},
    "close": {"action": "close_position"},
    "hold": {"action": "wait"},
    "finish": {"action": "wait"},
    "create_post": {"action": "post"},
    "dm": {"action": "send_dm"},
    "analyze": {"action": "research"},
    "send_message": {"action": "send_dm"},
    "create_comment": {"action": "comment"},
    "share_information": {"action": "share_info"},
    "join_group_chat": {"action": "join_group"},
    "reply_chat": {"action": "group_message"},
}
_BABYLON_SOCIAL = {
    "post": ("post", "content"),
    "comment": ("comment", "postId", "content"),
    "reply_comment": ("comment", "commentId", "postId", "content"),
    "like": ("like", "postId"),
    "repost": ("repost", "postId"),
    "reply_chat": ("group_message", "chatId", "content"),
    "dm": ("send_dm", "recipientId", "content"),
    "group_message": ("group_message", "chatId", "content"),
    "follow": ("follow", "userId"),
    "unfollow": ("unfollow", "userId"),
    "create_group": ("create_group", "name"),
    "invite_to_group": ("invite_to_group", "groupId", "userId"),
    "kick_from_group": ("kick_from_group", "groupId", "userId"),
    "leave_group": ("leave_group", "groupId"),
    "send_money": ("tip", "recipientId"),
    "request_payment": ("request_payment", "recipientId"),
    "share_information": ("share_info", "recipientId"),
}
"""For each of Babylon's social actions: Ratoon's name, then its required parameters, target
first."""

_BABYLON_SIDES = {
    "prediction": ("buy_yes", "buy_no", "sell_yes", "sell_no", "close_position"),
    "perp": ("open_long", "open_short", "close_position"),
}
_BABYLON_STAKE = 100
"""What Babylon trades if no amount is given."""

_MAX_NUMBER = 1e100


@dataclass(frozen=True)
class Decision:
    """A known action with all the fields that it needs."""

    action: str
    """The canonical name: ``open_short`` becomes ``open_perp`` with the side ``short``."""
    target: str | None = None
    """The market, ticker, position, recipient or group, or the text of a post."""
    amount: float | None = None
    side: str | None = None
    """yes, no, long or short."""
    leverage: float | None = None
    content: str | None = None
    """What is said to a recipient or a group."""


def as_number(value: object) -> float | None:
    """A JSON number as a float, or None for text, a boolean, NaN or a value that could overflow."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return float(value) if abs(value) <= _MAX_NUMBER else None
    return None


def read_decision(fields: Fields) -> Decision:
    """Parse an action from flat fields, or raise a `DataError` that names the faulty field."""
    name = word(fields.get("action"))
    fields = {**fields, "action": name, **_SPELLINGS.get(name, {})}
    if (action := fields["action"]) not in _REQUIRED_FIELDS:
        raise DataError(f"{reprlib.repr(name)} is not a known action", field="action")
    target, amount = _REQUIRED_FIELDS[action]
    given = {name for name, value in fields.items() if value is not None}
    side = leverage = content = None
    if action in ("buy", "sell"):
        side = _choice({"side": "yes", **fields}, "side", ("yes", "no"))
    elif action == "open_perp":
        side = _choice(fields, "direction", ("long", "short"))
        leverage = _positive(fields, "leverage") if "leverage" in given else None
    elif action in ("trade", "predict"):
        side = _choice(fields, "side", ("yes", "no", "long", "short")) if "side" in given else None
        amount = "amount" if action == "trade" and "amount" in given else None
    elif action == "research" and word(fields.get("market")):
        target = "market"
    elif target in ("recipient", "group"):
        said = [fields[name].strip() for name in ("content", "message") if word(fields.get(name))]
        content = said[0] if said else None
    return Decision(
        action,
        target=_text(fields, target) if target else None,
        amount=_positive(fields, amount) if amount else None,
        side=side,
        leverage=leverage,
        content=content,
    )


def read_babylon_decision(fields: Fields) -> Decision:
    """Parse ``{thought, action, parameters, isFinish}`` into the action that Babylon would take."""
    name, given = word(fields.get("action")), fields.get("parameters") or {}
    if not isinstance(given, Mapping):
        raise DataError("must be an object", field="parameters")
    if name == "trade":
        decision = _babylon_trade(given)
    elif name in _BABYLON_SOCIAL:
        action, *needs = _BABYLON_SOCIAL[name]
        target, *others = (_text(given, need) for need in needs)
        content = others[-1] if "content" in needs[1:] else None
        amount = _babylon_amount(given.get("amount")) if action == "tip" else None
        decision = Decision(action, target, amount, content=content)
    else:
        decision = read_decision({**fields, "action": name or "finish"})
    # Babylon ends the tick without carrying out the action.
    return Decision("wait") if fields.get("isFinish") is True else decision


def first(fields: Fields, *names: str) -> Any:
    """The first value under these names that is not None."""
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def word(value: object) -> str:
    """Text stripped and in lower case, for comparing. Any other value gives ""."""
    return value.strip().lower() if isinstance(value, str) else ""


def _babylon_trade(given: Fields) -> Decision:
    market, amount = _text(given, "marketId"), given.get("amount")
    kind = _choice({"marketType": "prediction", **given}, "marketType", tuple(_BABYLON_SIDES))
    side = _choice(given, "side", _BABYLON_SIDES[kind])
    if side == "close_position" or (side.startswith("sell") and amount in (0, "0")):
        return Decision("close_position", market)
    stake = _babylon_amount(amount or _BABYLON_STAKE)
    return read_decision(
        {"action": side, "market": market, "ticker": market, "amount": stake, "size": stake}
    )


def _babylon_amount(amount: object) -> float:
    """Babylon also takes a number in quotes."""
    with suppress(ValueError):
        amount = float(amount) if isinstance(amount, str) else amount
    return _positive({"amount": amount}, "amount")


def _text(fields: Fields, name: str) -> str:
    value = fields.get(name)
    if not (word(value) or type(value) is int):
        raise DataError("must be text, and not empty", field=name)
    return str(value).strip()


def _positive(fields: Fields, name: str) -> float:
    if (number := as_number(fields.get(name))) is None or number <= 0:
        raise DataError("must be a number above 0", field=name)
    return number


def _choice(fields: Fields, name: str, choices: tuple[str, ...]) -> str:
    if (chosen := word(fields.get(name))) not in choices:
        raise DataError(f"must be {' or '.join(choices)}", field=name)
    return chosen
