"""Keeping other watchers off an open round, for as long as its own is alive."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ratoon.store import ConflictError, Ledger, Round, StoreError

HEARTBEAT_SECONDS = 30.0
LEASE_SECONDS = 600.0
"""How long a watcher on another machine may be silent before its round is taken over."""


def sign_of_life() -> dict[str, Any]:
    """For the details of a round that this process works on."""
    return {"host": socket.gethostname(), "heartbeat": time.time()}


def check_abandoned(current: Round) -> None:
    """Raise `ConflictError` if the round is another machine's, which was heard of lately."""
    host, heartbeat = current.details["host"], current.details["heartbeat"]
    if host != socket.gethostname() and time.time() - heartbeat < LEASE_SECONDS:
        raise ConflictError(f"A watcher on {host} is at work on round {current.number}.")


@contextmanager
def locked(run: Path) -> Iterator[None]:
    """On this machine a file lock decides, which the system frees when its process dies."""
    try:
        lock = FileLock(run.parent / ".watch" / f"{run.name}.lock").acquire(blocking=False)
    except Timeout:
        raise ConflictError(f"Another watcher is at work on {run}.") from None
    with lock:
        yield


@contextmanager
def beating(ledger: Ledger, current: Round) -> Iterator[None]:
    """Tell other machines that the round is being worked on. The block must not advance it."""
    done = threading.Event()

    def beat() -> None:
        while not done.wait(HEARTBEAT_SECONDS):
            with suppress(StoreError):  # the work goes on, and meets the outage itself if it lasts
                ledger.advance(current, current.state, sign_of_life())

    thread = threading.Thread(target=beat, name="ratoon-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
