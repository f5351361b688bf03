"""Pydantic validation that reports in Ratoon's terms."""

from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from ratoon.core.errors import DataError
from ratoon.core.faults import PROBLEMS, first_fault

T = TypeVar("T")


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
