"""JSON records: one to a line, or laid out freely in an array or one after another."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ratoon.core.errors import DataError
from ratoon.formats.limits import MAX_RECORD_CHARS, TOO_DEEP, TOO_LONG, is_too_deep
from ratoon.formats.rows import Record

_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[\[\]{])')
_GAP = re.compile(r"[\s,]*")


def is_json(text: str, path: Path) -> bool:
    """Whether a file starts like JSON or, in case its start is damaged, is named like it."""
    return bool(_JSON_START.match(text)) or path.suffix.lower() in _SUFFIXES


def json_records(text: str, path: Path) -> Iterator[Record | DataError]:
    """Yield each record of a JSON file, or the reason why it is refused."""
    first, _, rest = text.strip().partition("\n")
    first = first.rstrip()
    is_array = first.startswith("[") and not (first.endswith("]") and rest)
    if is_array or first == "{":
        return _document_records(text.rstrip(), path, is_array)
    return _line_records(text, path)


def parse_json(text: str) -> Any:
    """Parse one JSON value that is within the limits, or raise ``DataError``."""
    if len(text) > MAX_RECORD_CHARS:
        raise DataError(TOO_LONG)
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
    except DataError:
        raise
    except (RecursionError, ValueError) as error:
        raise DataError(_describe(error)) from None
    if is_too_deep(value):
        raise DataError(TOO_DEEP)
    return value


def _line_records(text: str, path: Path) -> Iterator[Record | DataError]:
    # str.splitlines would also cut at U+2028 and the like, which JSON strings may hold.
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield _record(line, f"{path}:{number}")


def _document_records(text: str, path: Path, is_array: bool) -> Iterator[Record | DataError]:
    """Walk a document value by value, so that each record knows its line.

    A syntax error hides where the next record starts, so it fails the whole file.
    """
    decoder = json.JSONDecoder()
    end = text.index("[") + 1 if is_array else 0
    closing = "]" if is_array else ""
    line, counted = 1, 0
    while True:
        start = gap.end() if (gap := _GAP.match(text, end)) else end
        if start == len(text) - len(closing) and text.endswith(closing):
            return
        line, counted = line + text.count("\n", counted, start), start
        if start == len(text):
            raise DataError("the JSON array is never closed", f"{path}:{line}")
        try:
            _, end = decoder.raw_decode(text, start)
        except (RecursionError, ValueError) as error:
            line = error.lineno if isinstance(error, json.JSONDecodeError) else line
            raise DataError(_describe(error), f"{path}:{line}") from None
        yield _record(text[start:end], f"{path}:{line}")


def _record(text: str, origin: str) -> Record | DataError:
    try:
        value = parse_json(text)
    except DataError as error:
        return DataError(error.problem, origin)
    if not isinstance(value, dict):
        return DataError("a record must be a JSON object, in { }", origin)
    return Record(value, origin)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise DataError(f"the key {key!r} occurs more than once in an object")
    return fields


def _describe(error: RecursionError | ValueError) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg}: column {error.colno})"
    return "a number has too many digits"
