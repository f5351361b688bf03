"""The fields of a logged episode that Ratoon uses, under every name that loggers give them.

These are typed dictionaries because pydantic checks them without running Python for each step.
"""

import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Required

from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasGenerator,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    TypeAdapter,
    with_config,
)
from pydantic.alias_generators import to_snake
from typing_extensions import TypedDict

from ratoon.formats.json_text import parse_json
from ratoon.formats.scores import with_decimal_point

_HOUR_ONLY_OFFSET = re.compile(r":[\d.]+[+-]\d\d$")
_SLASHED_DATE = re.compile(r"^(\d{4})/(\d\d)/")
_SERIAL_DATE = re.compile(r"\s*[2-7]\d{4}([.,]\d+)?\s*")
"""A spreadsheet's day count, 1954 to 2119. As Unix time it would be an unlikely 1 January 1970."""
_SERIAL_EPOCH = datetime(1899, 12, 30, tzinfo=UTC)
_OTHER_NAMES = {
    "steps": ("stepsJson", "steps_json"),
    "metrics": ("metricsJson", "metrics_json"),
    "metadata": ("metadataJson", "metadata_json"),
    "rewardComponents": ("rewardComponentsJson", "reward_components_json"),
    "actionType": ("type",),
    "finalPnL": ("final_pnl", "finalPnl"),
    "agentPnL": ("agent_pnl", "agentPnl"),
}


def spellings(name: str) -> tuple[str, ...]:
    """The names under which a field is logged, starting with Babylon's."""
    return tuple(dict.fromkeys((name, to_snake(name), *_OTHER_NAMES.get(name, ()))))


def babylon_names(names: Iterable[str]) -> dict[str, str]:
    """Babylon's name for each spelling of these fields."""
    return {spelling: name for name in names for spelling in spellings(name)}


def in_utc(time: datetime | None) -> datetime | None:
    """Convert a time to UTC. A time without a zone is taken to be UTC."""
    return time and (time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC))


def _name(value: Any) -> str | None:
    if isinstance(value, bool) or not isinstance(value, str | int | None):
        raise ValueError("must be text")
    return None if value is None else str(value).strip().replace("\0", "\ufffd") or None


def _time(value: Any) -> Any:
    """Convert what pydantic cannot parse: serial dates, 2026/01/31, and PostgreSQL's offset +01."""
    if isinstance(value, str | float) and _SERIAL_DATE.fullmatch(str(value)):
        days = float(str(value).replace(",", "."))
        return _SERIAL_EPOCH + timedelta(seconds=round(days * 86_400))
    if not isinstance(value, str):
        return value
    text = _SLASHED_DATE.sub(r"\1-\2-", value)
    return f"{text}:00" if _HOUR_ONLY_OFFSET.search(text) else text


def unpacked(value: Any) -> Any:
    """Parse a field that holds JSON inside a string."""
    if isinstance(value, str):
        return parse_json(value, mend=True) if value.strip() else None
    return value


Name = Annotated[str | None, BeforeValidator(_name)]
_ZonedTime = Annotated[datetime, Field(gt=datetime(1, 1, 3), lt=datetime(9999, 12, 29))] | None
Time = Annotated[_ZonedTime, BeforeValidator(_time), AfterValidator(in_utc)]
Number = FiniteFloat | None
Amount = Annotated[Number, BeforeValidator(with_decimal_point)]
"""A number that may come from a spreadsheet's cell."""
Object = dict[str, Any] | None
any_spelling = with_config(
    ConfigDict(
        alias_generator=AliasGenerator(validation_alias=lambda name: AliasChoices(*spellings(name)))
    )
)


@any_spelling
class LoggedMessage(TypedDict, total=False):
    role: Required[str]
    content: Any


@any_spelling
class LoggedCall(TypedDict, total=False):
    systemPrompt: str | None
    userPrompt: str | None
    messages: list[LoggedMessage] | None
    tools: list[dict[str, Any]] | Object
    response: str | None
    toolCalls: list[dict[str, Any]] | None
    reasoning: str | None
    purpose: str | None
    model: str | None
    temperature: Number
    actionType: str | None


@any_spelling
class LoggedAction(TypedDict, total=False):
    actionType: Required[str]
    parameters: Object
    success: bool | None
    result: Any
    error: Any
    reasoning: str | None


@any_spelling
class LoggedState(TypedDict, total=False):
    agentBalance: Number
    agentPnL: Number


@any_spelling
class LoggedStep(TypedDict, total=False):
    stepNumber: Annotated[int, Field(ge=0, lt=2**31)] | None
    timestamp: _ZonedTime
    environmentState: LoggedState | None
    llmCalls: list[LoggedCall] | None
    action: LoggedAction | None
    reward: Number


@any_spelling
class Outcome(TypedDict, total=False):
    """Figures that one logger puts at the top, and another in the metrics or reward components."""

    finalPnL: Amount
    finalBalance: Amount
    aiJudgeReward: Amount


@any_spelling
class Marks(TypedDict, total=False):
    """What a trajectory may be used for. The trajectory logger puts these in ``metadata``."""

    isTrainingData: bool | None
    isEvaluation: bool | None


@any_spelling
class LoggedEpisode(Outcome, Marks, total=False):
    trajectoryId: Name
    agentId: Name
    windowId: Name
    scenarioId: Name
    archetype: Name
    startTime: Time
    endTime: Time
    totalReward: Amount
    metrics: Annotated[Object, BeforeValidator(unpacked)]
    metadata: Annotated[Object, BeforeValidator(unpacked)]
    rewardComponents: Annotated[Object, BeforeValidator(unpacked)]


EPISODE = TypeAdapter(LoggedEpisode)
MARKS = TypeAdapter(Marks)
OUTCOME = TypeAdapter(Outcome)
STEPS = TypeAdapter(list[LoggedStep])
CALL = TypeAdapter(LoggedCall)
