"""Stopping politely."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger(__name__)


@contextmanager
def deferred_signals() -> Iterator[threading.Event]:
    """Turn the first SIGINT or SIGTERM into an event. A second acts as it normally would."""
    received = threading.Event()
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    previous = {number: signal.getsignal(number) for number in numbers}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def defer(*_: object) -> None:
        restore()
        received.set()
        logger.warning("Stopping after this step, with a checkpoint. Signal again to stop now.")

    for number in numbers:
        signal.signal(number, defer)
    try:
        yield received
    finally:
        restore()
