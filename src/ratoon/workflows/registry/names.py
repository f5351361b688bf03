"""How a user names one of the registry's versions."""

import re
from dataclasses import dataclass
from pathlib import Path

from ratoon.store import BASE, NotFoundError
from ratoon.workflows.settings.logs import StoreConfig
from ratoon.workflows.settings.registry import RegistryConfig
from ratoon.workflows.setup.store import open_store

_SPELLING = re.compile(r".+@([0-9]{1,9}|live|canary)", re.DOTALL)


@dataclass(frozen=True)
class Registered:
    """A version, ready to be loaded."""

    name: str
    number: int
    base: str
    adapter: Path | None
    """A folder with its verified files, or ``None`` for version 0, the base model."""

    @property
    def label(self) -> str:
        return f"{self.name}@{self.number}"


def names_version(text: str | Path | None) -> bool:
    """Whether it is spelled like a version, and is no path."""
    return bool(_SPELLING.fullmatch(str(text))) and not Path(str(text)).exists()


def find_registered(text: str, config: StoreConfig) -> Registered | None:
    """What ``NAME@3``, ``NAME@live`` or ``NAME@canary`` means. Other texts, and paths, give None.

    Raises:
        NotFoundError: The text has that form, but the registry has no such version.
    """
    if not names_version(text):
        return None
    name, _, which = text.rpartition("@")
    with open_store(config, must_exist=True) as store:
        registry, state = store.registry, store.registry.state(name)
        if not (versions := registry.versions(name)):
            raise NotFoundError(f"There is no model {name!r} in {store.name}.")
        number = int(which) if which.isdecimal() else getattr(state, which)
        if number is None:
            raise NotFoundError(f"The model {name!r} has no canary.")
        if number == BASE:
            return Registered(name, BASE, registry.base(name) or versions[-1].base, None)
        base = registry.version(name, number).base
        return Registered(name, number, base, registry.adapter(name, number))


def find_numbered(given: str | Path | int, config: RegistryConfig) -> Registered | None:
    """Like `find_registered`, where a number alone is a version of the model in ``config``."""
    text = str(given)
    is_number = isinstance(given, int) or (text.isdecimal() and not Path(text).exists())
    return find_registered(f"{config.name}@{text}" if is_number else text, config)
