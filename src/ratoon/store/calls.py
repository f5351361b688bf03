"""Finding captured calls by their words and labels."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import datetime
from operator import methodcaller
from typing import Any

import sqlalchemy as sql
from sqlalchemy.dialects.postgresql import TSQUERY

from ratoon.store.call_index import logged_call, number_at, terms_of, time_of, user_term
from ratoon.store.database import NotFoundError
from ratoon.store.schema import Tables
from ratoon.store.tables import call_index, call_words, calls, corrections, episodes

MOST_KINDS = 200
_RECENT = 3000
_BATCH = 500


@dataclass(frozen=True, kw_only=True)
class CallFilter:
    """Which calls are meant. A call must meet all that is given."""

    words: str = ""
    kind: str | None = None
    version: int | None = None
    user: str | None = None
    is_rewarded: bool | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    since: datetime | None = None
    until: datetime | None = None
    is_corrected: bool | None = None
    by_doubt: bool = False
    """The disputed first and then the least confident, in place of the newest."""


@dataclass(frozen=True)
class Captured:
    """A captured call, with its trajectory's labels and its place in the index."""

    number: int
    id: str
    kind: str
    version: int
    reward: float | None
    doubt: float
    is_tested: bool
    """Whether a round has tested a version on its correction."""
    trajectory_id: str
    step: int
    step_count: int
    name: str
    user_id: str | None
    window_id: str
    scenario_id: str | None
    logged: dict[str, Any]
    """Its ``messages``, ``response`` and so on. It is empty if the record is damaged."""

    @property
    def time(self) -> datetime:
        return time_of(self.number)

    @property
    def note(self) -> dict[str, Any]:
        """What the server noted of it."""
        return self.logged.get("ratoon") or {}


class Calls:
    """Reads calls a page at a time. Nothing here counts them, which would read them all."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables

    def get(self, key: str) -> Captured:
        for call in self.read([key]):
            return call
        raise NotFoundError("There is no such call. It may have been forgotten.")

    def read(self, ids: Collection[str]) -> Iterator[Captured]:
        """Those of these calls that exist, in the same order."""
        e, keys = episodes.c, list(ids)
        labels = e.step_count, e.name, e.user_id, e.window_id, e.scenario_id
        query = (
            sql.select(call_index, calls.c.trajectory_id, calls.c.step, calls.c.record, *labels)
            .join_from(call_index, calls, calls.c.id == call_index.c.id)
            .join(episodes, e.id == calls.c.trajectory_id)
        )
        for start in range(0, len(keys), _BATCH):
            page = keys[start : start + _BATCH]
            rows = self._tables.rows(query.where(call_index.c.id.in_(page)))
            found = {row.id: row._asdict() for row in rows}
            for fields in (found[key] for key in page if key in found):
                logged = logged_call(fields.pop("record"))
                yield Captured(**fields, logged=logged)

    def find(self, wanted: CallFilter, most: int, after: Captured | None = None) -> list[str]:
        """The ids of the first calls that match, or of those that come ``after`` one."""
        c, terms = call_index.c, terms_of(wanted.words)
        if wanted.words.strip() and not terms:
            return []
        terms += [user_term(wanted.user)] if wanted.user else []
        number: sql.ColumnElement[int] = call_words.c.rowid if terms else c.number
        order = [c.doubt, number] if wanted.by_doubt else [number]
        query = sql.select(c.id).where(*_conditions(wanted, number)).limit(most)
        if after and wanted.by_doubt:
            place = sql.tuple_(sql.literal(after.doubt), sql.literal(after.number, sql.BigInteger))
            query = query.where(sql.tuple_(*order) < place)
        elif after:
            query = query.where(number < after.number)
        if not terms:
            return self._ids(query, order)
        query = query.select_from(call_words)
        if self._tables.database.file:
            # With + 0, SQLite begins at the words, and does not search anew for each call.
            query = query.join(call_index, c.number == number + 0)
            matches = sql.literal_column(call_words.name).op("MATCH")(" ".join(terms))
            return self._ids(query.where(matches), order)
        query = query.join(call_index, c.number == number)
        query = query.where(call_words.c.words.op("@@")(sql.cast(" & ".join(terms), TSQUERY)))
        # PostgreSQL may look for a rare word by reading every call in order. So only the latest
        # are read like that, and + 0 then makes it begin at the index of words.
        if not wanted.by_doubt:
            latest = sql.select(c.number).where(*_between(wanted, c.number))
            latest = latest.where(c.number < after.number) if after else latest
            edge = self._tables.rows(latest.order_by(c.number.desc()).offset(_RECENT).limit(1))
            recent = query.where(number > edge[0].number) if edge else query
            if len(found := self._ids(recent, order)) == most or not edge:
                return found
        return self._ids(query, [column + 0 for column in order])

    def of_trajectory(self, trajectory: str) -> list[str]:
        """The ids of its calls, in order."""
        query = sql.select(calls.c.id).where(calls.c.trajectory_id == trajectory)
        return [row.id for row in self._tables.rows(query.order_by(calls.c.step))]

    def kinds(self) -> list[str]:
        """The first `MOST_KINDS` kinds by name, each found by one step along their index."""
        kind, found = call_index.c.kind, list[str]()
        query = sql.select(kind).order_by(kind).limit(1)
        while len(found) < MOST_KINDS and (
            rows := self._tables.rows(query.where(kind > found[-1]) if found else query)
        ):
            found.append(rows[0].kind)
        return found

    def set_kind(self, ids: Collection[str], kind: str) -> None:
        """File calls under a kind that was found after they were captured."""
        self._update(ids, kind=kind)

    def set_tested(self, ids: Collection[str]) -> None:
        """From now on, every correction of these calls is kept for tests."""
        self._update(ids, is_tested=True)

    def _update(self, ids: Collection[str], **values: object) -> None:
        keys = sorted(ids)
        for start in range(0, len(keys), _BATCH):
            update = call_index.update().where(call_index.c.id.in_(keys[start : start + _BATCH]))
            self._tables.write("index", methodcaller("execute", update.values(values)))

    def _ids(self, query: sql.Select[Any], order: list[Any]) -> list[str]:
        return [row.id for row in self._tables.rows(query.order_by(*map(sql.desc, order)))]


def _between(wanted: CallFilter, number: sql.ColumnElement[int]) -> Iterator[Any]:
    if wanted.since:
        yield number >= number_at(wanted.since)
    if wanted.until:
        yield number < number_at(wanted.until)


def _conditions(wanted: CallFilter, number: sql.ColumnElement[int]) -> Iterator[Any]:
    c = call_index.c
    yield from _between(wanted, number)
    if wanted.kind is not None:
        yield c.kind == wanted.kind
    if wanted.version is not None:
        yield c.version == wanted.version
    if wanted.is_rewarded is not None:
        yield c.reward.is_not(None) if wanted.is_rewarded else c.reward.is_(None)
    if wanted.min_reward is not None:
        yield c.reward >= wanted.min_reward
    if wanted.max_reward is not None:
        yield c.reward <= wanted.max_reward
    if wanted.is_corrected:
        yield c.id.in_(sql.select(corrections.c.call_id))
    elif wanted.is_corrected is not None:
        yield ~sql.exists().where(corrections.c.call_id == c.id)
