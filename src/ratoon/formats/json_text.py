"""The text of one JSON value, how it is parsed, and the bounds on one record."""

import json
import re
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import jiter

from ratoon.core.errors import DataError

MAX_RECORD_CHARS = 10_000_000
MAX_CSV_CHARS = 250_000_000

MAX_DEPTH = 200
"""The depth limit of jiter, so that a record which jiter parses needs no separate check."""

TOO_LONG = f"the record is longer than {MAX_RECORD_CHARS:,} characters"
TOO_DEEP = f"the JSON is nested more than {MAX_DEPTH} levels deep"
NOT_UTF8 = "is not UTF-8 text; save it as UTF-8"
SURROGATE = re.compile("[\ud800-\udfff]")


def is_too_deep(value: Any, depth: int = MAX_DEPTH) -> bool:
    """Whether a value lies inside more than ``depth`` lists and objects."""
    level = [value]
    for _ in range(depth + 1):
        level = [
            child
            for item in level
            if isinstance(item, dict | list)
            for child in (item.values() if isinstance(item, dict) else item)
        ]
    return bool(level)


@dataclass(frozen=True)
class Snippet:
    """The text of one record, and where it starts."""

    text: str
    path: Path
    line: int
    as_held: str = ""
    """For a Parquet row that `restored` changed, its JSON text before that. Ids are hashed from
    it."""

    @property
    def origin(self) -> str:
        return f"{self.path}:{self.line}"

    def fields(self, *, mend: bool = False) -> dict[str, Any]:
        """Parse the record as `parse_json` does, or raise a ``DataError`` with its origin."""
        try:
            value = parse_json(self.text, mend=mend)
        except DataError as error:
            line = self.line + getattr(error.__cause__, "lineno", 1) - 1
            raise DataError(error.problem, f"{self.path}:{line}") from None
        if not isinstance(value, dict):
            raise DataError("a record must be a JSON object, in { }", self.origin)
        return value


def parse_json(text: str, *, mend: bool = False) -> Any:
    """Parse one JSON value that is within the limits, or raise ``DataError``.

    With ``mend``, half a surrogate pair is read as U+FFFD, the replacement character.
    """
    if len(text) > MAX_RECORD_CHARS:
        raise DataError(TOO_LONG)
    try:
        return jiter.from_json(text.encode(), catch_duplicate_keys=True)
    except UnicodeEncodeError:
        raise DataError(NOT_UTF8) from None
    except ValueError:
        pass  # The standard parser is slower, but accepts lone surrogates and has better errors.
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
    except DataError:
        raise
    except (RecursionError, ValueError) as error:
        raise DataError(describe_fault(error)) from error
    if is_too_deep(value):
        raise DataError(TOO_DEEP)
    if mend:
        return json.loads(SURROGATE.sub("\ufffd", json.dumps(value, ensure_ascii=False)))
    return value


def to_json(value: Any) -> str:
    """One line of JSON that has a UTF-8 encoding, whatever its strings hold."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_spelled)
    return text.encode(errors="backslashreplace").decode()


def describe_fault(error: RecursionError | ValueError) -> str:
    """Say why the standard parser failed."""
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg}: column {error.colno})"
    return "a number has too many digits"


def _spelled(value: object) -> str:
    return value.isoformat() if isinstance(value, datetime) else str(value)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise DataError(f"the key {key!r} occurs more than once in an object")
    return fields
