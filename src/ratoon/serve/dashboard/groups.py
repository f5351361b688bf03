"""The rollouts of one problem, laid out to be compared."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from pydantic import FiniteFloat, TypeAdapter, ValidationError

from ratoon.core.chats import Message
from ratoon.core.rewards import is_tie
from ratoon.serve.dashboard.journal import END, Place, SortedLines

GROUPS_AT_ONCE = 16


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
        """What all begin with, short of the last message of any. A failure may have none."""
        said = [rollout.messages[:-1] for rollout in self.rollouts if rollout.messages]
        shared = []
        for first, *others in zip(*said, strict=False):
            if any(message != first for message in others):
                break
            shared.append(first)
        return shared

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
        names = dict.fromkeys(name for own in parts for name in own)
        return {name: len({own.get(name) for own in parts}) > 1 for name in names}


@dataclass(frozen=True)
class Surroundings:
    """A group's place in a run, the groups beside it, and the ways on from there."""

    place: Place
    groups: dict[int, Group]
    damaged: int
    """How many lines among theirs could not be read."""
    ways: dict[str, Place | None]


def surroundings(path: Path, wanted: Place) -> Surroundings | None:
    """Those of the first group at a place or after it, or else of the last group, if any."""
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
