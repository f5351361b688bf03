"""The settings of credit, curriculum and hybrid training."""

from ratoon.workflows.settings import Settings


class OnlineConfig(Settings):
    """The settings of credit, curriculum and hybrid training."""
