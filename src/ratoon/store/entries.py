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
    served_by: str | None = None
    """For captured calls, the name in the registry of the model that answered."""
    awaits_reward: bool = False
    """It was captured, and nobody has said yet how good it was."""

    @classmethod
    def of(cls, logged: Logged) -> Self:
        return cls(*(getattr(logged, name) for name in LOGGED_FIELDS))


LOGGED_FIELDS = tuple(name for name in Entry._fields if name not in Entry._field_defaults)
"""The fields that an entry shares with `Logged`, and with the table of trajectories."""
