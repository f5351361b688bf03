"""A catalogue's line on one trajectory."""

from datetime import datetime
from typing import NamedTuple, Self

from ratoon.formats import Logged


class Entry(NamedTuple):
    """Enough to select a trajectory by, without holding its steps."""

    id: str
    window_id: str
    scenario_id: str | None
    archetype: str | None
    start: datetime | None
    step_count: int
    is_training_data: bool
    is_evaluation: bool

    @classmethod
    def of(cls, logged: Logged) -> Self:
        return cls._make(getattr(logged, name) for name in cls._fields)
