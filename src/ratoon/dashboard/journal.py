"""Reading a run's metrics and rollouts while it writes them, at any size."""

import io
import json
import math
import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from statistics import fmean
from typing import Any, BinaryIO, NamedTuple

from pydantic import FiniteFloat, TypeAdapter, ValidationError

from ratoon.core.episodes import Message, is_tie
from ratoon.evaluation.cases import shared_start
from ratoon.evaluation.charts import Chart, Plots

Line = dict[str, Any]

GROUPS_AT_ONCE = 16


class Place(NamedTuple):
    """The (step, group) key by which both files are sorted."""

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


class Curves:
    """Reads each line once, unless the run rewrites the file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._begin()

    def _begin(self) -> None:
        self._offset, self._last_text, self._damaged = 0, b"", 0
        self._plots = Plots()

    def read(self) -> tuple[dict[str, list[Chart]], int]:
        """The curves of each stage, and the number of damaged lines."""
        with self._lock, opened(self._path) as file:
            file.seek(self._offset - len(self._last_text))
            if file.read(len(self._last_text)) != self._last_text:  # by a resume or a validation
                self._begin()
            for text in whole_lines(file, self._offset):
                self._offset, self._last_text = self._offset + len(text), text
                if (line := parse(text)) and isinstance(line.get("stage"), str):
                    self._plots.add(line)
                else:
                    self._damaged += 1
            return self._plots.charts(), self._damaged


@dataclass(frozen=True)
class Rollout:
    """A line of ``rollouts.jsonl``."""

    group: int
    problem: str
    reward: FiniteFloat | None
    messages: list[Message]
    parts: dict[str, float] = field(default_factory=dict)
    turn_rewards: tuple[float, ...] = ()
    valid: bool | None = None
    profit: float | None = None
    cut_off: bool = False
    error: str | None = None
    weights: dict[str, float] = field(default_factory=dict)
    earlier: list[list[Message]] = field(default_factory=list)

    @property
    def terms(self) -> dict[str, float]:
        """What each weighted part adds to the reward."""
        return {
            name: w * self.parts[name] for name, w in self.weights.items() if name in self.parts
        }

    @property
    def rest(self) -> float:
        """What a weighted reward has besides its terms, as when the group's mean fills a gap."""
        if self.reward is None or not self.weights:
            return 0.0
        total = sum(self.terms.values())
        return 0.0 if is_tie([total, self.reward]) else self.reward - total


_ROLLOUT = TypeAdapter(Rollout)


@dataclass(frozen=True)
class Group:
    """At least one rollout."""

    rollouts: list[Rollout]

    @property
    def rewards(self) -> list[float]:
        return [rollout.reward for rollout in self.rollouts if rollout.reward is not None]

    @property
    def mean(self) -> float | None:
        return fmean(self.rewards) if self.rewards else None

    @property
    def is_tied(self) -> bool:
        return len(self.rewards) > 1 and is_tie(self.rewards)

    @property
    def prompt(self) -> list[Message]:
        """The messages that all rollouts begin with."""
        return shared_start([(*each.earlier, each.messages)[0] for each in self.rollouts])

    @property
    def distinct(self) -> list[tuple[Rollout, int]]:
        """Each different rollout and how often it came, from the best to those without a score."""
        alike = defaultdict(list)
        for rollout in self.rollouts:
            alike[repr(rollout)].append(rollout)
        counted = [(same[0], len(same)) for same in alike.values()]
        return sorted(counted, key=lambda pair: (pair[0].reward is None, -(pair[0].reward or 0)))

    @property
    def parts(self) -> dict[str, bool]:
        """The name of each part of the rewards, and whether the scored rollouts differ in it."""
        parts = [rollout.parts for rollout in self.rollouts if rollout.parts]
        weighted = [rollout.terms for rollout in self.rollouts]
        names = dict.fromkeys(name for own in weighted + parts for name in own)
        return {name: len({own.get(name) for own in parts}) > 1 for name in names}


@dataclass(frozen=True)
class Surroundings:
    """A group's position in a run, its neighbouring groups, and the navigation links."""

    place: Place
    groups: dict[int, Group]
    damaged: int
    """How many lines among theirs could not be read."""
    ways: dict[str, Place | None]


def surroundings(path: Path, wanted: Place) -> Surroundings | None:
    """The surroundings of the first group at or after ``wanted``, or else of the last group."""
    lines = SortedLines(path)
    if not (nearest := lines.first(wanted) or lines.before(END)):
        return None
    step, number = here = Place.of(nearest)
    first = number - number % GROUPS_AT_ONCE
    groups: dict[int, Group] = defaultdict(lambda: Group([]))
    found = lines.between(Place(step, first), Place(step, first + GROUPS_AT_ONCE))
    for line in found:
        with suppress(ValidationError):
            rollout = _ROLLOUT.validate_python(line)
            groups[rollout.group].rollouts.append(rollout)
    damaged = len(found) - sum(len(group.rollouts) for group in groups.values())
    neighbours = {
        "Previous step": lines.before(Place(step)),
        "Previous group": lines.before(here),
        "Next group": lines.first(Place(step, number + 1)),
        "Next step": lines.first(Place(step + 1)),
    }
    ways = {label: Place.of(line) if line else None for label, line in neighbours.items()}
    return Surroundings(here, dict(groups), damaged, ways)
