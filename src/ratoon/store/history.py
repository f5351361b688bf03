"""A model's versions and the changes made to it, from which its present state follows."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

BASE = 0
"""The version number of the base model, without an adapter."""

Action = Literal["promote", "canary", "decline", "rollback"]


@dataclass(frozen=True)
class Version:
    """An adapter that the registry keeps. Versions are numbered from 1 under each name."""

    name: str
    number: int
    base: str
    """The model that it adapts."""
    checksum: str
    time: datetime
    details: dict[str, Any]
    """Where it came from: ``source``, and for a run its ``data``, ``config`` and ``result``."""


@dataclass(frozen=True)
class Change:
    """One line of a model's history, which is never rewritten."""

    name: str
    number: int
    time: datetime
    action: Action
    version: int
    """The one that was promoted, made the canary, declined or rolled back."""
    live: int
    """This, the canary and its share are as the change left them."""
    canary: int | None
    share: float
    forced: bool
    details: dict[str, Any]
    """The ``evidence``, and the ``reasons`` that spoke against the version."""


@dataclass(frozen=True)
class State:
    """Which versions answer under a name. Two are equal unless something changed for a server."""

    live: int = BASE
    canary: int | None = None
    share: float = 0.0
    """Of the users, whom the canary answers."""
    since: datetime | None = None
    """When the canary began. Only later trajectories count for or against it."""


def state_after(history: Sequence[Change]) -> State:
    if not history:
        return State()
    last = history[-1]
    began = (change.time for change in reversed(history) if change.action == "canary")
    return State(last.live, last.canary, last.share, next(began) if last.canary else None)


def previous_live(history: Sequence[Change]) -> int:
    """The version that the live one replaced, not counting any that was rolled back."""
    line: list[int] = []
    for change in history:
        if change.action in ("promote", "rollback") and change.version in line:
            line.remove(change.version)
        if change.action == "promote":
            line.append(change.version)
    return line[-2] if len(line) > 1 else BASE
