"""What the bridge protocol sends, and how its terms and units map to Ratoon's.

Prediction prices run from 0 to 100, changes are percent, and amounts are money.
"""

import reprlib
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from ratoon.core.actions import Decision, as_number
from ratoon.core.errors import DataError
from ratoon.core.observations import Holding, Notice, Observation, PerpQuote, PredictionQuote
from ratoon.core.task import Split
from ratoon.core.validation import first_fault

DEFAULT_PORT = 3001
TOKEN_VARIABLE = "SIMULATION_BRIDGE_TOKEN"

SEEDS: dict[Split, range] = {
    "train": range(1_000_000_000),
    "validation": range(1_000_000_000, 1_500_000_000),
    "test": range(1_500_000_000, 2_000_000_000),
}
"""The seeds of each split's worlds. Babylon's servers keep only 31 bits of a seed."""

Number = Annotated[float, Field(ge=-1e15, le=1e15)]
Size = Annotated[Number, Field(ge=0)]
Price = Annotated[float, Field(ge=0, le=100)]
Name = Annotated[str, Field(min_length=1, max_length=200)]
Short = Annotated[str, Field(max_length=500)]
Id = Annotated[str, Field(max_length=200, strict=False, coerce_numbers_to_str=True)]

MESSAGE_TYPES = {
    "send_dm": "send_message",
    "share_info": "share_information",
    "group_message": "group_message",
}
"""The actions besides trades that the protocol has a name for."""

_CENT = 0.01


class Wire(BaseModel):
    """A protocol message. Text is never coerced to a number, and unknown fields are ignored."""

    model_config = ConfigDict(
        alias_generator=to_camel, validate_by_name=True, strict=True, allow_inf_nan=False
    )

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True, exclude_none=True)


class Health(Wire):
    status: Literal["ok", "healthy"]
    initialized: bool
    tick_number: int = Field(validation_alias=AliasChoices("tickNumber", "tickCount"))
    npc_count: int
    server_epoch: str | int | None = None
    engine: str | None = None
    seed: int | None = None
    """Only ``ratoon bridge`` sends ``engine`` and ``seed``."""


class Initialized(Wire):
    status: Literal["initialized"]
    npc_ids: list[Name]
    archetypes: dict[str, str]
    seed: int | None = None


class Perp(Wire):
    ticker: Name
    current_price: Size
    change_percent: Number = Field(alias="changePercent24h")
    volume: Size = Field(0.0, alias="volume24h")


class Prediction(Wire):
    id: Id
    question: str = Field(validation_alias=AliasChoices("question", "title"))
    yes_price: Price
    no_price: Price


class Markets(Wire):
    perp_markets: list[Perp]
    prediction_markets: list[Prediction]


class Position(Wire):
    id: Id
    ticker: str | None = None
    market_id: Id | None = None
    side: str
    size: Size
    unrealized_pnl: Number = Field(alias="unrealizedPnL")


class News(Wire):
    content: str
    source: str = Field(validation_alias=AliasChoices("source", "from"))


class Relationship(Wire):
    actor_id: str


class Social(Wire):
    relationships: list[Relationship] = []
    group_chats: list[str] = []
    recent_messages: list[News | str] = []
    recent_posts: list[News] = []
    reputation: Number | None = None
    """Only ``ratoon bridge`` sends ``recent_posts`` and ``reputation``."""


class View(Wire):
    """What the protocol calls a scenario."""

    npc_id: str
    balance: Number
    market_state: Markets
    positions: list[Position]
    recent_news: list[News] = []
    social_context: Social = Social()
    ticks_left: Annotated[int, Field(ge=1)] | None = None
    max_stake: Size | None = None
    """Only ``ratoon bridge`` sends ``ticks_left`` and ``max_stake``."""


class Order(Wire):
    """What the protocol calls an action."""

    type: Name
    ticker: Short | None = None
    market_id: Id | None = None
    position_id: Id | None = None
    amount: Number | None = None
    side: Short | None = None
    """The side of a trade, or the recipient of a message."""
    target: Short | None = None
    leverage: Number | None = None
    content: Short | None = None
    """Only ``ratoon bridge`` defines ``target``, ``leverage`` and ``content``."""


class Executed(Wire):
    success: bool
    new_balance: Number
    error: str | None = None


class Ticked(Wire):
    tick_number: int


def as_observation(view: View, tick: int) -> Observation:
    """An NPC's view, with prices from 0 to 1 and changes as fractions."""
    markets, social = view.market_state, view.social_context
    return Observation(
        balance=view.balance,
        tick=tick,
        ticks_left=view.ticks_left,
        max_stake=view.max_stake,
        predictions=tuple(map(_quote, markets.prediction_markets)),
        perps=tuple(
            PerpQuote(perp.ticker, perp.current_price, perp.change_percent / 100, perp.volume)
            for perp in markets.perp_markets
        ),
        holdings=tuple(
            Holding(p.id, p.ticker or p.market_id or p.id, p.side.lower(), p.size, p.unrealized_pnl)
            for p in view.positions
        ),
        news=tuple(map(_notice, view.recent_news)),
        posts=tuple(map(_notice, social.recent_posts)),
        messages=tuple(map(_notice, social.recent_messages)),
        contacts=tuple(person.actor_id for person in social.relationships),
        groups=tuple(social.group_chats),
        reputation=social.reputation,
    )


def as_order(decision: Decision, seen: Observation, to_ratoon: bool) -> Order:
    """The order for a decision. Babylon's servers check little, so it is checked here.

    Raises:
        DataError: Why it cannot be sent, in words for the agent.
    """
    try:
        if decision.action in ("buy", "open_perp"):
            return _opening(decision, seen, to_ratoon)
        if decision.action in ("sell", "close_perp", "close_position"):
            return _closing(decision, seen)
        if kind := MESSAGE_TYPES.get(decision.action):
            return Order(type=kind, side=decision.target, content=decision.content)
        if not to_ratoon:
            raise DataError(f"this market has no action {reprlib.repr(decision.action)}")
        return Order(
            type=decision.action,
            target=decision.target,
            amount=decision.amount,
            side=decision.side,
            content=decision.content,
        )
    except ValidationError as error:
        raise first_fault(error) from None


def _quote(market: Prediction) -> PredictionQuote:
    """Detect the price scale: placeholder markets of Babylon's earlier server sum to 1, not 100."""
    whole = 1 if abs(market.yes_price + market.no_price - 1) < 0.5 else 100
    return PredictionQuote(market.id, market.question, min(market.yes_price / whole, 1.0))


def _notice(news: News | str) -> Notice:
    return Notice("someone", news) if isinstance(news, str) else Notice(news.source, news.content)


def _opening(decision: Decision, seen: Observation, to_ratoon: bool) -> Order:
    name, side = decision.target, decision.side or "yes"
    amount = _amount(decision, seen.balance, "your balance")
    if decision.action == "buy":
        if name in [market.id for market in seen.predictions] and side in ("yes", "no"):
            return Order(type=f"buy_{side}", market_id=name, amount=amount, side=side)
    elif name in [perp.ticker for perp in seen.perps] and side in ("long", "short"):
        if decision.leverage not in (None, 1) and not to_ratoon:
            raise DataError("this market offers no choice of leverage")
        leverage = decision.leverage if to_ratoon else None
        return Order(type=f"open_{side}", ticker=name, amount=amount, side=side, leverage=leverage)
    raise DataError(f"there is no market {reprlib.repr(name)} with a side {reprlib.repr(side)}")


def _closing(decision: Decision, seen: Observation) -> Order:
    sides = {"sell": (decision.side or "yes",), "close_perp": ("long", "short")}
    found = [
        held
        for held in seen.holdings
        if decision.target in (held.id, held.market)
        and held.side in sides.get(decision.action, (held.side,))
    ]
    if not found:
        raise DataError(f"you hold no position {reprlib.repr(decision.target)}")
    if found[1:]:
        raise DataError(f"say which position: {' or '.join(held.id for held in found)}")
    (held,), amount = found, found[0].size
    if decision.action != "close_position":
        amount = min(_amount(decision, held.size + _CENT / 2, "your position"), held.size)
    if held.side in ("long", "short"):
        return Order(type="close_position", ticker=held.market, position_id=held.id, amount=amount)
    return Order(
        type=f"sell_{held.side}", market_id=held.market, position_id=held.id, amount=amount
    )


def _amount(decision: Decision, most: float, limit: str) -> float:
    if (amount := as_number(decision.amount)) is None or amount <= 0:
        raise DataError("the amount must be a number above 0")
    if amount > most:
        raise DataError(f"{amount:g} is more than {limit} of {most:.2f}")
    return amount
