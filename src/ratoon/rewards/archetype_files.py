"""Reading archetypes from Ratoon's TOML layout, or from ElizaOS's ``rubrics.json``."""

import difflib
import json
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    StringConstraints,
    TypeAdapter,
    model_validator,
)

from ratoon.core.errors import ConfigError, DataError
from ratoon.core.trajectories import Trajectory
from ratoon.core.validation import validate
from ratoon.rewards.metrics import behaviour_metrics

_METRICS = {
    name.replace("_", ""): name
    for name in behaviour_metrics(Trajectory(id="", agent_id="", window_id="", steps=()))
}


def _metric(text: str) -> str:
    """Normalise a metric's name: ``-trading.maxDrawdown`` becomes ``-max_drawdown``."""
    sign = text[0] if text.startswith(("+", "-")) else ""
    key = text.removeprefix(sign).rpartition(".")[2].strip().replace("_", "").lower()
    if key not in _METRICS:
        [near] = difflib.get_close_matches(key, _METRICS, n=1, cutoff=0)
        raise ValueError(f"{text!r} is not a metric; the nearest is {_METRICS[near]}")
    return sign + _METRICS[key]


_Rubric = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_Priorities = list[Annotated[str, AfterValidator(_metric)]]
_Weight = Annotated[float, Field(ge=0, le=1e6)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class _Weights(_Table):
    pnl: _Weight
    format: _Weight
    reasoning: _Weight
    behaviour: _Weight

    @model_validator(mode="after")
    def _not_all_zero(self) -> Self:
        if not any(self.model_dump().values()):
            raise ValueError("one weight must be above 0")
        return self


class Entry(_Table):
    """What a file says of one archetype."""

    rubric: _Rubric | None = None
    weights: _Weights | None = None
    priorities: _Priorities | None = None
    risk_penalty: _Weight | None = None
    loss_weight: Annotated[float, Field(ge=0, le=1)] | None = None


class _RatoonFile(_Table):
    version: Literal[1]
    preamble: str = ""
    archetypes: dict[str, Entry]

    def entries(self) -> dict[str, Entry]:
        for entry in self.archetypes.values():
            entry.rubric = entry.rubric and f"{self.preamble.strip()}\n\n{entry.rubric}".strip()
        return self.archetypes


class _ElizaDefaults(BaseModel):
    rubric: _Rubric | None = None
    priorities: _Priorities | None = Field(None, alias="priorityMetrics")


class _ElizaFile(BaseModel):
    rubrics: dict[str, _Rubric]
    priorities: dict[str, _Priorities] = Field({}, alias="priorityMetrics")
    defaults: _ElizaDefaults | None = None

    def entries(self) -> dict[str, Entry]:
        entries = {
            name: Entry(rubric=self.rubrics.get(name), priorities=self.priorities.get(name))
            for name in self.rubrics | self.priorities
        }
        return ({"default": Entry(**vars(self.defaults))} if self.defaults else {}) | entries


def read_entries(path: Path) -> dict[str, Entry]:
    """A file's checked entries, by name."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        return _entries(json.loads(text) if text.lstrip().startswith("{") else tomllib.loads(text))
    except OSError as error:
        raise ConfigError(f"Cannot read the archetypes {path}: {error.strerror}.") from error
    except DataError as error:
        raise ConfigError(f"{path}: {error}") from error
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid TOML or JSON in UTF-8: {error}") from error


def _entries(content: Any) -> dict[str, Entry]:
    if isinstance(content, dict) and "rubrics" in content:
        return validate(TypeAdapter(_ElizaFile), content).entries()
    return validate(TypeAdapter(_RatoonFile), content).entries()
