"""Windows and their cohorts a page at a time, counted by the database and not in Python."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import sqlalchemy as sql

from ratoon.store.captures import overruled
from ratoon.store.records import KIND_INFIX, Entry
from ratoon.store.schema import Tables
from ratoon.store.selection import Window, select
from ratoon.store.settings import LogsConfig
from ratoon.store.tables import claims, episodes, trajectories

Origin = Literal["captured", "imported", "evaluation"]
"""Served calls, imported logs, or the imported logs that are marked for evaluation."""

_DEFAULTS = LogsConfig()


@dataclass
class Counts:
    """What has become of a window's trajectories. Each is counted once, by the default settings."""

    id: str
    start: datetime | None
    size: int
    used: int = 0
    """Taken by a round, which has not given them back."""
    ready: int = 0
    evaluation: int = 0
    left_out: Counter[str] = field(default_factory=Counter)


class Listing(NamedTuple):
    windows: list[Counts]
    total_windows: int
    total_trajectories: int


class CohortKey(NamedTuple):
    """Names the trajectories that are ranked together."""

    window: str
    scenario: str | None
    origin: Origin


class Member(NamedTuple):
    """A trajectory in its cohort. Ties share a rank, and one without an outcome has none."""

    id: str
    agent: str | None
    start: datetime | None
    steps: int
    outcome: float | None
    rank: int | None


def list_windows(tables: Tables, offset: int, limit: int) -> Listing:
    """Some windows, the latest first, with nothing counted yet but their sizes."""
    both = sql.union_all(*map(_sizes, (trajectories, episodes))).subquery()
    start, size = sql.func.min(both.c.start), sql.func.sum(both.c.size)
    query = sql.select(both.c.window_id, start, size).group_by(both.c.window_id)
    query = query.order_by(start.desc().nulls_last(), both.c.window_id.desc())
    overall = sql.func.count().over(), sql.func.sum(size).over()
    rows = _rows(tables, query.add_columns(*overall).offset(offset).limit(limit))
    totals = map(int, rows[0][3:]) if rows else (0, 0)
    return Listing([Counts(row[0], row[1], int(row[2])) for row in rows], *totals)


def _sizes(table: sql.Table) -> Any:
    start, size = sql.func.min(table.c.start).label("start"), sql.func.count().label("size")
    return sql.select(table.c.window_id, start, size).group_by(table.c.window_id)


def count_states(tables: Tables, windows: Sequence[Counts], claimants: Collection[str]) -> None:
    """Fill in the counts. ``claimants`` are the models whose rounds may have taken from them."""
    by_id = {window.id: window for window in windows}
    alike = [*_imported(tables, by_id, claimants), *_captured(tables, by_id, claimants)]
    spent = {_cohort(entry) for entry, is_used, _ in alike if is_used}
    peers = Counter[tuple[str, str | None] | None]()
    for entry, _, count in alike:
        peers[_cohort(entry)] += count * len(_selected(_bare(entry), 1).ready)
    for entry, is_used, count in alike:
        window, cohort = by_id[entry.window_id], _cohort(entry)
        has_peers = peers[cohort] >= _DEFAULTS.min_agents
        found = _selected(_bare(entry), 1 if has_peers else _DEFAULTS.min_agents)
        if is_used:
            window.used += count
        elif found.left_out:
            window.left_out.update(dict.fromkeys(found.left_out, count))
        elif found.evaluation:
            window.evaluation += count
        elif cohort and cohort in spent:
            window.left_out["of a window that a round has used"] += count
        else:
            window.ready += count


class _Alike(NamedTuple):
    """Trajectories that selection cannot tell apart, and one entry that stands for them."""

    entry: Entry
    is_used: bool
    size: int


def _imported(tables: Tables, ids: Collection[str], names: Collection[str]) -> Iterator[_Alike]:
    c = trajectories.c
    traits = (c.scenario_id, c.step_count > 0, c.is_training_data, c.is_evaluation)
    for window, scenario, steps, trains, tests, is_used, size in _grouped(
        tables, trajectories, traits, ids, names
    ):
        entry = Entry("", window, scenario, None, None, int(steps), trains, tests)
        yield _Alike(entry, is_used, size)


def _captured(tables: Tables, ids: Collection[str], names: Collection[str]) -> Iterator[_Alike]:
    c = episodes.c
    traits = (c.name, c.reward.is_(None), c.id.in_(overruled()))
    for window, name, awaits, is_corrected, is_used, size in _grouped(
        tables, episodes, traits, ids, names
    ):
        entry = Entry("", window, None, None, None, 1, True, False, name, awaits_reward=awaits)
        yield _Alike(entry._replace(is_corrected=is_corrected), is_used, size)


def _grouped(
    tables: Tables,
    table: sql.Table,
    traits: Sequence[sql.ColumnElement[Any]],
    ids: Collection[str],
    names: Collection[str],
) -> Sequence[Any]:
    """Rows of a window, its traits, whether a round has them, and how many are so."""
    columns = [table.c.window_id, *traits, _is_claimed(table.c.id, names)]
    labelled = (column.label(f"trait_{at}") for at, column in enumerate(columns))
    each = sql.select(*labelled).where(table.c.window_id.in_(ids)).subquery()
    return _rows(tables, sql.select(*each.c, sql.func.count()).group_by(*each.c))


def _is_claimed(key: sql.ColumnElement[str], names: Collection[str]) -> sql.ColumnElement[bool]:
    """Models are few and claim much, so each is asked. Kinds are many, so theirs are read once."""
    kinds = {name for name in names if KIND_INFIX in name}
    tests: list[sql.ColumnElement[bool]] = []
    if models := set(names) - kinds:
        tests.append(sql.exists().where(claims.c.name.in_(models), claims.c.key == key))
    if kinds:
        tests.append(key.in_(sql.select(claims.c.key).where(claims.c.name.in_(kinds))))
    return sql.or_(*tests) if tests else sql.literal(False)


def _cohort(entry: Entry) -> tuple[str, str | None] | None:
    """Captured calls stand alone."""
    return None if entry.served_by else (entry.window_id, entry.scenario_id)


def _bare(entry: Entry) -> Entry:
    return entry._replace(window_id="", scenario_id=None)


@lru_cache(256)
def _selected(entry: Entry, min_agents: int) -> Window:
    """What training would make of this entry alone."""
    return select([entry], LogsConfig(min_agents=min_agents), None)[0]


def cohorts(tables: Tables, window: str) -> dict[CohortKey, int]:
    """The size of each of a window's cohorts, by scenario."""
    sizes: dict[CohortKey, int] = {}
    logged, served = trajectories.c, episodes.c
    query = sql.select(logged.scenario_id, logged.is_evaluation, sql.func.count())
    query = query.where(logged.window_id == window)
    for scenario, tests, size in _rows(tables, query.group_by(*query.selected_columns[:2])):
        sizes[CohortKey(window, scenario, "evaluation" if tests else "imported")] = size
    captured = sql.select(served.scenario_id, sql.func.count()).where(served.window_id == window)
    for scenario, size in _rows(tables, captured.group_by(served.scenario_id)):
        sizes[CohortKey(window, scenario, "captured")] = size
    return dict(sorted(sizes.items(), key=lambda item: (item[0].scenario or "", item[0].origin)))


def captured_members(tables: Tables, key: CohortKey, offset: int, limit: int) -> list[Member]:
    """Some of a cohort of captured calls, the highest reward first."""
    c = episodes.c
    best_first = c.reward.desc().nulls_last()
    rank = sql.case((c.reward.is_not(None), sql.func.rank().over(order_by=best_first)))
    query = sql.select(c.id, c.user_id, c.start, c.step_count, c.reward, rank)
    query = query.where(c.window_id == key.window, c.scenario_id == key.scenario)
    query = query.order_by(best_first, c.start, c.id).offset(offset).limit(limit)
    return list(map(Member._make, _rows(tables, query)))


def imported_ids(tables: Tables, key: CohortKey) -> list[str]:
    """The ids in a cohort of imported logs, whose outcomes are only in their records."""
    c = trajectories.c
    query = sql.select(c.id).where(c.window_id == key.window, c.scenario_id == key.scenario)
    query = query.where(c.is_evaluation == (key.origin == "evaluation"))
    return [row.id for row in _rows(tables, query.order_by(c.id))]


def _rows(tables: Tables, query: Any) -> Sequence[Any]:
    """Like `Tables.rows`. PostgreSQL would take longer to compile these than to run them."""

    def read(connection: sql.Connection) -> Sequence[Any]:
        if connection.dialect.name == "postgresql":
            connection.exec_driver_sql("SET LOCAL jit = off")
        return connection.execute(query).all()

    return tables.database.transact(read) if tables.exist() else ()
