"""The settings of `compare`."""

from ratoon.workflows.settings.base import Count
from ratoon.workflows.settings.exam import ExamConfig


class CompareConfig(ExamConfig):
    """What the two sides are compared on, and how an endpoint is asked."""

    UNLISTED = ("adapter",)

    model: str | None = None
    """The base model of the sides that are adapters. By default the one that each names."""
    concurrency: Count = 4
    """Requests that an endpoint gets at once."""
