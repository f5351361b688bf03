"""A scenario with the markets and the balance that a trajectory records.

Logs do not say how far their news could be trusted or what a market's true chances were, and often
not how it ended. So only the setting is taken from them, and the scenario's caveats say so.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ratoon.core.actions import as_number
from ratoon.core.errors import DataError
from ratoon.core.trajectories import Trajectory
from ratoon.market.scenarios import Scenario, Topic, level_of
from ratoon.market.snapshots import yes_price

Fields = Mapping[str, Any]

_SIMULATED = "News, outcomes and later prices are simulated, and are not those of the log."
_UNKNOWN_PRICES = {"logged": 0.5, "perp": 100.0}


def scenario_like(trajectory: Trajectory, difficulty: str = "easy") -> Scenario:
    """The log's first balance and first markets, as many as the difficulty has room for.

    Markets are found in the steps' state, observations, provider data and actions, and not in the
    text of prompts.

    Raises:
        DataError: If it records no balance, or no market that the difficulty can use.
    """
    level, origin = level_of(difficulty), f"trajectory {trajectory.id}"
    balances = (as_number(step.state.get("agentBalance")) for step in trajectory.steps)
    if (balance := next((b for b in balances if b is not None), 0.0)) < 1:
        raise DataError("no step records a first balance of 1 or more", origin, "agentBalance")
    found = _markets(trajectory)
    kept = [topic for topic in found if topic.kind == "logged"][: level.questions]
    kept += [topic for topic in found if topic.kind == "perp"][: level.perps]
    if not kept:
        raise DataError(f"no step records a market that suits {difficulty} scenarios", origin)
    caveats = [_SIMULATED]
    if unpriced := [topic.id for topic in kept if not topic.price]:
        caveats.append(f"The log has no price for {', '.join(unpriced)}, so one is assumed.")
    if len(found) > len(kept):
        caveats.append(f"Only {len(kept)} of the log's {len(found)} markets are used.")
    kept = [replace(topic, price=topic.price or _UNKNOWN_PRICES[topic.kind]) for topic in kept]
    return Scenario(
        id=f"{difficulty}-log-{trajectory.id}",
        difficulty=difficulty,
        regime="calm",
        ticks=level.ticks,
        balance=balance,
        max_stake=round(balance / 10, 2),
        caveats=tuple(caveats),
        questions=tuple(topic for topic in kept if topic.kind == "logged"),
        perps=tuple(topic for topic in kept if topic.kind == "perp"),
    )


def _markets(trajectory: Trajectory) -> list[Topic]:
    """Each as it was first quoted, and then those that were only named, with a price of 0."""
    sources = [[s.state, s.extra, s.action and s.action.parameters] for s in trajectory.steps]
    topics = [topic for fields in _objects(sources) if (topic := _topic(fields))]
    first: dict[str, Topic] = {}
    for topic in sorted(topics, key=lambda topic: not topic.price):
        first.setdefault(topic.id, topic)
    return [*first.values()]


def _topic(fields: Fields) -> Topic | None:
    if ticker := _text(fields, "ticker"):
        price = _number(fields, "price", "currentPrice") or 0.0
        return Topic("perp", ticker, ticker, price=price if 1e-12 <= price <= 1e12 else 0.0)
    yes = _number(fields, "yesPrice", "yes_price")
    if not (id := _text(fields, "marketId", "market_id", "market", *(["id"] if yes else []))):
        return None
    price = yes_price(yes, _number(fields, "noPrice", "no_price") or 0.0) if yes else 0.0
    question = _text(fields, "question", "title") or f"Will {id} resolve YES?"
    return Topic("logged", f"YES on {id}", id, question, price)


def _objects(value: object) -> Iterator[Fields]:
    """Every object at any depth, in the order of the file."""
    stack = [value]
    while stack:
        if isinstance(item := stack.pop(), Mapping):
            yield item
            stack += reversed([*item.values()])
        elif isinstance(item, list | tuple):
            stack += reversed(item)


def _text(fields: Fields, *names: str) -> str:
    values = (fields.get(name) for name in names)
    return next((str(v).strip() for v in values if isinstance(v, str) or type(v) is int), "")


def _number(fields: Fields, *names: str) -> float | None:
    return next((n for name in names if (n := as_number(fields.get(name))) and n > 0), None)
