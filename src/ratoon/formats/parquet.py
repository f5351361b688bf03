"""Parquet files. Values whose shape varies from row to row are kept in columns of JSON text."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal

from ratoon.core.errors import NEWER, DataError
from ratoon.formats.json_text import Snippet, to_json

Column = Literal["text", "number", "integer", "boolean", "time", "messages", "json"]

PARQUET_MAGIC = b"PAR1"

WHOLE_RECORD = "record_json"
"""A column that holds the whole record, of which the other columns are a summary."""

_VERSION_KEY, _VERSION = b"ratoon.version", b"1"
_JSON_MARK = {b"ratoon.encoding": b"json"}
_ROWS_READ_AT_ONCE = 16
_ROW_GROUP_CHARS = 8_000_000
_SCALARS: dict[type, Column] = {str: "text", float: "number", int: "integer", bool: "boolean"}


def features_of(metadata: dict[bytes, bytes]) -> Any:
    """The column features that Hugging Face ``datasets`` stored, if it wrote the file."""
    with suppress(KeyError, TypeError, ValueError):
        return json.loads(metadata[b"huggingface"])["info"]["features"]
    return None


def restored(value: Any, kind: Any, feature: Any) -> Any:
    """Convert a value of Arrow type ``kind`` back to its JSON form, and a ClassLabel to its name.

    A null looks like an absent key and is dropped. To keep a null tool argument, store
    ``arguments`` as JSON text.
    """
    import pyarrow as pa

    match value, feature:
        case int(), {"_type": "ClassLabel", "names": list(names)}:
            return names[value] if 0 <= value < len(names) else None
        case dict(), _ if pa.types.is_struct(kind):
            # A struct has the keys of all the rows, with nulls for those that this one lacked.
            features = feature if isinstance(feature, dict) else {}
            items = {k: restored(v, kind.field(k).type, features.get(k)) for k, v in value.items()}
            return {key: item for key, item in items.items() if item is not None}
        case list(), _ if pa.types.is_map(kind):
            return {str(key): restored(item, kind.item_type, None) for key, item in value}
        case list(), _ if hasattr(kind, "value_type"):
            return [restored(item, kind.value_type, _of_items(feature)) for item in value]
        case str(), _ if getattr(kind, "extension_name", "") == "arrow.json":
            with suppress(ValueError, RecursionError):
                return json.loads(value)
        case bytes(), _:
            with suppress(UnicodeDecodeError):
                return value.decode()
        case float(), _ if pa.types.is_float32(kind):
            return float(f"{value:.7g}")  # Else 0.7 becomes 0.69999999 and fails a minimum of 0.7.
    return value


def _of_items(feature: Any) -> Any:
    match feature:
        case [inner] | {"feature": inner}:
            return inner
    return None


def parquet_snippets(file: BinaryIO, path: Path) -> Iterator[Snippet]:
    """Yield each row as JSON text, with its number in place of a line."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        table = pq.ParquetFile(file, pre_buffer=False)
        schema = table.schema_arrow
        if (schema.metadata or {}).get(_VERSION_KEY, _VERSION) != _VERSION:
            raise DataError(NEWER, str(path))
        as_json = {field.name for field in schema if field.metadata == _JSON_MARK}
        kind = pa.struct({field.name: field.type for field in schema})
        features = features_of(schema.metadata or {})
        batches = table.iter_batches(_ROWS_READ_AT_ONCE, use_threads=False)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            held, text = _text(row, as_json), _text(restored(row, kind, features), as_json)
            yield Snippet(text, path, number, "" if held == text else held)
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise DataError(f"the Parquet file is damaged or cut short ({error})", str(path)) from None


def write_parquet(
    path: Path, rows: Iterable[Mapping[str, Any]], columns: Mapping[str, Column]
) -> None:
    """Write the rows a group at a time."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    types = {
        "text": pa.string(),
        "number": pa.float64(),
        "integer": pa.int64(),
        "boolean": pa.bool_(),
        "time": pa.timestamp("us", "UTC"),
        "messages": pa.list_(pa.struct({"role": pa.string(), "content": pa.string()})),
        "json": pa.string(),
    }
    as_json = {name for name, column in columns.items() if column == "json"}
    fields = [
        pa.field(name, types[column], metadata=_JSON_MARK if name in as_json else None)
        for name, column in columns.items()
    ]
    schema = pa.schema(fields, {_VERSION_KEY: _VERSION})
    with pq.ParquetWriter(path, schema, compression="zstd") as writer:
        for group in _row_groups(rows, as_json):
            writer.write_table(pa.Table.from_pylist(group, writer.schema))


def columns_of(rows: Sequence[Mapping[str, Any]]) -> dict[str, Column]:
    """For each field, the plainest kind of column that holds all its values."""
    columns: dict[str, Column] = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        kinds = {_column(row[name]) for row in rows if row.get(name) is not None}
        columns[name] = kinds.pop() if len(kinds) == 1 else "json"
    return columns


def _column(value: Any) -> Column:
    if isinstance(value, list | tuple) and all(set(item) == {"role", "content"} for item in value):
        return "messages"
    return _SCALARS.get(type(value), "json")


def _row_groups(
    rows: Iterable[Mapping[str, Any]], as_json: set[str]
) -> Iterator[list[dict[str, Any]]]:
    group, size = [], 0
    for row in rows:
        cells = {k: to_json(v) if k in as_json else v for k, v in row.items() if v is not None}
        group.append(cells)
        size += sum(len(str(cell)) for cell in cells.values())
        if size > _ROW_GROUP_CHARS:
            yield group
            group, size = [], 0
    if group:
        yield group


def _text(row: dict[str, Any], as_json: set[str]) -> str:
    if isinstance(whole := row.get(WHOLE_RECORD), str):
        return whole
    fields = (
        f"{to_json(name)}:{value if name in as_json else to_json(value)}"
        for name, value in row.items()
        if value is not None
    )
    return f"{{{','.join(fields)}}}"
