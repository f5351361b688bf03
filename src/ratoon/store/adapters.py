"""Adapters, kept in the database so that every machine which reaches it can serve them."""

import hashlib
from contextlib import suppress
from pathlib import Path

import sqlalchemy as sql

from ratoon.core.errors import ModelError, WriteError
from ratoon.core.files import replacing
from ratoon.store.database import Database, StoreError
from ratoon.store.tables import adapters

REQUIRED = ("adapter_config.json", "adapter_model.safetensors")
FILES = (*REQUIRED, "ratoon-rendering.json", "trained_on.json", "tinker.json")
"""A run adds the chat template that it trained with, and a record of its problems."""

MAX_BYTES = 2 * 2**30

_PART_BYTES = 4 * 2**20


def read_adapter(folder: Path) -> dict[str, bytes]:
    """The files of a PEFT folder that are kept. A pickled one is never read."""
    names = [name for name in FILES if name in REQUIRED or (folder / name).exists()]
    try:
        if sum((folder / name).stat().st_size for name in names) > MAX_BYTES:
            raise ModelError(f"The adapter {folder} is larger than {MAX_BYTES // 2**30} GiB.")
        return {name: (folder / name).read_bytes() for name in names}
    except OSError as error:
        raise ModelError(
            f"Cannot read {error.filename}: {error.strerror}. "
            f"An adapter is a folder with {' and '.join(REQUIRED)}."
        ) from None


def checksum(files: dict[str, bytes]) -> str:
    """SHA-256 over the SHA-256 of each file."""
    digests = (hashlib.sha256(files.get(name, b"")).digest() for name in FILES)
    return hashlib.sha256(b"".join(digests)).hexdigest()


def keep(connection: sql.Connection, key: str, files: dict[str, bytes]) -> None:
    """Write an adapter under its checksum, in place of any copy, which may be damaged."""
    connection.execute(adapters.delete().where(adapters.c.checksum == key))
    for name, content in files.items():
        for part, start in enumerate(range(0, len(content), _PART_BYTES)):
            row = {"checksum": key, "file": name, "part": part}
            piece = content[start : start + _PART_BYTES]
            connection.execute(adapters.insert(), row | {"content": piece})


def unpack(database: Database, key: str) -> Path:
    """A folder with the adapter's files, which are written anew unless their checksum holds."""
    home = Path(f"{database.file}.adapters" if database.file else ".ratoon/adapters")
    folder = (home / key[:16]).absolute()
    with suppress(ModelError):
        if checksum(read_adapter(folder)) == key:
            return folder
    c = adapters.c
    parts = database.rows(adapters.select().where(c.checksum == key).order_by(c.file, c.part))
    files = {
        name: b"".join(part.content for part in parts if part.file == name)
        for name in {part.file for part in parts}.intersection(FILES)
    }
    if checksum(files) != key:
        raise StoreError(
            f"The adapter {key[:16]} in {database.name} is damaged: its checksum does not hold. "
            "To mend it, promote its folder again."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for stray in FILES - files.keys():
            (folder / stray).unlink(missing_ok=True)
        for name, content in files.items():
            with replacing(folder / name, shared=True) as draft:
                draft.write_bytes(content)
    except WriteError as error:
        raise StoreError(str(error)) from None
    except OSError as error:
        raise StoreError(f"Cannot unpack an adapter into {folder}: {error.strerror}.") from None
    return folder
