"""What the training loop consumes."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from ratoon.core.episodes import Group

Draw = Callable[[int], list[Group]]
"""Gives about that many groups."""


class GroupSource(Protocol):
    """An endless supply of groups, whose place is kept in the checkpoint."""

    def next_groups(self, count: int) -> list[Group]:
        """Up to ``count`` groups: fewer at the end of an epoch, never none."""

    def state(self) -> dict[str, Any]:
        """What `restore` needs, as JSON values."""

    def restore(self, state: Mapping[str, Any]) -> None:
        """Go on exactly as the source that gave this state would have."""
