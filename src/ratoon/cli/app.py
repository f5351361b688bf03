"""The ``ratoon`` command."""

import io
import os
import sys
import traceback
from contextlib import redirect_stdout
from typing import Any, NoReturn, TextIO

from ratoon.backends.memory import needing_memory
from ratoon.cli.commands import find_command, overview
from ratoon.core.errors import ConfigError, RatoonError
from ratoon.core.progress import printable

FAILED, USAGE_ERROR, INTERRUPTED = 1, 2, 130
_HELP = ("--help", "-h", "help")


class _Printable:
    """Wraps a stream to keep terminal escape codes out of what is written."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        return self._stream.write(printable(text))

    def flush(self) -> None:
        self._stream.flush()


def main(arguments: list[str] | None = None) -> NoReturn:
    """Run a command, and turn the errors that a user can mend into a message and an exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.excepthook = lambda *error: traceback.print_exception(*error, file=_Printable(sys.stderr))
    try:
        with redirect_stdout(_Printable(sys.stdout)):
            code = _answer(sys.argv[1:] if arguments is None else arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        code = INTERRUPTED
    except BrokenPipeError:  # as after `| head`. Python would try to flush once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = FAILED
    except (RatoonError, OSError, UnicodeError) as error:
        from ratoon.cli.terminal import stderr

        stderr.print(f"Error: {_in_words(error)}", style="red")
        code = USAGE_ERROR if isinstance(error, ConfigError) else FAILED
    sys.exit(code)


@needing_memory()
def _answer(words: list[str]) -> int:
    """Dispatch a command line. Imports are lazy so that help appears quickly."""
    match words:
        case [first, name, *_] if first in _HELP and name not in _HELP:
            return _answer([name, "--help"])
        case [] | ["--help" | "-h" | "help", *_]:
            print(overview())
        case ["--version", *_]:
            from importlib.metadata import version

            print(version("ratoon"))
        case [name, *flags] if "--help" in flags or "-h" in flags:
            find_command(name)
            from ratoon.cli.help import help_of

            print(help_of(name))
        case [name, *_]:
            find_command(name)
            from ratoon.cli.parsing import execute

            return execute(words)
    return 0


def _in_words(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}."
    return str(error)
