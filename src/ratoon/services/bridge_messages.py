"""What the bridge protocol sends, in the spellings of both of Babylon's servers.

Prediction prices run from 0 to 100, changes are percent, and amounts are money.
"""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from ratoon.core.task import Split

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


class Wire(BaseModel):
    """Text is never taken for a number, and unknown fields are passed over."""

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
    """These two are Ratoon's."""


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
    """These two are Ratoon's."""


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
    """These two are Ratoon's."""


class Order(Wire):
    """What the protocol calls an action."""

    type: Name
    ticker: Short | None = None
    market_id: Id | None = None
    position_id: Id | None = None
    amount: Number | None = None
    side: Short | None = None
    """Or the recipient of a message."""
    target: Short | None = None
    leverage: Number | None = None
    content: Short | None = None
    """These three are Ratoon's."""


class Executed(Wire):
    success: bool
    new_balance: Number
    error: str | None = None


class Ticked(Wire):
    tick_number: int
