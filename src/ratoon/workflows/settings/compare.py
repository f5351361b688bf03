"""The settings of `compare`."""

from pathlib import Path

from ratoon.workflows.settings.base import Count
from ratoon.workflows.settings.exam import ExamConfig


class CompareConfig(ExamConfig):
    """What the two sides are compared on, and how an endpoint is asked."""

    model: str | None = None
    """The base model of the sides that are adapters. By default the one that each names."""
    adapter: Path | None = None
    """Not for this command: give an adapter as A or B."""
    concurrency: Count = 4
    """Requests that an endpoint gets at once."""
