"""What Ratoon's table and Babylon's have in common."""

from collections.abc import Collection, Iterator
from typing import Any

import sqlalchemy as sql

from ratoon.core.errors import DataError
from ratoon.formats import Logged
from ratoon.formats.json_text import parse_json
from ratoon.formats.logged import to_logged
from ratoon.store.database import Database

MAX_ID_CHARS = 256
"""PostgreSQL cannot index a much longer key."""

_PAGE = 50


def paged(
    database: Database, query: sql.Select[Any], key: sql.Column[str], ids: Collection[str] | None
) -> Iterator[sql.Row[Any]]:
    """The rows with these keys, or all, a few in each transaction so that no lock is held long."""
    keys = sorted((row[0] for row in database.rows(sql.select(key))) if ids is None else ids)
    for start in range(0, len(keys), _PAGE):
        yield from database.rows(query.where(key.in_(keys[start : start + _PAGE])).order_by(key))


def restore(text: str, origin: str) -> Logged | DataError:
    """Read a stored record, which another program may have damaged."""
    try:
        return to_logged(text, parse_json(text, mend=True), origin)
    except DataError as error:
        return DataError(error.problem, origin, error.field)
