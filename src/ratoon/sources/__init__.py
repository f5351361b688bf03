"""Where the training loop's groups come from."""

from ratoon.sources.live import LiveSource
from ratoon.sources.recorded import RecordedSource

__all__ = ["LiveSource", "RecordedSource"]
