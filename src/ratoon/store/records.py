"""What every table of trajectories shares: its index entries, paging, and comparing records."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from datetime import datetime
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import sqlalchemy as sql

from ratoon.core.errors import DataError
from ratoon.formats import Logged
from ratoon.formats.json_text import parse_json
from ratoon.formats.logged import to_logged
from ratoon.store.database import Database

MAX_ID_CHARS = 256
"""PostgreSQL cannot index a much longer key."""

_PAGE_ROWS = 50

TOLERANCE = 0.001
"""How far a logged number may differ from the stored one when an import is checked."""

GATE_SUFFIX = ":gate"
"""Follows a server's name on the calls that its gate answered."""
KIND_INFIX = ":kind-"
"""Joins a server's name and a kind's key, in the registry and on calls answered locally."""


class Entry(NamedTuple):
    """Enough to select a trajectory by, without holding its steps."""

    id: str
    window_id: str
    scenario_id: str | None
    archetype: str | None
    start: datetime | None
    step_count: int
    is_training_data: bool
    is_evaluation: bool
    served_by: str | None = None
    """For captured calls, the name in the registry of the model that answered."""
    awaits_reward: bool = False
    """Whether this is a captured trajectory that has no reward yet."""
    is_unfinished: bool = False
    is_corrected: bool = False
    """Whether a person has overruled one of its answers, or kept one for a test."""

    @classmethod
    def of(cls, logged: Logged) -> Self:
        return cls(**{name: getattr(logged, name) for name in (*LOGGED_FIELDS, "is_unfinished")})


LOGGED_FIELDS = tuple(name for name in Entry._fields if name not in Entry._field_defaults)
"""The fields that an entry shares with `Logged`, and with the table of trajectories."""


def paged(
    database: Database, query: sql.Select[Any], key: sql.Column[str], ids: Collection[str] | None
) -> Iterator[sql.Row[Any]]:
    """The rows with these keys, or all, a few in each transaction so that no lock is held long."""
    keys = sorted((row[0] for row in database.rows(sql.select(key))) if ids is None else ids)
    for start in range(0, len(keys), _PAGE_ROWS):
        yield from database.rows(
            query.where(key.in_(keys[start : start + _PAGE_ROWS])).order_by(key)
        )


def restore(text: str, origin: str) -> Logged | DataError:
    """Read a stored record, which another program may have damaged."""
    try:
        return to_logged(text, parse_json(text, mend=True), origin)
    except DataError as error:
        return DataError(error.problem, origin, error.field)


def difference(ours: Any, theirs: Any, tolerance: float = 0.0, field: str = "") -> str | None:
    """The first field that differs, such as ``steps[2].reward``, or ``None``.

    Numbers, and times in seconds, count as equal within the tolerance.
    """
    if ours == theirs:
        return None
    if is_dataclass(ours) and is_dataclass(theirs):
        ours, theirs = vars(ours), vars(theirs)
    if isinstance(ours, Mapping) and isinstance(theirs, Mapping):
        names = {**ours, **theirs}
        parts = [(ours.get(n), theirs.get(n), f"{field}.{n}" if field else n) for n in names]
    elif isinstance(ours, list | tuple) and type(ours) is type(theirs) and len(ours) == len(theirs):
        parts = [(ours[n], theirs[n], f"{field}[{n}]") for n in range(len(ours))]
    else:
        return None if _close(ours, theirs, tolerance) else field
    found = (difference(one, other, tolerance, name) for one, other, name in parts)
    return next((name for name in found if name is not None), None)


def _close(ours: Any, theirs: Any, tolerance: float) -> bool:
    if isinstance(ours, datetime) and isinstance(theirs, datetime):
        return abs(ours - theirs).total_seconds() <= tolerance
    if not (isinstance(ours, int | float) and isinstance(theirs, int | float)):
        return False
    try:
        return abs(ours - theirs) <= tolerance or (math.isnan(ours) and math.isnan(theirs))
    except OverflowError:
        return False


@runtime_checkable
class Table(Protocol):
    """A table that trajectories can be imported into. `Store` documents the methods."""

    name: str

    def add(self, batch: Sequence[Logged]) -> dict[str, DataError | None]: ...

    def refusals(self, batch: Sequence[Logged]) -> dict[str, DataError]: ...

    def compare(self, batch: Sequence[Logged], tolerance: float = 0.0) -> dict[str, str | None]: ...

    def entries(self, since: datetime | None = None) -> Iterator[Entry | DataError]: ...

    def read(self, ids: Collection[str] | None = None) -> Iterator[Logged | DataError]: ...

    def close(self) -> None: ...
