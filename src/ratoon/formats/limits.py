"""Bounds on one record, which keep a damaged file from exhausting the code that uses it."""

from typing import Any

MAX_RECORD_CHARS = 10_000_000
MAX_CSV_CHARS = 250_000_000
MAX_DEPTH = 200
"""As deep as jiter parses, so that a record which it accepts needs no further look."""

TOO_LONG = f"the record is longer than {MAX_RECORD_CHARS:,} characters"
TOO_DEEP = f"the JSON is nested more than {MAX_DEPTH} levels deep"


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
