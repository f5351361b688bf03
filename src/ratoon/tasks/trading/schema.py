"""The replies that an observation leaves open, as a JSON schema."""

from collections.abc import Iterable, Iterator
from typing import Any

from ratoon.core.observations import Observation
from ratoon.tasks.trading.prompt import plain_number

Schema = dict[str, Any]

STAKES = (0.1, 0.25, 0.5, 1.0)
"""The shares of the stake limit that an order may have."""


def reply_schema(observation: Observation) -> Schema:
    """One object for each action that is open, with its keys in the order of `reply_text`."""
    return {"anyOf": list(_actions(observation))}


def _actions(seen: Observation) -> Iterator[Schema]:
    limit = seen.max_stake or seen.balance
    stakes = _one_of(plain_number(round(share * limit, 2)) for share in STAKES)
    if seen.predictions:
        markets = _one_of(market.id for market in seen.predictions)
        yield _action("buy", market=markets, side=_one_of(["yes", "no"]), amount=stakes)
    if seen.perps:
        tickers = _one_of(perp.ticker for perp in seen.perps)
        yield _action("open_perp", ticker=tickers, direction=_one_of(["long", "short"]), size=stakes)
    if seen.holdings:
        yield _action("close_position", positionId=_one_of(held.id for held in seen.holdings))
    yield _action("wait")


def _action(name: str, **fields: Schema) -> Schema:
    return {
        "type": "object",
        "properties": {"action": {"const": name}, **fields},
        "required": ["action", *fields],
        "additionalProperties": False,
    }


def _one_of(values: Iterable[object]) -> Schema:
    return {"enum": list(dict.fromkeys(values))}
