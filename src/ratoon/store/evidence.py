"""Suites, and what was measured: evaluations and comparisons. Only forgetting changes them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

import sqlalchemy as sql

from ratoon.formats.json_text import to_json
from ratoon.store.database import ConflictError, NotFoundError
from ratoon.store.schema import Tables
from ratoon.store.tables import evidence

Kind = Literal["suite", "evaluation", "comparison"]

_LOCK_TOPIC = "evidence"


@dataclass(frozen=True)
class Saved:
    """A suite, an evaluation or a comparison. Ids rise with time."""

    id: int
    kind: Kind
    suite: str | None
    """The suite's own name, or the name of the suite that was measured on."""
    policy: str | None
    """What was evaluated."""
    is_baseline: bool
    time: datetime
    content: dict[str, Any]


class Evidence:
    """Stores suites, evaluations and comparisons as JSON objects, and lists them oldest first."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables

    def add_suite(self, name: str, content: Mapping[str, Any]) -> Saved:
        """Save a suite. A repeat does nothing, and other content raises `ConflictError`."""

        def write(connection: sql.Connection) -> Saved:
            row = connection.execute(_select("suite", name)).first()
            if row is None:
                return _insert(connection, "suite", content, suite=name)
            if row.content != json.loads(to_json(dict(content))):
                raise ConflictError(
                    f"The suite {name!r} exists with other content, and a suite never changes. "
                    "Choose another name."
                )
            return Saved(**row._asdict())

        return self._tables.write(_LOCK_TOPIC, write)

    def add_evaluation(
        self, suite: str, policy: str, content: Mapping[str, Any], *, baseline: bool = False
    ) -> Saved:
        """Keep how a policy did on a suite, perhaps as the suite's baseline from now on."""
        labels = {"suite": suite, "policy": policy, "is_baseline": baseline}
        return self._tables.write(
            _LOCK_TOPIC, lambda c: _insert(c, "evaluation", content, **labels)
        )

    def add_comparison(self, content: Mapping[str, Any], suite: str | None = None) -> Saved:
        return self._tables.write(
            _LOCK_TOPIC, lambda c: _insert(c, "comparison", content, suite=suite)
        )

    def ids(self, kind: Kind, suite: str | None = None) -> list[int]:
        """List ids without loading any content, for paging through a long list."""
        query = _select(kind, suite).with_only_columns(evidence.c.id)
        return [row.id for row in self._tables.rows(query)]

    def get(self, number: int) -> Saved:
        """The record with this id, or a `NotFoundError`."""
        query = evidence.select().where(evidence.c.id == number)
        if not (found := self._list(query) if 0 < number < 2**31 else []):
            raise NotFoundError(f"No suite, evaluation or comparison has the id {number}.")
        return found[0]

    def suite_names(self) -> list[str]:
        query = _select("suite").with_only_columns(evidence.c.suite)
        return [row.suite for row in self._tables.rows(query)]

    def suite(self, name: str) -> Saved | None:
        return next(iter(self._list(_select("suite", name))), None)

    def suites(self) -> list[Saved]:
        return self._list(_select("suite"))

    def evaluations(self, suite: str | None = None) -> list[Saved]:
        return self._list(_select("evaluation", suite))

    def baseline(self, suite: str) -> Saved | None:
        """The evaluation that was last made the suite's baseline."""
        baselines = self._list(_select("evaluation", suite).where(evidence.c.is_baseline))
        return baselines[-1] if baselines else None

    def comparisons(self, suite: str | None = None) -> list[Saved]:
        return self._list(_select("comparison", suite))

    def _list(self, query: sql.Select[Any]) -> list[Saved]:
        return [Saved(**row._asdict()) for row in self._tables.rows(query)]


def _select(kind: Kind, suite: str | None = None) -> sql.Select[Any]:
    query = evidence.select().where(evidence.c.kind == kind).order_by(evidence.c.id)
    return query if suite is None else query.where(evidence.c.suite == suite)


def _insert(
    connection: sql.Connection, kind: Kind, content: Mapping[str, Any], **labels: object
) -> Saved:
    row = {"kind": kind, "is_baseline": False, "time": datetime.now(UTC), "content": dict(content)}
    saved = connection.execute(evidence.insert().returning(evidence), row | labels).one()
    return Saved(**saved._asdict())
