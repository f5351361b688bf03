"""A model's versions and the changes made to it, from which its present state follows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, Self

from ratoon.core.progress import counted
from ratoon.store.records import KIND_INFIX

BASE = 0
"""The version number of the base model, without an adapter."""

Action = Literal["promote", "canary", "decline", "rollback"]

_STATUS_AFTER: dict[Action, str] = {
    "promote": "replaced",
    "canary": "replaced",
    "decline": "declined",
    "rollback": "rolled back",
}


def version_label(name: str, number: int) -> str:
    """What a version is called wherever people read it."""
    return model_label(f"{name}@{number}")


def model_label(given: str) -> str:
    """What people read for a model that a command was given, or that a record names."""
    if given == "base":
        return "base model"
    return f"{given} (base model)" if given.endswith(f"@{BASE}") else given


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
    """Where it came from: ``source``, and for a run its ``run_id``, ``data``, ``config`` and
    ``result``."""

    @property
    def data_size(self) -> str:
        """How much of the store it was trained on, in words, if that is known."""
        data = self.details.get("data") or {}
        units = {"corrections": ["correction"], "upstream": ["different call"]}
        unit = units.get(data.get("task", ""), ["trajectory", "trajectories"])
        return counted(data["trajectories"], *unit) if data.get("trajectories") else ""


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
    """``live``, ``canary`` and ``share`` are the state after the change."""
    canary: int | None
    share: float
    forced: bool
    details: dict[str, Any]
    """The ``evidence``, and the ``reasons`` that spoke against the version.

    A round of corrections or of a kind adds its ``result`` in words, and which it ``follows``.
    """

    @property
    def evidence(self) -> list[dict[str, Any]]:
        """The tests behind it. Both sides of a test on users name their versions."""
        return [
            with_versions(found, found.get("against", BASE), self.version)
            for found in self.details.get("evidence", ())
        ]


def used_corrections(history: Iterable[Change]) -> set[str]:
    """The keys of the corrections that any round has trained or tested a version on."""
    return {key for change in history for key in change.details.get("follows", ())}


def with_versions(test: dict[str, Any], baseline: int | str, judged: int | str) -> dict[str, Any]:
    """Name the sides of a test on users, as ``live`` and ``canary`` say nothing once it is over."""
    sides = {"live": baseline, "canary": judged}
    return test | {arm: test[arm] | {"version": sides[arm]} for arm in sides if arm in test}


@dataclass(frozen=True)
class State:
    """Which versions serve a name. Servers compare states to tell whether anything changed."""

    live: int = BASE
    canary: int | None = None
    share: float = 0.0
    """The fraction of users that the canary serves."""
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
        elif change.live == BASE:
            line.clear()
    return line[-2] if len(line) > 1 else BASE


@dataclass(frozen=True)
class Model:
    """One name in the registry."""

    name: str
    versions: tuple[Version, ...]
    history: tuple[Change, ...]

    @property
    def state(self) -> State:
        return state_after(self.history)

    @property
    def base(self) -> str:
        """The base model of the versions that have been served, or else of the latest version."""
        served = {change.version for change in self.history if change.action != "decline"}
        return next((v for v in self.versions if v.number in served), self.versions[-1]).base

    def status(self, number: int) -> str:
        """live, canary, replaced, declined, rolled back, or registered if it was never judged."""
        if number in (self.state.live, self.state.canary):
            return "live" if number == self.state.live else "canary"
        actions = [change.action for change in self.history if change.version == number]
        return _STATUS_AFTER[actions[-1]] if actions else "registered"

    def evidence(self, number: int) -> list[dict[str, Any]]:
        """Every comparison that a version was judged by, oldest first."""
        own = (change for change in self.history if change.version == number)
        return [found for change in own for found in change.evidence]

    def round_result(self, number: int) -> str:
        """What a round of corrections or of a kind last showed of a version, if one did."""
        own = (change for change in self.history[::-1] if change.version == number)
        return next((c.details["result"] for c in own if c.details.get("result")), "")

    def summary(self) -> dict[str, Any]:
        versions = [
            {
                "version": version.number,
                "status": self.status(version.number),
                "base": version.base,
                "checksum": version.checksum,
                "time": version.time.isoformat(),
                **{key: version.details.get(key) for key in ("source", "data", "config", "result")},
                "evidence": self.evidence(version.number),
            }
            for version in self.versions
        ]
        history = [
            {"time": change.time.isoformat(), **PromoteResult.of(change).decision()}
            for change in self.history
        ]
        state = {key: getattr(self.state, key) for key in ("live", "canary", "share")}
        return {"name": self.name, **state, "versions": versions, "history": history}


@dataclass(frozen=True)
class PromoteResult:
    """What became of a version, and which versions answer now. Version 0 is the base model."""

    name: str
    action: Action | Literal["none"]
    """promote, canary, decline or rollback, or none if the version was live already."""
    version: int
    live: int
    canary: int | None
    share: float
    """The fraction of users that the canary serves."""
    forced: bool = False
    reasons: tuple[str, ...] = ()
    """What spoke against the version."""
    evidence: tuple[dict[str, Any], ...] = ()
    """The main comparison with the live version, and then that of each guard."""
    refused: tuple[str, ...] = ()
    """A message for each record of the data that could not be used."""

    @classmethod
    def of(cls, change: Change, refused: tuple[str, ...] = ()) -> Self:
        return cls(
            *(change.name, change.action, change.version, change.live, change.canary, change.share),
            forced=change.forced,
            reasons=tuple(change.details.get("reasons", ())),
            evidence=tuple(change.evidence),
            refused=refused,
        )

    @property
    def passed(self) -> bool:
        """Whether the version is now served, as the live one or as the canary."""
        return self.action in ("promote", "canary", "none")

    @property
    def in_words(self) -> str:
        live = "The base model" if self.live == BASE else f"Version {self.live}"
        happened = {
            "promote": "is live",
            "canary": f"is the canary, with {self.share * 100:g}% of the users",
            "decline": "is declined",
            "rollback": "is rolled back",
            "none": "is live already",
        }[self.action]
        if self.live == BASE and KIND_INFIX in self.name:
            return f"Version {self.version} of {self.name} {happened}. The upstream answers."
        forced = ", by force" if self.forced else ""
        rest = "" if self.live == self.version else f" {live} is live."
        return f"Version {self.version} of {self.name} {happened}{forced}.{rest}"

    def decision(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("name", "refused")}

    def summary(self) -> dict[str, Any]:
        return {**vars(self), "passed": self.passed}
