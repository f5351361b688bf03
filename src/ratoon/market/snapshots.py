"""Scenarios from a snapshot of a recorded game, or from the markets in a logged trajectory."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic.alias_generators import to_camel

from ratoon.core.actions import as_number
from ratoon.core.errors import DataError
from ratoon.core.observations import Notice, PerpQuote, PredictionQuote
from ratoon.core.trajectories import Trajectory
from ratoon.core.validation import first_fault
from ratoon.market.fate import PRICE_LIMITS
from ratoon.market.pricing import Course, Frame, Perp
from ratoon.market.scenarios import Scenario, Topic, level_of

_MAX_SNAPSHOT_BYTES = 100_000_000
_POSTS_SHOWN = 5
_SNAPSHOT_CAVEAT = "A snapshot holds no true chances, so its expected profit is the realised one."

_Name = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]
Fields = Mapping[str, Any]

_LOG_CAVEAT = "News, outcomes and later prices are simulated, and are not those of the log."
_DEFAULT_PRICES = {"logged": 0.5, "perp": 100.0}


class _Record(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}


class _Question(_Record):
    id: _Name
    question: str
    yes_price: float = Field(ge=0, le=100)
    no_price: float = Field(0.0, ge=0, le=100)
    resolved: bool = False


class _Perp(_Record):
    ticker: _Name
    price: float = Field(ge=1e-12, le=1e12)
    price_change_24h: float = Field(0.0, alias="priceChange24h")
    volume_24h: float = Field(0.0, alias="volume24h")
    funding_rate: float = Field(0.0, ge=-1, le=1)


class _Post(_Record):
    content: str
    author_name: str = "Anonymous"


class _Event(_Record):
    type: str
    data: dict[str, Any] = {}


class _State(_Record):
    prediction_markets: list[_Question] = []
    perpetual_markets: list[_Perp] = []
    posts: list[_Post] = []


class _Tick(_Record):
    state: _State
    events: list[_Event] = []


class _Truth(_Record):
    market_outcomes: dict[str, bool]


class _Snapshot(_Record):
    initial_state: _State
    ticks: list[_Tick] = Field(min_length=1)
    ground_truth: _Truth
    tick_interval: float = Field(8 * 3600, gt=0, le=30 * 24 * 3600)
    """In seconds. A funding rate is for eight hours."""


def read_snapshot(path: str | Path) -> Scenario:
    """Load a recorded game. Agents act on every state but the last, which only closes the perps.

    Raises:
        DataError: With the file and the field at fault.
    """
    snapshot = _load(Path(path))
    try:
        frames = tuple(_frames(snapshot))
    except DataError as error:
        raise DataError(error.problem, str(path), error.field) from None
    return Scenario(
        id=f"snapshot-{Path(path).stem}",
        difficulty="recorded",
        regime="recorded",
        ticks=len(snapshot.ticks),
        caveats=(_SNAPSHOT_CAVEAT,),
        recording=Course(frames, snapshot.ground_truth.market_outcomes),
    )


def _load(path: Path) -> _Snapshot:
    try:
        if path.stat().st_size > _MAX_SNAPSHOT_BYTES:
            raise DataError(f"the file is larger than {_MAX_SNAPSHOT_BYTES:,} bytes", str(path))
        return _Snapshot.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise DataError(f"cannot be read ({error.strerror})", str(path)) from None
    except UnicodeDecodeError:
        raise DataError("the file is not UTF-8 text", str(path)) from None
    except ValidationError as error:
        raise first_fault(error, str(path)) from None


def _frames(snapshot: _Snapshot) -> Iterator[Frame]:
    """Beliefs and drifts are set from hindsight, so expected profit equals realised profit."""
    outcomes = snapshot.ground_truth.market_outcomes
    ticks = [_Tick(state=snapshot.initial_state), *snapshot.ticks]
    quoted = [market for tick in ticks for market in tick.state.prediction_markets]
    highest = max((max(market.yes_price, market.no_price) for market in quoted), default=0.0)
    ended: set[str] = set()
    posted: set[Notice] = set()
    predictions: dict[str, PredictionQuote] = {}
    for number, (tick, following) in enumerate(zip(ticks, [*ticks[1:], ticks[-1]], strict=True)):
        field = f"ticks[{number - 1}].state" if number else "initialState"
        listed = predictions
        _check_names(tick.state, field)
        predictions = _questions(tick.state, highest) if tick is not following else {}
        perps = _perps(tick.state, following.state, snapshot.tick_interval / (8 * 3600))
        if not (number or predictions or perps):
            raise DataError("has no open predictionMarkets and no perpetualMarkets", field=field)
        ended |= listed.keys() - predictions.keys()
        for id in predictions:
            if id not in outcomes:
                raise DataError(f"has no outcome for {id!r}", field="groundTruth.marketOutcomes")
            if id in ended:
                raise DataError(f"the market {id!r} opens again after it resolved", field=field)
        beliefs = {id: math.inf if outcomes[id] else -math.inf for id in predictions}
        posts = [post for post in _posts(tick) if post not in posted]
        posted.update(posts)
        beliefs |= dict.fromkeys(perps, math.inf)
        yield Frame(predictions, perps, beliefs, posts=tuple(posts[-_POSTS_SHOWN:]))


def _check_names(state: _State, field: str) -> None:
    names = [m.id for m in state.prediction_markets] + [p.ticker for p in state.perpetual_markets]
    for name, count in Counter(names).items():
        if count > 1:
            raise DataError(f"two markets are called {name!r}", field=field)


def _questions(state: _State, highest: float) -> dict[str, PredictionQuote]:
    return {
        m.id: PredictionQuote(m.id, m.question, yes_price(m.yes_price, m.no_price or highest))
        for m in state.prediction_markets
        if not m.resolved
    }


def yes_price(yes: float, other: float) -> float:
    """Convert a recorded price to a probability within the simulator's price limits.

    The recorded scale is 0 to 100 if ``yes`` or ``other``, a price on the same scale, is above 1.
    """
    low, high = PRICE_LIMITS
    return min(high, max(low, yes / 100 if max(yes, other) > 1 else yes))


def _perps(state: _State, following: _State, periods: float) -> dict[str, Perp]:
    later = {perp.ticker: perp.price for perp in following.perpetual_markets}
    return {
        perp.ticker: Perp(
            PerpQuote(perp.ticker, perp.price, perp.price_change_24h / 100, perp.volume_24h),
            funding=perp.funding_rate * periods,
            drift=later.get(perp.ticker, perp.price) / perp.price - 1,
        )
        for perp in state.perpetual_markets
    }


def _posts(tick: _Tick) -> list[Notice]:
    posts = [(post.author_name, post.content) for post in tick.state.posts]
    for event in tick.events:
        if event.type == "post:created" and (content := event.data.get("content")):
            posts.append((str(event.data.get("authorName", "Anonymous")), str(content)))
    return [Notice(*post) for post in dict.fromkeys(posts)]


def scenario_like(trajectory: Trajectory, difficulty: str = "easy") -> Scenario:
    """A simulated scenario with a log's first balance and as many markets as the difficulty has.

    Logs hold no true probabilities, so news and outcomes are simulated. Markets are found in the
    steps' state, observations, provider data and actions, and not in the text of prompts.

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
    caveats = [_LOG_CAVEAT]
    if unpriced := [topic.id for topic in kept if not topic.price]:
        caveats.append(f"The log has no price for {', '.join(unpriced)}, so one is assumed.")
    if len(found) > len(kept):
        caveats.append(f"Only {len(kept)} of the log's {len(found)} markets are used.")
    kept = [replace(topic, price=topic.price or _DEFAULT_PRICES[topic.kind]) for topic in kept]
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
    """Each market at its first quoted price, then those without a quote at a price of 0."""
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
