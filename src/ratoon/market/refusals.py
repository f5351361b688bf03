"""Checks on an action. They all come before it changes anything."""

import reprlib
from collections.abc import Collection
from typing import Any

from ratoon.core.actions import as_number

Details = dict[str, Any]
"""What an action that passes them reports."""

CENT = 0.01

_LISTED = 8
_LONGEST_TEXT = 280


class RefusalError(Exception):
    """Why an action cannot be done, in words for the agent."""


def one_of(name: str | None, names: Collection[str], what: str) -> str:
    """A name that is exactly one of these."""
    if name is None or name not in names:
        hint = f"choose {' or '.join(names)}" if 0 < len(names) <= _LISTED else ""
        raise RefusalError(f"there is no {what} {reprlib.repr(name)}{hint and '; '}{hint}")
    return name


def money(amount: object, most: float, limit: str) -> float:
    """A sum from a cent up to a limit, which the refusal names."""
    if (number := as_number(amount)) is None or number < CENT:
        raise RefusalError(f"the amount must be a number, and at least {CENT}")
    if number > most:
        raise RefusalError(f"{number:g} is more than {limit} of {most:.2f}")
    return number


def short_text(text: str | None) -> str:
    """Text on one line, so that it cannot pass for more than one notice."""
    if len(line := " ".join((text or "").split())) > _LONGEST_TEXT:
        raise RefusalError(f"the text is longer than {_LONGEST_TEXT} characters")
    return line
