"""Roles in a market game, each with its own idea of a good episode."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from ratoon.core.errors import ConfigError
from ratoon.core.trajectories import archetype_name

_BUILT_IN = Path(__file__).with_name("archetypes.toml")
_USUALLY_LOW = {"max_drawdown", "largest_loss"}


@dataclass(frozen=True)
class Priority:
    """A name from `behaviour_metrics`, and the way in which a role wants it to go."""

    metric: str
    lower_is_better: bool = False


@dataclass(frozen=True, kw_only=True)
class Archetype:
    """A role, as a judge and the composite reward see it."""

    name: str
    rubric: str
    """What a judge is told to look for."""
    weights: Mapping[str, float]
    """The weights of pnl, format, reasoning and behaviour. Only their proportions matter."""
    priorities: tuple[Priority, ...]
    """The most important first."""
    risk_penalty: float
    """How much is subtracted from the reward at the highest risk score."""
    loss_weight: float
    """How much a loss of money counts, from 0 to 1."""

    @property
    def hash(self) -> str:
        """Changes with anything that could change a score."""
        text = json.dumps(asdict(self), sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]


class UnknownArchetypeError(ConfigError, KeyError):
    """No archetype has this name."""

    __str__ = Exception.__str__


class Archetypes(Mapping[str, Archetype]):
    """Archetypes by name, in any case and with - or _. A blank name is the default's."""

    def __init__(self, archetypes: Iterable[Archetype]) -> None:
        self._by_name = {archetype.name: archetype for archetype in archetypes}

    def __getitem__(self, name: str) -> Archetype:
        if found := self._by_name.get(_plain(name)):
            return found
        raise UnknownArchetypeError(f"There is no archetype {name!r}. Use {', '.join(self)}.")

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)


def load_archetypes(path: Path | None = None) -> Archetypes:
    """The built-in archetypes, or those of a TOML file or of ElizaOS's ``rubrics.json``.

    What an entry leaves out comes from its built-in namesake, or else from the built-in default.

    Raises:
        ConfigError: The file cannot be read, or something in it is wrong.
    """
    if path is None:
        return _built_in()
    known = _built_in()
    entries: dict[str, dict[str, Any]] = {"default": {}} | _read(Path(path))
    return Archetypes(
        _archetype(name, entry, known.get(name, known["default"]))
        for name, entry in entries.items()
    )


@cache
def _built_in() -> Archetypes:
    blank = Archetype(
        name="", rubric="", weights={}, priorities=(), risk_penalty=0.15, loss_weight=1.0
    )
    return Archetypes(_archetype(name, entry, blank) for name, entry in _read(_BUILT_IN).items())


def _read(path: Path) -> dict[str, dict[str, Any]]:
    from ratoon.rewards.archetype_files import read_entries  # pydantic is slow to import

    entries = read_entries(path)
    named = {_plain(name): entry.model_dump(exclude_none=True) for name, entry in entries.items()}
    if len(named) < len(entries):
        raise ConfigError(f"{path} gives an archetype twice, in different spellings.")
    return named


def _plain(name: str) -> str:
    return archetype_name(name) or "default"


def _archetype(name: str, entry: dict[str, Any], base: Archetype) -> Archetype:
    if "priorities" in entry:
        entry = entry | {"priorities": tuple(_priority(text, base) for text in entry["priorities"])}
    return replace(base, name=name, **entry)


def _priority(text: str, base: Archetype) -> Priority:
    """A metric without + or - keeps the direction that it has in the base archetype."""
    if text[0] in "+-":
        return Priority(text[1:], lower_is_better=text[0] == "-")
    inherited = (priority for priority in base.priorities if priority.metric == text)
    return next(inherited, Priority(text, lower_is_better=text in _USUALLY_LOW))
