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
    draft = _draft(folder)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for path in draft.iterdir():
            sync(path)
        if folder.exists():
            shutil.rmtree(folder)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def sync(path: Path) -> None:
    """Wait until a file's bytes are on the disk."""
    with path.open("ab") as file:
        os.fsync(file.fileno())


def _draft(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")
