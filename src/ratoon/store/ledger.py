"""The rounds of continuous training, and the data that each has used."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sql

from ratoon.store.database import ConflictError
from ratoon.store.schema import Tables
from ratoon.store.tables import claims, rounds

_LOCK_TOPIC = "ledger"


@dataclass(frozen=True)
class Round:
    """One pass from new data to a decision. Rounds are numbered from 1 under each name."""

    name: str
    number: int
    state: str
    started: datetime
    finished: datetime | None
    details: dict[str, Any]


class Ledger:
    """Records rounds. A model has at most one open round, and no two claim the same data key."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables

    def rounds(self, name: str | None = None) -> list[Round]:
        """The rounds of one model, or of all, oldest first."""
        return [Round(**row._asdict()) for row in self._tables.rows(_rounds(name))]

    def claimed(self, name: str, number: int | None = None) -> set[str]:
        """The keys claimed by one round of a model, or by all its rounds."""
        return {row.key for row in self._tables.rows(_keys(name, number))}

    def begin(
        self,
        name: str,
        keys: Collection[str],
        state: str,
        details: Mapping[str, Any] | None = None,
    ) -> Round:
        """Open a round and claim its keys, in one transaction.

        Raises:
            ConflictError: A round is unfinished, or has claimed one of the keys.
        """

        def write(connection: sql.Connection) -> Round:
            earlier = connection.execute(_rounds(name)).all()
            if earlier and not earlier[-1].finished:
                raise ConflictError(f"Round {len(earlier)} of {name!r} is not finished.")
            if taken := set(keys).intersection(connection.scalars(_keys(name, None))):
                raise ConflictError(f"An earlier round of {name!r} has claimed {min(taken)!r}.")
            new = Round(name, len(earlier) + 1, state, datetime.now(UTC), None, dict(details or {}))
            connection.execute(rounds.insert(), asdict(new))
            if rows := [{"name": name, "key": key, "round": new.number} for key in set(keys)]:
                connection.execute(claims.insert(), rows)
            return new

        return self._tables.write(_LOCK_TOPIC, write)

    def advance(
        self,
        current: Round,
        state: str,
        details: Mapping[str, Any] | None = None,
        *,
        finish: bool = False,
        release: bool = False,
    ) -> Round:
        """Move a round on, and add to its details. With ``release``, its keys are free again.

        Raises:
            ConflictError: Another process has moved it on since ``current`` was read.
        """
        after = replace(
            current,
            state=state,
            finished=datetime.now(UTC) if finish else current.finished,
            details={**current.details, **(details or {})},
        )
        c = rounds.c
        update = rounds.update().where(c.name == current.name, c.number == current.number)
        its_claims = (claims.c.name == current.name, claims.c.round == current.number)

        def write(connection: sql.Connection) -> Round:
            moved = connection.execute(update.where(c.state == current.state).values(asdict(after)))
            if not moved.rowcount:
                raise ConflictError(
                    f"Another process has moved round {current.number} of {current.name!r} on."
                )
            if release:
                connection.execute(claims.delete().where(*its_claims))
            return after

        return self._tables.write(_LOCK_TOPIC, write)


def _rounds(name: str | None) -> sql.Select[Any]:
    query = rounds.select().order_by(rounds.c.name, rounds.c.number)
    return query if name is None else query.where(rounds.c.name == name)


def _keys(name: str, number: int | None) -> sql.Select[Any]:
    query = sql.select(claims.c.key).where(claims.c.name == name)
    return query if number is None else query.where(claims.c.round == number)
