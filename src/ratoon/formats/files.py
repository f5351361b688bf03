"""Read a whole file, setting its broken records aside."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ratoon.core.errors import DataError
from ratoon.formats.chat_records import to_chat_row
from ratoon.formats.json_files import too_long
from ratoon.formats.json_text import Snippet
from ratoon.formats.opening import file_records
from ratoon.formats.preferences import to_preference_row
from ratoon.formats.rows import ChatRow, PreferenceRow, Reading, Record

T = TypeVar("T")

_REFUSALS_SHOWN = 3


def read_records(path: Path) -> Reading[Record]:
    """Read JSON objects, or the rows of a CSV file with a header, whatever their fields.

    Raises:
        DataError: The file cannot be read or has no usable record.
    """
    return _require_rows(_read(path, (), lambda record: record), path)


def read_chats(path: Path, *, min_score: float | None = None) -> Reading[ChatRow]:
    """Read conversations or prompts, dropping those with a score below ``min_score``.

    Raises:
        DataError: The file cannot be read or has no usable row.
    """
    read = _read(path, ("prompt", "messages"), to_chat_row)
    rows = [
        row for row in read.rows if min_score is None or row.score is None or row.score >= min_score
    ]
    return _require_rows(Reading(rows, read.refused, len(read.rows) - len(rows)), path)


def read_preferences(path: Path) -> Reading[PreferenceRow]:
    """Read rows of ``prompt``, ``chosen`` and ``rejected``, each given as text or as messages.

    Raises:
        DataError: The file cannot be read or has no usable row.
    """
    return _require_rows(_read(path, ("prompt", "chosen"), to_preference_row), path)


def _read(path: Path, known_columns: tuple[str, ...], convert: Callable[[Record], T]) -> Reading[T]:
    reading: Reading[T] = Reading([], [])
    item: Snippet | Record | DataError
    for item in file_records(path, known_columns, too_long):
        if isinstance(item, DataError):
            reading.refused.append(item)
            continue
        try:
            record = Record(item.fields(), item.origin) if isinstance(item, Snippet) else item
            reading.rows.append(convert(record))
        except DataError as error:
            origin = error.origin or item.origin
            reading.refused.append(DataError(error.problem, origin, error.field))
    return reading


def _require_rows(reading: Reading[T], path: Path) -> Reading[T]:
    if reading.rows:
        return reading
    causes = []
    if reading.below_min_score:
        causes.append(f"{reading.below_min_score} below the minimum score")
    if reading.refused:
        first = "".join(f"\n  {error}" for error in reading.refused[:_REFUSALS_SHOWN])
        causes.append(f"{len(reading.refused)} refused, starting with{first}")
    raise DataError(f"no usable row: {'; '.join(causes) or 'it holds no records'}", str(path))
