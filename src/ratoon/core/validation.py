"""Pydantic validation that reports in Ratoon's terms."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

from pydantic import TypeAdapter, ValidationError

from ratoon.core.errors import DataError

_NOT_A_TIME = "must be a time like 2026-01-31T09:05:00Z, or Unix milliseconds"
PROBLEMS = {
    "missing": "is missing",
    "too_short": "is empty",
    "string_type": "must be text",
    "string_unicode": "holds half a surrogate pair, which no tokenizer can encode",
    "list_type": "must be a list",
    "dict_type": "must be an object",
    "model_type": "must be an object",
    "float_type": "must be a number",
    "float_parsing": "must be a number",
    "finite_number": "must be a finite number",
    "bool_type": "must be true or false",
    "bool_parsing": "must be true or false",
    "datetime_type": _NOT_A_TIME,
    "datetime_parsing": _NOT_A_TIME,
    "datetime_from_date_parsing": _NOT_A_TIME,
}

T = TypeVar("T")


class _ValidationError(Protocol):
    """A ``ValidationError`` of pydantic or of FastAPI."""

    def errors(self) -> Sequence[Any]: ...


def first_fault(error: _ValidationError, origin: str = "", within: str = "") -> DataError:
    """The first validation error as a `DataError`, with ``within`` before its field's path."""
    fault = error.errors()[0]
    path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in fault["loc"])
    problem = PROBLEMS.get(fault["type"], fault["msg"].removeprefix("Value error, "))
    return DataError(problem, origin, (within + path).lstrip("."))


def validate(adapter: TypeAdapter[T], value: Any, field: str = "") -> T:
    """Validate the value of ``field``, or raise a ``DataError`` with the path of its fault."""
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        raise first_fault(error, within=field) from None


def encodable(value: T) -> T:
    """Refuse a JSON value that holds, at any depth, text without a UTF-8 encoding."""
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            raise DataError(PROBLEMS["string_unicode"]) from None
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            encodable(item)
    return value
