"""How long work reports on itself. Notices and warnings go to the ``ratoon`` logger."""

from typing import Protocol


class Progress(Protocol):
    """Hears how far an activity has come."""

    def __call__(self, activity: str, done: int, total: int, detail: str = "") -> None: ...


def no_progress(activity: str, done: int, total: int, detail: str = "") -> None:
    """A `Progress` that shows nothing."""
