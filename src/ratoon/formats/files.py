"""Read a whole file, setting its broken records aside."""

from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from ratoon.core.errors import DataError
from ratoon.formats.chat_records import to_chat_row
from ratoon.formats.csv_files import csv_records
from ratoon.formats.json_files import is_json, json_records
from ratoon.formats.rows import ChatRow, Reading, Record

T = TypeVar("T")

_REFUSALS_SHOWN = 3


def read_records(path: Path) -> Reading[Record]:
    """Read JSON objects, or the rows of a CSV file with a header, whatever their fields.

    Raises:
        DataError: The file cannot be read or has no usable record.
    """
    items = list(_records(path))
    rows = [item for item in items if isinstance(item, Record)]
    refused = [item for item in items if isinstance(item, DataError)]
    return _require_rows(Reading(rows, refused), path)


def read_chats(path: Path, *, min_score: float | None = None) -> Reading[ChatRow]:
    """Read conversations or prompts, dropping those with a score below ``min_score``.

    Raises:
        DataError: The file cannot be read or has no usable row.
    """
    rows: list[ChatRow] = []
    refused: list[DataError] = []
    below_min_score = 0
    for item in _records(path, known_columns=("prompt", "messages")):
        if isinstance(item, DataError):
            refused.append(item)
            continue
        try:
            row = to_chat_row(item)
        except DataError as error:
            refused.append(DataError(error.problem, item.origin, error.field))
            continue
        if min_score is not None and row.score is not None and row.score < min_score:
            below_min_score += 1
        else:
            rows.append(row)
    return _require_rows(Reading(rows, refused, below_min_score), path)


def _records(path: Path, known_columns: tuple[str, ...] = ()) -> Iterator[Record | DataError]:
    text = _read_text(path)
    if is_json(text, path):
        return json_records(text, path)
    return csv_records(text, path, known_columns)


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise DataError("no such file", str(path)) from None
    except IsADirectoryError:
        raise DataError("is a folder; name a file in it", str(path)) from None
    except OSError as error:
        raise DataError(f"cannot be read: {error.strerror}", str(path)) from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DataError("is not UTF-8 text; save it as UTF-8", f"{path}:{line}") from None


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
