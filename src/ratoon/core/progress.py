"""Progress reporting. Notices and warnings go to the ``ratoon`` logger."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

PASSING = {"is_passing": True}
"""The ``extra`` of a warning about the moment, which says nothing about a result."""

_WARNING_LISTENERS: list[Callable[[str], None]] = []


class Progress(Protocol):
    """A callback that is told how much of an activity is done."""

    def __call__(self, activity: str, done: int, total: int, detail: str = "") -> None: ...


def no_progress(activity: str, done: int, total: int, detail: str = "") -> None:
    """A `Progress` that shows nothing."""


def in_time(seconds: float) -> str:
    """A duration in rounded words, such as "about 5 minutes"."""
    minutes = round(seconds / 60)
    if minutes < 2:
        return "about a minute" if minutes else "less than a minute"
    return f"about {minutes} minutes" if minutes < 100 else f"about {seconds / 3600:.1f} hours"


def counted(size: int, one: str, many: str | None = None) -> str:
    """A number with its noun, as in "1 call" and "2,000 calls"."""
    return f"{size:,} {one if size == 1 else many or one + 's'}"


def printable(text: str) -> str:
    """The text with control characters escaped, except tabs and line feeds."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


@contextmanager
def listening_to_warnings(listener: Callable[[str], None]) -> Iterator[None]:
    """Also give a listener each warning that is logged in the block, but for `PASSING` ones."""
    _WARNING_LISTENERS.append(listener)
    try:
        yield
    finally:
        _WARNING_LISTENERS.remove(listener)


class PrintableLog(logging.Handler):
    """Escapes control characters for later handlers. A filter would not see child loggers."""

    def emit(self, record: logging.LogRecord) -> None:
        record.msg, record.args = printable(record.getMessage()), None
        if record.levelno >= logging.WARNING and not vars(record).keys() & PASSING:
            for listener in _WARNING_LISTENERS:
                listener(record.msg)
        is_alone = logging.getLogger("ratoon").handlers == [self] and not logging.root.handlers
        if is_alone and logging.lastResort and record.levelno >= logging.lastResort.level:
            logging.lastResort.handle(record)  # as Python would, had it found no handler
