"""How settings are declared, read and saved.

A setting is a field of a `Settings` class, and has the same name as a flag, as a key of a TOML
file, as a Python argument and where it is used. The text under the field is its help. All else
that is true of it is a mark in its annotation.

A command reads its settings once, with `Settings.read`. Defaults that depend on the task or the
hardware are filled in later by `Settings.with_defaults`, and each part of Ratoon takes its own
settings with `Settings.part`.
"""

import difflib
import inspect
import logging
import os
import re
import tomllib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeVar, cast

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    create_model,
)

from ratoon.core.errors import ConfigError, hide_passwords

logger = logging.getLogger(__name__)

Config = TypeVar("Config", bound="Settings")
Marking = TypeVar("Marking")

_NO_FLAG = " A word with no flag before it is taken for a config. Data goes after --data."
_SECRET_PARAMETER = re.compile("password|secret|key=|token=", re.IGNORECASE)


def _ascending(ends: tuple[float, float]) -> tuple[float, float]:
    if ends[0] >= ends[1]:
        raise ValueError("give the least and then the most, such as 0 1")
    return ends


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) or not isinstance(value, Iterable) else value


Count = Annotated[int, Field(ge=1)]
CountOrZero = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Port = Annotated[int, Field(ge=1, lt=2**16)]
Ends = Annotated[tuple[float, float], AfterValidator(_ascending)]
Repeatable = BeforeValidator(_listed)
"""Lets a tuple setting also take a single value."""


class Mark(Enum):
    """What is true of a setting, as in ``Annotated[str | None, Mark.SECRET]``."""

    SECRET = auto()
    """It is a URL that may hold a password, which is never shown or saved."""
    MAY_CHANGE = auto()
    """A resumed run may give it another value."""
    TRAINING = auto()
    """It is a task's setting that only the commands which train take."""
    POLICY = auto()
    """It describes the model under test, so a saved suite does not fix it."""
    ENGINE = auto()
    """It matters only where the model runs in this process."""
    MAY_MOVE = auto()
    """A saved suite stores this setting, but allows an override, such as for a moved file."""
    NEW_ADAPTER = auto()
    """It applies only to a new adapter. An existing adapter keeps its own shape."""


@dataclass(frozen=True)
class Needs:
    """Marks a setting that is refused without another one."""

    other: str


@dataclass(frozen=True)
class NotTaken:
    """Marks an inherited setting that this command refuses, and leaves out of its help."""

    reason: str


@dataclass(frozen=True)
class Unused:
    """Marks a setting that has no effect on some runs, which then warn of it."""

    reason: str
    """Completes "No effect ...". It may hold other settings' names in braces."""
    when: Callable[[Any], object]


@dataclass(frozen=True)
class YieldsTo:
    """Marks a setting that is dropped when a higher-priority layer sets any of ``others``."""

    others: tuple[str, ...]


@dataclass(frozen=True)
class SavedDefault:
    """Marks a default that a release had. Its runs all saved it, so it is only warned of."""

    value: object


@dataclass(frozen=True)
class Limits:
    """The settings that a backend, server or task supports with only one value."""

    name: str
    fixed: Mapping[str, Any]
    """``None`` is the value of a setting that must be left out."""


class Settings(BaseModel):
    """A subject's settings. The first line of a subclass's docstring is their heading in help."""

    PARTS: ClassVar[tuple[type["Settings"], ...]] = ()
    """The classes whose fields `extended_by` added."""
    LISTED_FIRST: ClassVar[bool] = False

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @classmethod
    def read(cls, settings: Mapping[str, Any], file: str | Path | None = None) -> Self:
        """Check a command's arguments, which override those in its TOML file."""
        config = cls.checked(cls.overlay(cls.read_toml(Path(file)) if file else {}, settings))
        for name, mark in cls.marks(NotTaken):
            config.refuse(mark.reason, name)
        return config

    @classmethod
    def checked(cls, settings: Mapping[str, Any], origin: Path | None = None) -> Self:
        """Validate settings. Each wrong one is named as a key of ``origin``, or else as a flag."""
        try:
            return cls.model_validate(settings)
        except ValidationError as error:
            faults = error.errors()
            # A list whose items are all wrong is also reported as too short.
            with_items = {fault["loc"][:1] for fault in faults if len(fault["loc"]) > 1}
            problems = (cls._explain(f, origin) for f in faults if f["loc"] not in with_items)
            raise ConfigError("\n".join(problems)) from None

    @classmethod
    def read_toml(cls, path: Path) -> dict[str, Any]:
        """The settings in a config file, whose keys may be spelled like flags."""
        hint = "" if path.suffix == ".toml" else _NO_FLAG
        try:
            table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise ConfigError(f"Cannot read the config {path}: {error.strerror}.{hint}") from error
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{path} is not valid TOML in UTF-8: {error}.{hint}") from error
        settings = {name.replace("-", "_"): value for name, value in table.items()}
        if len(settings) < len(table):
            raise ConfigError(f"{path} gives a setting twice, with - and with _ in its name.")
        cls.checked(settings, path)
        return settings

    @classmethod
    def overlay(cls, *layers: Mapping[str, Any]) -> dict[str, Any]:
        """Merge layers of settings. Later layers win, and ``None`` values are ignored."""
        merged: dict[str, Any] = {}
        for layer in layers:
            said = {name: value for name, value in layer.items() if value is not None}
            dropped = cls.yielding_to(*said)
            merged = {name: value for name, value in merged.items() if name not in dropped} | said
        return merged

    @classmethod
    def marked(cls, mark: Mark) -> set[str]:
        return {name for name, found in cls.marks(Mark) if found is mark}

    @classmethod
    def marks(cls, kind: type[Marking]) -> Iterator[tuple[str, Marking]]:
        """Each (setting name, mark) of a kind. A redeclared field keeps its inherited marks."""
        bases = (base for base in cls.__mro__ if issubclass(base, Settings))
        fields = ((name, field) for base in bases for name, field in base.model_fields.items())
        found = (
            (n, mark) for n, field in fields for mark in field.metadata if isinstance(mark, kind)
        )
        return iter(dict.fromkeys(found))

    @classmethod
    def yielding_to(cls, *names: str) -> set[str]:
        """The settings that any of ``names`` overrides, as ``lr`` overrides ``sft_lr``."""
        return {name for name, mark in cls.marks(YieldsTo) if {*mark.others} & {*names}}

    @classmethod
    def unlisted(cls) -> set[str]:
        """The settings that the command's help leaves out."""
        return {name for name, _ in cls.marks(NotTaken)}

    def stated(self) -> dict[str, Any]:
        """The settings that were given or filled in."""
        return {n: value for n, value in self if n in self.model_fields_set and value is not None}

    def changed(self) -> dict[str, Any]:
        """The settings that differ from their defaults, which `stated` may also include."""
        fields = type(self).model_fields
        return {n: v for n, v in self if v != fields[n].get_default(call_default_factory=True)}

    def with_defaults(self, *layers: Mapping[str, Any]) -> Self:
        """Fill in the settings that are not yet stated."""
        stated = self.stated()
        defaults = {n: v for n, v in self.overlay(*layers, stated).items() if n not in stated}
        return self.model_copy(update=self.checked(defaults).stated())

    def with_variable(self, name: str, variable: str, default: object) -> Self:
        """Fill in a setting from an environment variable, or else with a default."""
        text = os.environ.get(variable, "").strip()
        try:
            return self.with_defaults({name: text or default})
        except ConfigError as error:
            raise ConfigError(f"{variable} stands for {error}") from None

    def part(self, kind: type[Config], *, without: Collection[str] = ()) -> Config:
        """An instance of ``kind`` with the stated settings that both classes have."""
        names = kind.model_fields.keys() - without
        values = {name: value for name, value in self.stated().items() if name in names}
        return cast(Config, kind.model_construct(**values))

    def check_needs(self) -> None:
        """Refuse a setting that is marked as needing another, which is not given."""
        changed = self.changed()
        for name, mark in self.marks(Needs):
            if name in changed and not getattr(self, mark.other):
                raise ConfigError(f"{flag(name)} needs {flag(mark.other)}.")

    def refuse(self, reason: str, *names: str) -> None:
        """Raise if one of these settings was changed from its default."""
        changed, saved = self.changed(), dict(self.marks(SavedDefault))
        for name in names:
            if name in changed and saved.get(name) == SavedDefault(changed[name]):
                logger.warning("%s has no effect here: %s.", flag(name), reason)
            elif changed.get(name) or changed.get(name) is False:
                typed = as_typed(name, False) if changed[name] is False else flag(name)
                raise ConfigError(f"{typed} does not apply here: {reason}.")

    def saved(self) -> dict[str, Any]:
        """The settings as JSON values, with no password left in them."""
        secret = self.marked(Mark.SECRET)
        return {
            name: _without_password(value) if name in secret else value
            for name, value in self.model_dump(mode="json", exclude_none=True).items()
        }

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        secret = self.marked(Mark.SECRET)
        return ((name, value) for name, value in self if name not in secret)

    @classmethod
    def _explain(cls, problem: Mapping[str, Any], origin: Path | None) -> str:
        name = str(problem["loc"][0])
        text = f"{problem['msg'].lower()}, not {problem['input']!r}"
        if problem["type"] == "extra_forbidden":
            near = difflib.get_close_matches(name.lower(), cls.model_fields)
            text = "no such setting" + (f"; did you mean {near[0]}?" if near else "")
            if origin and isinstance(problem["input"], dict):
                text = f"settings go at the top level, so remove the line [{name}]"
        return f"{origin}: {name}: {text}" if origin else f"{flag(name)}: {text}"


def extended_by(
    *parts: type[Settings], without: Mark | None = None
) -> Callable[[type[Config]], type[Config]]:
    """A class decorator that adds the fields of registered parts, but none of their methods."""

    def extend(kind: type[Config]) -> type[Config]:
        owners = {name: set(_declaring(kind, name)) for name in kind.model_fields}
        for part, name in ((each, name) for each in parts for name in each.model_fields):
            owner = next(_declaring(part, name))
            if owner not in owners.setdefault(name, {owner}):
                raise TypeError(f"{owner.__name__} declares {name}, which is another's setting.")
        fields: dict[str, Any] = {
            name: (field.annotation, field)
            for part in parts
            for name, field in part.model_fields.items()
            if name not in kind.model_fields and without not in field.metadata
        }
        extended = create_model(kind.__name__, __base__=kind, __module__=kind.__module__, **fields)
        extended.PARTS = (*kind.PARTS, *parts)
        return extended

    return extend


def _declaring(kind: type[Settings], name: str) -> Iterator[type]:
    classes = (base for each in (kind, *kind.PARTS) for base in each.__mro__)
    return (base for base in classes if name in inspect.get_annotations(base))


def flag(name: str) -> str:
    """A setting's name as it is typed on the command line."""
    return "--" + name.replace("_", "-")


def as_typed(name: str, value: object) -> str:
    """A setting with its value, for a message."""
    if isinstance(value, bool):
        return flag(name if value else f"no_{name}")
    return f"{flag(name)} {value}"


def _without_password(url: str) -> str:
    address, _, query = re.sub(r"(://[^/:@]*):.*@", r"\1@", url).partition("?")
    kept = [part for part in query.split("&") if not _SECRET_PARAMETER.search(part)]
    return hide_passwords(f"{address}?{'&'.join(kept)}".removesuffix("?"))
