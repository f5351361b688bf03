"""HTTP apps."""

from ratoon.serve.bridge import bridge_app

__all__ = ["bridge_app"]
