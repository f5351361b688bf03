"""Opening a file of any supported kind and reading it whole, with broken records set aside."""

import gzip
import io
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, TypeVar

from ratoon.core.errors import DataError
from ratoon.formats.chats import PROMPT_ROLES, to_chat_row, to_preference_row
from ratoon.formats.csv_files import csv_records
from ratoon.formats.json_files import Scanner, is_json, json_snippets, too_long
from ratoon.formats.json_text import MAX_CSV_CHARS, NOT_UTF8, SURROGATE, Snippet
from ratoon.formats.parquet import PARQUET_MAGIC, parquet_snippets
from ratoon.formats.rows import (
    NAMES,
    ChatRow,
    PreferenceRow,
    Reading,
    Record,
    is_blank,
    with_columns,
)
from ratoon.formats.scores import reaching

T = TypeVar("T")

_GZIP_MAGIC = b"\x1f\x8b"
_SQLITE_MAGIC = b"SQLite format 3\0"

Columns = Mapping[str, str] | None
"""Maps a role, such as ``prompt``, to the file's column for it, or to "" for no column."""

_REFUSALS_SHOWN = 3
_PROMPT_COLUMNS = tuple(name for role in PROMPT_ROLES for name in NAMES[role])
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")


def file_records(
    path: Path, known_columns: tuple[str, ...], split: Callable[[Scanner], Iterator[T]]
) -> Iterator[Snippet | Record | DataError | T]:
    """Yield JSON and Parquet records as text, CSV rows as fields, and refusals.

    Args:
        path: The file, which may be gzipped.
        known_columns: As for `csv_records`.
        split: As for `json_snippets`.

    Raises:
        DataError: The file, or the rest of it, cannot be read.
    """
    with _as_data_errors(path), path.open("rb") as file:
        start = file.peek()
        if start.startswith(_SQLITE_MAGIC):
            raise DataError(f"is a database; give it as --database-url sqlite:///{path}", str(path))
        if start.startswith(PARQUET_MAGIC):
            yield from parquet_snippets(file, path)
            return
        data = gzip.GzipFile(fileobj=file) if start.startswith(_GZIP_MAGIC) else file
        yield from text_records(data, path, known_columns, split)


def text_records(
    data: IO[bytes] | gzip.GzipFile,
    path: Path,
    known_columns: tuple[str, ...],
    split: Callable[[Scanner], Iterator[T]],
) -> Iterator[Snippet | Record | DataError | T]:
    """As `file_records`, for the bytes of a JSON or CSV file that is open already."""
    # Bytes that are not UTF-8 become surrogates, so that only their own record is refused.
    with io.TextIOWrapper(data, encoding="utf-8-sig", errors="surrogateescape") as text:
        scanner = Scanner(text, path)
        _require_utf8(scanner.ahead(1), path)
        if is_json(scanner):
            yield from json_snippets(scanner, split)
        else:
            yield from csv_records(_whole_text(scanner), path, known_columns)


def _whole_text(scanner: Scanner) -> str:
    text = scanner.ahead(MAX_CSV_CHARS + 1)
    if len(text) > MAX_CSV_CHARS:
        problem = f"is longer than the {MAX_CSV_CHARS:,} characters that a CSV file may have"
        raise DataError(f"{problem}; use JSON lines", str(scanner.path))
    _require_utf8(text, scanner.path)
    return text


def _require_utf8(text: str, path: Path) -> None:
    if found := SURROGATE.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise DataError(NOT_UTF8, f"{path}:{line}")


@contextmanager
def _as_data_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise DataError("no such file", str(path)) from None
    except IsADirectoryError:
        raise DataError("is a folder; name a file in it", str(path)) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DataError(f"the gzip file is damaged or cut short ({error})", str(path)) from None
    except OSError as error:
        raise DataError(f"cannot be read: {error.strerror or error}", str(path)) from None


def read_records(
    path: Path, *, columns: Columns = None, limit: int | None = None
) -> Reading[Record]:
    """Read JSON objects, or the rows of a CSV file with a header, whatever their fields.

    Args:
        path: The file.
        columns: Each record has these columns under their new names as well.
        limit: Stop after this many records.

    Raises:
        DataError: The file cannot be read, lacks one of ``columns`` or has no usable record.
    """
    return read_rows(path, lambda record: record, (), columns, limit)


def read_chats(
    path: Path, *, min_score: float | None = None, columns: Columns = None
) -> Reading[ChatRow]:
    """Read conversations or prompts, dropping those with a score below ``min_score``.

    Raises:
        DataError: The file cannot be read, lacks one of ``columns`` or has no usable row.
    """
    read = read_rows(path, lambda r: to_chat_row(_only_text(r)), _PROMPT_COLUMNS, columns)
    if min_score is None:
        return read
    rows = reaching(read.rows, min_score, path, named="score" in (columns or {}))
    return _require_rows(replace(read, rows=rows, below_min_score=len(read.rows) - len(rows)), path)


def read_preferences(path: Path, *, columns: Columns = None) -> Reading[PreferenceRow]:
    """Read rows of ``prompt``, ``chosen`` and ``rejected``, each given as text or as messages.

    Raises:
        DataError: The file cannot be read, lacks one of ``columns`` or has no usable row.
    """
    known = (*_PROMPT_COLUMNS, *NAMES["chosen"])
    return read_rows(path, lambda record: to_preference_row(_only_text(record)), known, columns)


def _only_text(record: Record) -> Record:
    """Refuse a record with media: training on answers about unseen images teaches hallucination."""
    for name in _MEDIA if record.columns.keys().isdisjoint(PROMPT_ROLES) else ():
        if not is_blank(record.fields.get(name)):
            raise DataError(
                "the model reads only text. If the answer needs no more, name the prompt's column, "
                "as in --columns prompt=NAME or --columns messages=NAME",
                field=name,
            )
    return record


def read_rows(
    path: Path,
    convert: Callable[[Record], T],
    known_columns: Sequence[str] = (),
    columns: Columns = None,
    limit: int | None = None,
) -> Reading[T]:
    """Convert each record of a file.

    Args:
        path: The file.
        convert: Refuses a record by raising `DataError`, which need not name the origin.
        known_columns: Names that mark a CSV file's header, as those in ``columns`` do.
        columns: Each record has these columns under their new names as well.
        limit: Stop after this many records, once each of ``columns`` has been seen.

    Raises:
        DataError: The file cannot be read, lacks one of ``columns`` or has no usable row.
    """
    reading: Reading[T] = Reading([], [])
    missing = {role: name for role, name in (columns or {}).items() if name}
    present: dict[str, None] = {}
    for count, item in enumerate(_records(path, (*known_columns, *missing.values()))):
        is_wanted = limit is None or count < limit
        if columns and isinstance(item, Record):
            present |= dict.fromkeys(item.fields if missing else ())
            item = with_columns(item, columns)
            missing = {role: name for role, name in missing.items() if not item.columns[role]}
        if not is_wanted:
            if not missing:
                break
        elif isinstance(item, DataError):
            reading.refused.append(item)
        else:
            try:
                reading.rows.append(convert(item))
            except DataError as error:
                reading.refused.append(DataError(error.problem, item.origin, error.field))
    if missing and present:
        lacking = " or ".join(f"{name!r} (for {role})" for role, name in missing.items())
        listing = ", ".join(map(repr, present))
        raise DataError(f"has no column {lacking}; its columns are {listing}", str(path))
    return _require_rows(reading, path)


def _records(path: Path, known_columns: tuple[str, ...]) -> Iterator[Record | DataError]:
    item: Snippet | Record | DataError
    for item in file_records(path, known_columns, too_long):
        try:
            yield Record(item.fields(), item.origin) if isinstance(item, Snippet) else item
        except DataError as error:
            yield error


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
