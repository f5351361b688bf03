"""Reading a small text file of the user's."""

from pathlib import Path

from ratoon.core.errors import DataError


def read_text(path: Path) -> str:
    """Its text, less the mark that Windows editors begin with."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise DataError(f"cannot be read: {error.strerror}", str(path)) from error
    except UnicodeError as error:
        raise DataError("is not UTF-8 text; save it as UTF-8", str(path)) from error
