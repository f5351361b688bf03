"""Serving a model, or standing in front of another endpoint."""

import threading
from collections.abc import Callable
from typing import Any


def serve_model(
    *,
    listening: Callable[[str], None] = lambda _: None,
    until: threading.Event | None = None,
    **settings: Any,
) -> None:
    """Serve until Ctrl-C, or until the event is set."""
    raise NotImplementedError
