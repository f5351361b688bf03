"""A run's ``status.json``: whether it is training, how it ended, and what it warned of."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from pydantic import BaseModel, ValidationError

from ratoon.core.errors import RunError, RunInterruptedError, describe
from ratoon.core.files import write_atomically
from ratoon.core.progress import printable
from ratoon.core.servers import hide_secrets
from ratoon.core.validation import first_fault
from ratoon.store.runs import RunFolder

MAX_WARNINGS = 200

_TOO_MANY = f"The run gave more than {MAX_WARNINGS} warnings. Only its log has the others."


class Status(BaseModel):
    """What a run last said of itself. One that was killed still says that it is training."""

    state: Literal["training", "finished", "stopped", "failed"] = "training"
    host: str = ""
    tested: list[str] = []
    """The stages whose saved test stands. A resume makes the others again."""
    error: str | None = None
    warnings: dict[str, int] = {}
    """Each with the number of steps that had been made when it was first given."""

    @staticmethod
    def read(folder: RunFolder) -> "Status | None":
        try:
            return Status.model_validate_json(folder.status.read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError as error:
            raise RunError(f"{folder.status} is damaged: {first_fault(error)}.") from None

    @property
    def is_from_here(self) -> bool:
        return self.host == socket.gethostname()


class StatusFile:
    """Keeps a run's `Status`, and writes each change while the run has its folder."""

    def __init__(self) -> None:
        self.status = Status(host=socket.gethostname())
        self._folder: RunFolder | None = None
        self._lock = threading.RLock()  # a warning may come from any thread

    def warn(self, text: str, step: int) -> None:
        with self._lock:
            warnings = self.status.warnings
            text = _savable(text) if len(warnings) < MAX_WARNINGS else _TOO_MANY
            if text not in warnings:
                warnings[text] = step
                with suppress(OSError):  # the run's next write reports a full disk
                    self._write()

    def tested(self, stage: str) -> None:
        self.status.tested.append(stage)
        self._write()

    @contextmanager
    def training(self, folder: RunFolder, step: int, tested: list[str]) -> Iterator[None]:
        """Record the block as the run going on after ``step``, and then how it ends."""
        status = self.status
        with suppress(RunError):  # nothing in a damaged one is needed to resume
            before = (Status.read(folder) or Status()).warnings
            status.warnings = {
                text: at for text, at in before.items() if at < step
            } | status.warnings
        self._folder, status.tested = folder, tested
        self._write()
        try:
            yield
        except BaseException as error:
            if isinstance(error, RunInterruptedError) or not isinstance(error, Exception):
                status.state = "stopped"
            else:
                status.state, status.error = "failed", _savable(describe(error))
            with suppress(OSError):  # the first error is the one to report
                self._write()
            raise
        else:
            status.state = "finished"
            self._write()
        finally:
            self._folder = None

    def _write(self) -> None:
        with self._lock:
            if self._folder:
                write_atomically(self._folder.status, self.status.model_dump_json(indent=2))


def _savable(text: str) -> str:
    return printable(hide_secrets(text)).encode(errors="backslashreplace").decode()
