"""The settings of training through the bridge."""

from ratoon.workflows.settings import Settings


class BridgeConfig(Settings):
    """The settings of training through the bridge."""
