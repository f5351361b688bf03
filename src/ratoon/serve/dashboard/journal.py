"""Reading ``metrics.jsonl`` and ``rollouts.jsonl`` while a run writes them, at any size."""

import io
import json
import math
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

Line = dict[str, Any]


class Place(NamedTuple):
    """What the lines of both files are in the order of."""

    step: float
    group: int = 0

    @staticmethod
    def of(line: Line) -> "Place":
        return Place(line["step"], line.get("group", 0))


END = Place(math.inf)


class SortedLines:
    """Finds lines by bisection, and so reads little besides those that are asked for."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def before(self, place: Place) -> Line | None:
        """The last line before a place."""
        with opened(self._path) as file:
            offset = _offset(file, place)
            return _first(file, offset - 1) if offset else None

    def first(self, place: Place) -> Line | None:
        """The first line at a place or after it."""
        with opened(self._path) as file:
            return _first(file, _offset(file, place))

    def between(self, start: Place, stop: Place) -> list[Line | None]:
        """The lines from ``start`` to before ``stop``, with ``None`` for each that is damaged."""
        with opened(self._path) as file:
            lines = map(parse, whole_lines(file, _offset(file, start)))
            return list(takewhile(lambda line: not line or Place.of(line) < stop, lines))


def opened(path: Path) -> BinaryIO:
    """A file that the run has yet to create reads as empty."""
    return path.open("rb") if path.is_file() else io.BytesIO()


def whole_lines(file: BinaryIO, offset: int) -> Iterator[bytes]:
    """Those that begin at ``offset`` or later, less a last one that is still being written."""
    file.seek(max(offset - 1, 0))
    if offset:
        file.readline()
    return takewhile(lambda text: text.endswith(b"\n"), file)


def parse(text: bytes) -> Line | None:
    """A line of either file, unless it is damaged."""
    with suppress(ValueError, RecursionError):
        match json.loads(text):
            case {"step": int()} as line if isinstance(line.get("group", 0), int):
                return dict(line)
    return None


def _first(file: BinaryIO, offset: int) -> Line | None:
    return next(filter(None, map(parse, whole_lines(file, offset))), None)


def _offset(file: BinaryIO, place: Place) -> int:
    """The first offset from which no line lies before a place."""

    def place_at(offset: int) -> Place:
        return Place.of(line) if (line := _first(file, offset)) else END

    return bisect_left(range(file.seek(0, io.SEEK_END)), place, key=place_at)
