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
    """Read a UTF-8 file without its byte order mark, or raise `DataError`."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise DataError(f"cannot be read: {error.strerror}", str(path)) from error
    except UnicodeError as error:
        raise DataError("is not UTF-8 text; save it as UTF-8", str(path)) from error


def check_place(output: Path) -> None:
    """Refuse an output path one of whose parents is a file, before any work is done."""
    if blocking := next((parent for parent in output.parents if parent.is_file()), None):
        raise ConfigError(f"{blocking} is a file, so nothing can be written under it.")


def check_empty(folder: Path, but: Set[str] = frozenset(), flag: str = "--output") -> None:
    """Refuse an output folder that cannot be made, or holds anything ``but`` these names."""
    check_place(folder)
    if folder.is_file() or {path.name for path in folder.glob("*")} - but:
        raise ConfigError(f"{folder} already exists and is not empty. Choose another {flag}.")


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Turn the various errors that libraries raise for a failed write into `WriteError`."""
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
    """Yield a temporary path to write, and rename it to ``path`` on success.

    With ``shared``, the temporary name is unique, so that several processes can write at once.
    Otherwise it is fixed, so that a file left by a killed process is overwritten.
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
    """Yield a temporary folder to fill, and rename it to ``folder`` on success."""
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
