"""CSV records: the header, the separator, and the rows below with every value as text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ratoon.core.errors import DataError
from ratoon.formats.json_text import MAX_RECORD_CHARS, TOO_LONG
from ratoon.formats.rows import Record, plain

_LIKE_A_FORMULA = re.compile(r"'*([\t\r]|\s*[=+\-@])")
_SEPARATORS = ",;\t|"
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)
_LINES_SEARCHED = 100

_Rows = dict[int, list[str]]
"""Rows that are not empty, by the index of the line at which they start."""

_MAX_BROKEN_QUOTES = 100
_BROKEN_QUOTE = 'a quote is not closed, or a quote inside a quoted cell is not doubled ("")'
_NUMBER = re.compile(r"\s*-?\d+([.,]\d+)?\s*")
_DECIMAL_COMMA = re.compile(r"\s*[-\N{MINUS SIGN}]?(0,\d+|\d+,(\d\d?|\d{4,}))\s*")


def guard_formula(cell: str) -> str:
    """Prefix ' to a formula-like cell, even one that has it already, so this can be undone."""
    return f"'{cell}" if _LIKE_A_FORMULA.match(cell) else cell


def unguard_formula(cell: str) -> str:
    """Undo `guard_formula`."""
    return cell.removeprefix("'") if _LIKE_A_FORMULA.match(cell) else cell


@dataclass(frozen=True)
class Header:
    """The column names, with "" for a column that has none, and how the rows are written."""

    names: list[str]
    line: int
    separator: str
    space_after_separator: bool


def column_name(cell: str) -> str:
    """Spell a header cell as a field name."""
    return "_".join(cell.lower().split())


def column_names(cells: list[str]) -> list[str]:
    """Spell header cells as field names, and drop the empty ones at the end."""
    names = list(map(column_name, cells))
    while names and not names[-1]:
        names.pop()
    return names


def find_header(lines: list[str], known_columns: tuple[str, ...]) -> Header | None:
    """Find the first row that names a known column or, failing that, is not a title."""
    head, separators = lines[:_LINES_SEARCHED], _SEPARATORS
    if declared := _SEPARATOR_LINE.fullmatch(head[0]):
        head[0], separators = "\n", declared[1]
    tables = {separator: _rows(head, separator) for separator in separators}
    if not all(tables.values()):
        return None

    wanted = set(map(plain, known_columns))
    # A lone cell such as "Conversations" is a title if a wider row names a known column too.
    known = [
        (sum(map(bool, column_names(cells))) == 1, index, -len(cells), rank, separator)
        for rank, (separator, rows) in enumerate(tables.items())
        for index, cells in rows.items()
        if not wanted.isdisjoint(map(plain, cells))
    ]
    if known:
        _, index, _, _, separator = min(known)
    else:
        separator = max(tables, key=lambda separator: _regularity(tables[separator]))
        index = _below_titles(tables[separator])
    names = column_names(tables[separator][index])
    return Header(names, index + 1, separator, f"{separator} " in lines[index])


def _rows(lines: list[str], separator: str) -> _Rows:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows, start = {}, 0
    for cells in reader:
        if any(cell.strip() for cell in cells):
            rows[start] = cells
        start = reader.line_num
    return rows


def _usual_width(rows: _Rows) -> tuple[int, int]:
    """The most frequent number of cells above one, and how many rows have it."""
    widths = Counter(len(cells) for cells in rows.values() if len(cells) > 1)
    return widths.most_common(1)[0] if widths else (1, 0)


def _regularity(rows: _Rows) -> tuple[int, int]:
    width, count = _usual_width(rows)
    return count, width


def _below_titles(rows: _Rows) -> int:
    """The first row that is not a title, which is a lone cell above a wider table.

    A bare word directly above the rows is the header of a one-column table. Were it skipped,
    a first row with a comma in its text would silently become the header.
    """
    width, count = _usual_width(rows)
    if count * 2 >= len(rows) or count > 2:
        for index, cells in rows.items():
            is_lone = sum(bool(cell.strip()) for cell in cells) == 1 < width
            is_name = len(cells) == 1 and cells[0].strip().isidentifier() and index + 1 in rows
            if is_name or not is_lone:
                return index
    return min(rows)


def csv_records(
    text: str, path: Path, known_columns: tuple[str, ...]
) -> Iterator[Record | DataError]:
    """Give each row of a CSV file, or the reason why it is refused.

    Args:
        text: The content of the file.
        path: Its name, for origins.
        known_columns: Names that mark a row as the header, whatever stands above it.
    """
    lines = io.StringIO(text).readlines()
    with _field_size_limit(len(text)):
        header = find_header(lines, known_columns) if lines else None
        if header is None:
            return iter(())
        for name, count in Counter(header.names).items():
            if name and count > 1:
                raise DataError("two columns have this name", f"{path}:{header.line}", name)
        items = list(_records(lines, header, path))
    commas = frozenset(
        name
        for item in items
        if isinstance(item, Record)
        for name, cell in item.fields.items()
        if _DECIMAL_COMMA.fullmatch(cell)
    )
    return (replace(i, comma_columns=commas) if isinstance(i, Record) else i for i in items)


@contextmanager
def _field_size_limit(size: int) -> Iterator[None]:
    """Lift the csv module's limit on a cell, which is shared by the whole process."""
    previous = csv.field_size_limit(max(size, csv.field_size_limit()))
    try:
        yield
    finally:
        csv.field_size_limit(previous)


def _records(lines: list[str], header: Header, path: Path) -> Iterator[Record | DataError]:
    start, broken_quotes = header.line, 0
    while start < len(lines):
        origin = f"{path}:{start + 1}"
        cells, end = _row_at(start, lines, header)
        if cells is None:
            # Each one may have cost a scan to the end of the file.
            broken_quotes += 1
            if broken_quotes > _MAX_BROKEN_QUOTES:
                raise DataError(f"in over {_MAX_BROKEN_QUOTES} rows {_BROKEN_QUOTE}", origin)
            yield DataError(_BROKEN_QUOTE, origin)
        elif sum(map(len, lines[start:end])) > MAX_RECORD_CHARS:
            yield DataError(TOO_LONG, origin)
        elif column_names(cells) not in ([], header.names):
            yield _record(cells, header, origin)
        start = end


def _row_at(start: int, lines: list[str], header: Header) -> tuple[list[str] | None, int]:
    """The cells of a row, or None if its quotes are broken, and where the next row starts."""
    reader = csv.reader(
        (lines[index] for index in range(start, len(lines))),
        delimiter=header.separator,
        skipinitialspace=header.space_after_separator,
        strict=True,
    )
    try:
        cells = next(reader)
    except csv.Error:
        return None, start + 1
    end = start + reader.line_num
    if end > start + 1 and _are_separate_rows(lines[start:end], header):
        return None, start + 1
    return cells, end


def _are_separate_rows(lines: list[str], header: Header) -> bool:
    """Whether a multi-line row is really several rows that two stray quotes have joined.

    This is detected only if every line has all the columns, with a number in the same column.
    """
    rows = [line.split(header.separator) for line in lines]
    return all(len(row) == len(header.names) for row in rows) and any(
        all(map(_NUMBER.fullmatch, column)) for column in zip(*rows, strict=True)
    )


def _record(cells: list[str], header: Header, origin: str) -> Record | DataError:
    width = len(header.names)
    counts = f"the row has {len(cells)} cells but the header on line {header.line} has {width}"
    if len(cells) < width:
        return DataError(counts, origin)
    if any(cell.strip() for cell in cells[width:]):
        return DataError(f"{counts}; put quotes around a cell with {header.separator!r}", origin)
    pairs = zip(header.names, cells, strict=False)
    return Record({name: unguard_formula(cell) for name, cell in pairs if name}, origin)
