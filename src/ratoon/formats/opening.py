"""Open a file of any supported kind, and find the text of its records."""

import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from ratoon.core.errors import DataError
from ratoon.formats.csv_files import csv_records
from ratoon.formats.json_files import is_json, json_snippets
from ratoon.formats.json_text import NOT_UTF8, SURROGATE, Snippet
from ratoon.formats.limits import MAX_CSV_CHARS
from ratoon.formats.parquet import PARQUET_MAGIC, parquet_snippets
from ratoon.formats.rows import Record
from ratoon.formats.scanner import Scanner

T = TypeVar("T")

_GZIP_MAGIC = b"\x1f\x8b"
_SQLITE_MAGIC = b"SQLite format 3\0"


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
    with _explaining(path), path.open("rb") as file:
        start = file.peek()
        if start.startswith(_SQLITE_MAGIC):
            raise DataError(f"is a database; give it as --database-url sqlite:///{path}", str(path))
        if start.startswith(PARQUET_MAGIC):
            yield from parquet_snippets(file, path)
            return
        data = gzip.GzipFile(fileobj=file) if start.startswith(_GZIP_MAGIC) else file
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
def _explaining(path: Path) -> Iterator[None]:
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
