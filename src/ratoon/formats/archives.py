"""ZIP archives of text files, read without unpacking them to disk."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from ratoon.core.errors import DataError

_MAX_RATIO = 100
"""Logs shrink to between a fifth and a thirtieth. A ZIP bomb shrinks to a thousandth or less."""
_ALWAYS_ALLOWED_BYTES = 10_000_000

_BOUNDED_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
"""With these, ``zipfile`` never unpacks more than the size that a file declares."""
_ENCRYPTED = 1


class Archive:
    """An open archive.

    Attributes:
        files: Each file that is not hidden, under a path that continues the archive's own.
    """

    def __init__(self, path: Path) -> None:
        with _as_data_errors(path):
            self._zip = zipfile.ZipFile(path)
            size = path.stat().st_size
        listed = sorted(self._zip.infolist(), key=lambda info: info.filename)
        self.files = [
            (Path(f"{path}/{info.filename}"), info)
            for info in listed
            if not (info.is_dir() or Path(info.filename).name.startswith("."))
        ]
        unpacked = sum(info.file_size for info in listed)
        if unpacked > max(_MAX_RATIO * size, _ALWAYS_ALLOWED_BYTES):
            self.close()
            problem = f"unpacks to {unpacked:,} bytes, over {_MAX_RATIO} times its size"
            raise DataError(f"{problem}; if you trust it, unzip it and name the folder", str(path))

    def close(self) -> None:
        self._zip.close()

    @contextmanager
    def open(self, path: Path, info: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
        """The bytes of one of `files`. Damage that shows while they are read is a `DataError`."""
        if info.flag_bits & _ENCRYPTED or info.compress_type not in _BOUNDED_METHODS:
            problem = "is encrypted, or compressed by another method than deflate; unzip it first"
            raise DataError(problem, str(path))
        with _as_data_errors(path), self._zip.open(info) as file:
            yield file


@contextmanager
def _as_data_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, EOFError, zlib.error, NotImplementedError, UnicodeError) as error:
        raise DataError(f"the ZIP file is damaged or cut short ({error})", str(path)) from None
    except OSError as error:
        raise DataError(f"cannot be read: {error.strerror or error}", str(path)) from None
