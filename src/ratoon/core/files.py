"""Reading a user's text file, and writing so that a crash leaves a file whole or absent."""

import errno
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Set
from contextlib import contextmanager, suppress
from pathlib import Path

from ratoon.core.errors import ConfigError, DataError, RatoonError, WriteError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def read_text(path: Path) -> str:
    """Its text, less the mark that Windows editors begin with."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise DataError(f"cannot be read: {error.strerror}", str(path)) from error
    except UnicodeError as error:
        raise DataError("is not UTF-8 text; save it as UTF-8", str(path)) from error


def check_place(output: Path) -> None:
    """Refuse, before any work is done, an output that would lie under a file."""
    if blocking := next((parent for parent in output.parents if parent.is_file()), None):
        raise ConfigError(f"{blocking} is a file, so nothing can be written under it.")


def check_empty(folder: Path, but: Set[str] = frozenset(), flag: str = "--output") -> None:
    """Refuse an output folder that cannot be made, or holds anything ``but`` these names."""
    check_place(folder)
    if folder.is_file() or {path.name for path in folder.glob("*")} - but:
        raise ConfigError(f"{folder} already exists and is not empty. Choose another {flag}.")


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Turn a library's own way of saying that a write failed into a `WriteError`."""
    try:
        yield
    except RatoonError:
        raise
    except Exception as error:
        if (code := _failed_write(error)) is None:
            raise
        raise WriteError(f"Cannot write {target}: {os.strerror(code)}.") from error


def write_atomically(path: Path, text: str) -> None:
    """Replace a file's text in one step."""
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        sync(draft)


@contextmanager
def replacing(path: Path, *, shared: bool = False) -> Iterator[Path]:
    """Yield a file to write, which then takes the name ``path``.

    With ``shared``, other processes may do so at the same time. Without, the draft always has the
    same name, so that one left by a kill is overwritten.
    """
    draft = _hidden(path, f"{uuid.uuid4().hex[:8]}.partial" if shared else "partial")
    try:
        with writing(path):
            yield draft
            draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def publishing(folder: Path) -> Iterator[Path]:
    """Yield an empty folder to fill, which then takes the name ``folder``."""
    draft = _hidden(folder, "partial")
    tidy(folder)
    try:
        with writing(folder):
            draft.mkdir(parents=True)
            yield draft
            for path in [*draft.rglob("*"), draft]:
                sync(path)
            if folder.exists():
                folder.rename(_hidden(folder, "old"))
            draft.rename(folder)
            sync(folder.parent)
    finally:
        tidy(folder)


def restore(folder: Path) -> None:
    """Bring back a folder that `publishing` had moved aside when it was stopped."""
    if (old := _hidden(folder, "old")).exists() and not folder.exists():
        old.rename(folder)


def tidy(folder: Path) -> None:
    """Remove what `publishing` leaves beside a folder."""
    restore(folder)
    for kind in ("partial", "old"):
        shutil.rmtree(_hidden(folder, kind), ignore_errors=True)


def sync(path: Path) -> None:
    """Wait until a file's bytes, or the names in a folder, are on the disk."""
    if not path.is_dir():
        with path.open("ab") as file:
            os.fsync(file.fileno())
        return
    with suppress(OSError):  # Windows and some network drives cannot do it for a folder
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _hidden(path: Path, kind: str) -> Path:
    return path.with_name(f".{path.name}.{kind}")


def _failed_write(error: Exception) -> int | None:
    if found := re.search(r"\(os error (\d+)\)", str(error)):  # safetensors and tokenizers
        return int(found[1])
    if not isinstance(error, OSError):
        return None
    if re.fullmatch(r"\d+ requested and \d+ written", str(error)):  # NumPy
        return errno.ENOSPC
    return error.errno if error.errno in _NO_ROOM else None
