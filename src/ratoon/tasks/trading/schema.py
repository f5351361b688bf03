"""The replies that an observation leaves open, as a JSON schema."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ratoon.core.observations import Observation
from ratoon.market.agents import LEVERAGES, STAKES
from ratoon.tasks.trading.prompt import WITH_A_MESSAGE, plain_number

Schema = dict[str, Any]

_SHORT_TEXT = {"type": "string", "pattern": "^[A-Za-z][A-Za-z0-9 ,.!?']{0,39}$"}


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
