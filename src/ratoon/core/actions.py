"""What a market agent's reply asks for, in any of the three dialects that agents write.

- flat: ``<think>…</think>{"action": "buy", "market": "m1", "amount": 50}``
- Babylon's agents: ``{"action": "trade", "trade": {"action": "buy_yes", "market": "m1", …}}``
- Babylon's NPCs: ``<decisions><decision><action>buy_yes</action>…</decision></decisions>``
"""

import json
import re
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ratoon.core.errors import DataError

Fields = Mapping[str, Any]

_NEEDS = {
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
    "create_post": {"action": "post"},
    "dm": {"action": "send_dm"},
    "analyze": {"action": "research"},
    "send_message": {"action": "send_dm"},
    "create_comment": {"action": "comment"},
    "share_information": {"action": "share_info"},
    "join_group_chat": {"action": "join_group"},
    "reply_chat": {"action": "group_message"},
}
_NPC_ELEMENTS = ("action", "ticker", "marketId", "positionId", "amount", "reasoning")
_OBJECT_START = re.compile(r'\{\s*"')
_FENCE = re.compile(r"```\w*")
_LARGEST = 1e100


@dataclass(frozen=True)
class Decision:
    """A known action with all the fields that it needs."""

    action: str
    """One name for all spellings: ``open_short`` is ``open_perp`` with the side ``short``."""
    target: str | None = None
    """The market, ticker, position, recipient or group, or the text of a post."""
    amount: float | None = None
    side: str | None = None
    """yes, no, long or short."""
    leverage: float | None = None
    content: str | None = None
    """What is said to a recipient or a group."""


@dataclass(frozen=True)
class ParsedReply:
    """A reply taken apart. It has either decisions or a fault."""

    decisions: tuple[Decision, ...] = ()
    fault: str | None = None
    """Why nothing can be carried out."""
    reasoning: str = ""
    """The think block, or else the reasons given with the actions."""
    readable: bool = False
    """Whether it is in one of the dialects, though perhaps with a wrong action or field."""
    tidy: bool = False
    """Whether it holds nothing but a think block, the actions and a code fence around them."""


def parse_reply(reply: str) -> ParsedReply:
    """Read any text. An action inside the think block is only a thought, and does not count."""
    head, closed, body = reply.partition("</think>") if "</think>" in reply else ("", "", reply)
    before, opened, thinking = head.partition("<think>") if "<think>" in head else ("", "", head)
    parsed = ParsedReply(reasoning=thinking.strip())
    try:
        if "<think>" in thinking + body or "</think>" in body:
            raise DataError("the think block is repeated or never closed")
        entries, around = _read_xml(body) if "<decisions>" in body else _read_json(body)
        reasons = [entry.get("reasoning") or entry.get("reason") for entry in entries]
        parsed = ParsedReply(
            reasoning=parsed.reasoning or " ".join(r for r in reasons if isinstance(r, str)),
            readable=True,
            tidy=bool(opened) == bool(closed) and not _FENCE.sub("", before + around).strip(),
        )
        return replace(parsed, decisions=tuple(map(_decision, entries)))
    except DataError as error:
        return replace(parsed, fault=str(error))


def as_number(value: object) -> float | None:
    """A JSON number as a float. Not text, a boolean, NaN, or one so large that sums overflow."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return float(value) if abs(value) <= _LARGEST else None
    return None


def _read_json(body: str) -> tuple[list[Fields], str]:
    """The action's fields under their flat names, and the text around it."""
    if not (start := _OBJECT_START.search(body)):
        raise DataError("there is no action")
    try:
        fields, end = json.JSONDecoder().raw_decode(body, start.start())
    except (RecursionError, ValueError):
        raise DataError("the action is not valid JSON") from None
    if _OBJECT_START.search(body, end):
        raise DataError("there is more than one JSON object")
    if _word(fields.get("action")) == "trade" and isinstance(trade := fields.get("trade"), dict):
        market = trade.get("market")
        fields |= {"action": None, "ticker": market, "size": trade.get("amount")} | trade
    position = fields.get("positionId") or fields.get("ticker") or fields.get("market")
    return [{"position": position} | fields], body[: start.start()] + body[end:]


def _read_xml(body: str) -> tuple[list[Fields], str]:
    """Models leave & and < unescaped in their reasons, so an XML parser would refuse too much."""
    before, _, rest = body.partition("<decisions>")
    inside, closed, after = rest.partition("</decisions>")
    blocks = inside.split("<decision>")[1:]
    if not (closed and blocks and all("</decision>" in block for block in blocks)):
        raise DataError("<decisions> must be closed, and hold closed <decision> elements")
    return [_npc_fields(block) for block in blocks], before + after


def _npc_fields(block: str) -> Fields:
    fields: dict[str, Any] = {}
    for name in _NPC_ELEMENTS:
        text, closed, _ = block.partition(f"<{name}>")[2].partition(f"</{name}>")
        if closed and _word(text) not in ("", "null"):
            fields[name] = text.strip()
    with suppress(KeyError, ValueError):
        fields["amount"] = fields["size"] = float(fields["amount"])
    position = fields.get("positionId") or fields.get("ticker") or fields.get("marketId")
    return fields | {"market": fields.get("marketId"), "position": position}


def _decision(fields: Fields) -> Decision:
    name = _word(fields.get("action"))
    fields = {**fields, "action": name, **_SPELLINGS.get(name, {})}
    if (action := fields["action"]) not in _NEEDS:
        raise DataError(f"{reprlib.repr(name)} is not a known action", field="action")
    target, amount = _NEEDS[action]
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
    elif action == "research" and _word(fields.get("market")):
        target = "market"
    elif target in ("recipient", "group"):
        said = [fields[name].strip() for name in ("content", "message") if _word(fields.get(name))]
        content = said[0] if said else None
    return Decision(
        action,
        target=_text(fields, target) if target else None,
        amount=_positive(fields, amount) if amount else None,
        side=side,
        leverage=leverage,
        content=content,
    )


def _word(value: object) -> str:
    return value.strip().lower() if isinstance(value, str) else ""


def _text(fields: Fields, name: str) -> str:
    value = fields.get(name)
    if not (_word(value) or type(value) is int):
        raise DataError("must be text, and not empty", field=name)
    return str(value).strip()


def _positive(fields: Fields, name: str) -> float:
    if (number := as_number(fields.get(name))) is None or number <= 0:
        raise DataError("must be a number above 0", field=name)
    return number


def _choice(fields: Fields, name: str, choices: tuple[str, ...]) -> str:
    if (word := _word(fields.get(name))) not in choices:
        raise DataError(f"must be {' or '.join(choices)}", field=name)
    return word
