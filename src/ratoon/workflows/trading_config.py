"""The settings of the trading task."""

from ratoon.workflows.settings import Settings


class TradingConfig(Settings):
    """The settings of the trading task."""
