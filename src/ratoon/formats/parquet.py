"""Parquet files. Values whose shape varies from row to row are kept in columns of JSON text."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ratoon.core.errors import DataError
from ratoon.formats.json_text import Snippet, to_json

PARQUET_MAGIC = b"PAR1"
WHOLE_RECORD = "record_json"
"""A column that holds the whole record, of which the other columns are a summary."""

_ROWS_AT_ONCE = 64


def parquet_snippets(file: BinaryIO, path: Path) -> Iterator[Snippet]:
    """Yield each row as JSON text, with its number in place of a line."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        batches = pq.ParquetFile(file, pre_buffer=False).iter_batches(_ROWS_AT_ONCE)
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield Snippet(_text(row), path, number)
    except pa.ArrowException as error:
        raise DataError(f"the Parquet file is damaged or cut short ({error})", str(path)) from None


def _text(row: dict[str, Any]) -> str:
    if isinstance(whole := row.get(WHOLE_RECORD), str):
        return whole
    return to_json({name: value for name, value in row.items() if value is not None})
