"""The failures that Ratoon explains to its user instead of showing a traceback."""

import re
import sysconfig
import traceback
from pathlib import Path

NEWER = "was written by a newer Ratoon. Upgrade to open it."
"""The end of the error message for stored data of an unknown version."""

_NOT_USERS_CODE = (
    "<",
    str(Path(__file__).parents[1]),
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
)
_PASSWORD = re.compile(
    r"(\b(?!https?:)[a-z][\w+]{1,30}:/[^:\s]{0,100}:)\S{0,500}(?=@)"  # in a database's URL
    r"|(\bhttps?://[^:/\s]{0,100}:)[^/\s]{0,500}(?=@)"
    r"|(password ?(?:=|%3D) ?)(?:'[^']*'|\S+)",
    re.IGNORECASE,
)


class RatoonError(Exception):
    """Base of every error whose message is written for the user. It never shows a password."""

    def __str__(self) -> str:
        return hide_passwords(super().__str__())


class ConfigError(RatoonError, ValueError):
    """The settings are wrong or contradict each other."""


class DataError(RatoonError, ValueError):
    """A file, or one record in it, cannot be used.

    Args:
        problem: What is wrong and, where possible, how to mend it.
        origin: The file, or ``file:line`` for one record.
        field: The field at fault, such as ``messages[2].role``.
    """

    def __init__(self, problem: str, origin: str = "", field: str = "") -> None:
        super().__init__(": ".join(part for part in (origin, field, problem) if part))
        self.problem = problem
        self.origin = origin
        self.field = field


class ModelError(RatoonError):
    """A model or adapter is missing, or cannot do what was asked."""


class TaskError(RatoonError):
    """A task or a reward function failed."""


class ServiceError(RatoonError):
    """A server that the work depends on hangs, has restarted, or answers nonsense."""


class WriteError(RatoonError, OSError):
    """A file could not be written, as when the disk is full. What was there before stays."""


class RunError(RatoonError):
    """A run cannot start or go on."""


class RunInterruptedError(RunError):
    """A signal stopped the run, which can be resumed."""


def describe(error: BaseException) -> str:
    """One line on an exception from the user's code, with the place in that code."""
    if isinstance(error, RatoonError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_NOT_USERS_CODE)]
    place = f" ({own[-1].filename}:{own[-1].lineno}, in {own[-1].name})" if own else ""
    return hide_passwords(f"{type(error).__name__}: {error}") + place


def hide_passwords(text: str) -> str:
    """Mask passwords in a message, which may quote a database URL given by mistake as a path."""
    return _PASSWORD.sub(r"\1\2\3***", text)
