"""Writing files and folders so that a crash leaves them whole or absent."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def write_atomically(path: Path, text: str) -> None:
    """Replace a file's text in one step."""
    draft = _draft(path)
    draft.write_text(text, encoding="utf-8", errors="backslashreplace")
    sync(draft)
    draft.replace(path)


@contextmanager
def publishing(folder: Path) -> Iterator[Path]:
    """Yield an empty folder to fill, which then takes the name ``folder``."""
    draft, old = _draft(folder), folder.with_name(f".{folder.name}.old")
    for leftover in (draft, old):
        shutil.rmtree(leftover, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for path in filter(Path.is_file, draft.rglob("*")):
            sync(path)
        if folder.exists():
            folder.rename(old)
        draft.rename(folder)
    finally:
        for leftover in (draft, old):
            shutil.rmtree(leftover, ignore_errors=True)


def sync(path: Path) -> None:
    """Wait until a file's bytes are on the disk."""
    with path.open("ab") as file:
        os.fsync(file.fileno())


def _draft(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")
