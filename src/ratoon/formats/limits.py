"""Bounds on one record, which keep a damaged file from exhausting the code that uses it."""

from typing import Any

MAX_RECORD_CHARS = 10_000_000
MAX_DEPTH = 64

TOO_LONG = f"the record is longer than {MAX_RECORD_CHARS:,} characters"
TOO_DEEP = f"the JSON is nested more than {MAX_DEPTH} levels deep"


def is_too_deep(value: Any) -> bool:
    """Whether lists and objects are nested more than ``MAX_DEPTH`` levels deep."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [
            child
            for item in containers
            for child in (item.values() if isinstance(item, dict) else item)
        ]
    return True
