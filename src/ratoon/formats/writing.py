"""Write rows as JSON lines, CSV or Parquet, so that a crash leaves the file whole or absent."""

import csv
import gzip
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TextIO

from ratoon.core.files import replacing, sync
from ratoon.formats.formulas import guard_formula
from ratoon.formats.json_text import to_json
from ratoon.formats.parquet import WHOLE_RECORD, Column, write_parquet


def suffix_of(path: Path) -> str:
    """The suffix that names a file's format, which comes before any ``.gz``."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def write_rows(
    path: Path, rows: Iterable[Mapping[str, Any]], columns: Mapping[str, Column], *, as_csv: bool
) -> None:
    """Stream rows into a file: Parquet if it is named so, and gzipped text if it ends in .gz."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, shared=True) as draft:
        if suffix_of(path) == ".parquet":
            write_parquet(draft, rows, columns)
        else:
            opener = gzip.open if path.suffix.lower() == ".gz" else open
            with opener(draft, "wt", encoding="utf-8", newline="") as file:
                if as_csv:
                    _write_csv(file, rows, list(columns))
                else:
                    file.writelines(f"{_line(row)}\n" for row in rows)
        sync(draft)


def _line(row: Mapping[str, Any]) -> str:
    return row.get(WHOLE_RECORD) or to_json({k: v for k, v in row.items() if v is not None})


def _write_csv(file: TextIO, rows: Iterable[Mapping[str, Any]], names: list[str]) -> None:
    csv.writer(file).writerow(names)
    # Quoted, a cell stays whole in a spreadsheet that expects another separator.
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    for row in rows:
        cells = map(row.get, names)
        writer.writerow(guard_formula(cell) if isinstance(cell, str) else cell for cell in cells)
