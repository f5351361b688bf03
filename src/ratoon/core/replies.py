"""What a market agent's reply asks for, in any of the five dialects that agents write.

- flat: ``<think>…</think>{"action": "buy", "market": "m1", "amount": 50}``
- Babylon's agents: ``{"thought": "…", "action": "TRADE", "parameters": {…}, "isFinish": false}``
- Babylon's traders: ``{"action": "trade", "trade": {"action": "buy_yes", "market": "m1", …}}``
- Babylon's NPCs: ``<decisions><decision><action>buy_yes</action>…</decision></decisions>``
- TOON, as ElizaOS 2 asks for: any of the JSON objects, with a ``key: value`` on each line
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ratoon.core.actions import Decision, Fields, read_babylon_decision, read_decision, word
from ratoon.core.errors import DataError

_NPC_ELEMENTS = ("action", "ticker", "marketId", "positionId", "amount", "reasoning")
_OBJECT_START = re.compile(r'\{\s*"')
_TOON_LINE = re.compile(r"( *)(\w+):(?: +(.*))?")
_FENCE = re.compile(r"```\w*")


@dataclass(frozen=True)
class ParsedReply:
    """A parsed reply, which has either decisions or a fault."""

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
        entries, around = _read_xml(body) if "<decisions>" in body else _read_object(body)
        reasons = [e.get("thought") or e.get("reasoning") or e.get("reason") for e in entries]
        parsed = ParsedReply(
            reasoning=parsed.reasoning or " ".join(r for r in reasons if isinstance(r, str)),
            readable=True,
            tidy=bool(opened) == bool(closed) and not _FENCE.sub("", before + around).strip(),
        )
        return replace(parsed, decisions=tuple(map(_decision, entries)))
    except DataError as error:
        return replace(parsed, fault=str(error))


def _decision(fields: Fields) -> Decision:
    is_babylons = "isFinish" in fields or ("parameters" in fields and "action" in fields)
    return read_babylon_decision(fields) if is_babylons else read_decision(fields)


def _read_object(body: str) -> tuple[list[Fields], str]:
    """The action's fields under their flat names, and the text around it."""
    fields, around = (toon, "") if (toon := _read_toon(body)) else _read_json(body)
    if word(fields.get("action")) == "trade" and isinstance(trade := fields.get("trade"), dict):
        market = trade.get("market")
        fields |= {"action": None, "ticker": market, "size": trade.get("amount")} | trade
    position = fields.get("positionId") or fields.get("ticker") or fields.get("market")
    return [{"position": position} | fields], around


def _read_toon(body: str) -> dict[str, Any] | None:
    """The fields, if the whole text is TOON that names an action. Indented lines are nested."""
    fields: dict[str, Any] = {}
    holders = [(-1, fields)]
    for line in filter(str.strip, _FENCE.sub("", body).strip().split("\n")):
        if not (found := _TOON_LINE.fullmatch(line.rstrip())):
            return None
        indent, key, text = len(found[1]), found[2], found[3]
        while holders[-1][0] >= indent:
            holders.pop()
        if key in (holder := holders[-1][1]):
            return None
        holder[key] = {} if text is None else _toon_value(text)
        if text is None:
            holders.append((indent, holder[key]))
    return fields if word(fields.get("action")) else None


def _toon_value(text: str) -> Any:
    """Numbers, truth values and quoted text are written as in JSON, and other text is bare."""
    try:
        return json.loads(text)
    except (RecursionError, ValueError):
        return text


def _read_json(body: str) -> tuple[dict[str, Any], str]:
    if not (start := _OBJECT_START.search(body)):
        raise DataError("there is no action")
    try:
        fields, end = json.JSONDecoder().raw_decode(body, start.start())
    except (RecursionError, ValueError):
        raise DataError("the action is not valid JSON") from None
    if _OBJECT_START.search(body, end):
        raise DataError("there is more than one JSON object")
    return fields, body[: start.start()] + body[end:]


def _read_xml(body: str) -> tuple[list[Fields], str]:
    """Parse by hand, since models leave & and < unescaped, which an XML parser would refuse."""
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
        if closed and word(text) not in ("", "null"):
            fields[name] = text.strip()
    with suppress(KeyError, ValueError):
        fields["amount"] = fields["size"] = float(fields["amount"])
    position = fields.get("positionId") or fields.get("ticker") or fields.get("marketId")
    return fields | {"market": fields.get("marketId"), "position": position}
