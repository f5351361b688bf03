"""Where the training loop's groups come from."""

from ratoon.sources.demonstrations import DemonstrationSource
from ratoon.sources.live import LiveSource

__all__ = ["DemonstrationSource", "LiveSource"]
