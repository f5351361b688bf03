"""Starting helper programs for a run, and stopping them when it ends."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from ratoon.core.errors import RunError, ServiceError

GRACE_SECONDS = 10
POLL_SECONDS = 0.2
TAIL_BYTES = 2000

# Kills the program when its stdin closes, which happens even if this process dies by SIGKILL.
_WATCHDOG = "import os, sys; sys.stdin.read(); os.killpg(int(sys.argv[1]), 9)"


class ExitedError(ServiceError):
    """A program that the run started has ended."""


@dataclass(frozen=True)
class Service:
    """A running program, which leads a process group of its own."""

    name: str
    process: subprocess.Popen[bytes]
    log: Path

    def check(self) -> None:
        """Raise `ExitedError`, with the end of the log, if the program has ended."""
        if (code := self.process.poll()) is not None:
            raise ExitedError(f"{self.name} ended with code {code}. {self._tail()}")

    def wait_for(self, port: int, answers: Callable[[], bool], timeout: float) -> None:
        """Wait until the program or one of its children listens on ``port``, and ``answers()``."""
        deadline = time.monotonic() + timeout
        while not (self._listens_on(port) and answers()):
            self.check()
            if time.monotonic() > deadline:
                raise ServiceError(
                    f"{self.name} was not ready within {timeout:g} s. {self._tail()}"
                )
            time.sleep(POLL_SECONDS)

    def _listens_on(self, port: int) -> bool:
        with suppress(psutil.NoSuchProcess):
            leader = psutil.Process(self.process.pid)
            return any(
                link.status == psutil.CONN_LISTEN and link.laddr.port == port
                for process in (leader, *leader.children(recursive=True))
                for link in process.net_connections("tcp")
            )
        return False

    def _tail(self) -> str:
        with self.log.open("rb") as log:
            log.seek(max(0, self.log.stat().st_size - TAIL_BYTES))
            return f"{self.log} ends:\n{log.read().decode(errors='replace').strip()}"


@contextmanager
def running(
    name: str, command: Sequence[str], log: Path, variables: Mapping[str, str | None] | None = None
) -> Iterator[Service]:
    """Start a program, and stop it with all that it started, however this block ends.

    If a `ServiceError` ends the block and the program has died, that is reported as the cause.
    A variable that is ``None`` is withheld from it.
    """
    environment = {**os.environ, "PYTHONUNBUFFERED": "1", **(variables or {})}
    log.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        output = stack.enter_context(log.open("ab"))
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={key: value for key, value in environment.items() if value is not None},
                start_new_session=True,
            )
        except OSError as error:
            raise RunError(f"{name} cannot start: {command[0]}: {error.strerror}.") from None
        watch = [sys.executable, "-I", "-c", _WATCHDOG, str(process.pid)]
        watchdog = subprocess.Popen(watch, stdin=subprocess.PIPE, start_new_session=True)
        stack.enter_context(watchdog)
        stack.callback(watchdog.kill)
        stack.callback(_stop, process)
        service = Service(name, process, log)
        try:
            yield service
        except ServiceError as error:
            if not isinstance(error, ExitedError):
                service.check()
            raise


def check_free(name: str, host: str, port: int) -> None:
    """Refuse a port that is in use, since its owner would be mistaken for the service."""
    try:
        socket.create_server((host, port)).close()
    except OSError as error:
        raise RunError(
            f"{name} cannot start on port {port} of {host}: {error.strerror}. "
            "If it is already running there, add --skip-services."
        ) from None


def _stop(process: subprocess.Popen[bytes]) -> None:
    try:
        _signal_group(process, signal.SIGTERM)
    finally:  # for leftover children, or if Ctrl-C interrupted the wait
        _signal_group(process, signal.SIGKILL)


def _signal_group(process: subprocess.Popen[bytes], number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)
    with suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)
