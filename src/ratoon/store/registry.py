"""The model registry: each name's versions, their weights, and which are live or canary."""

import hashlib
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import sqlalchemy as sql

from ratoon.core.errors import ModelError, WriteError
from ratoon.core.files import replacing
from ratoon.store.database import ConflictError, Database, NotFoundError, StoreError
from ratoon.store.history import BASE, Action, Change, State, Version, previous_live, state_after
from ratoon.store.schema import Tables
from ratoon.store.tables import adapters, changes, versions

REQUIRED = ("adapter_config.json", "adapter_model.safetensors")

FILES = (*REQUIRED, "ratoon-rendering.json", "trained_on.json", "tinker.json")
"""The files kept of an adapter. A run adds its chat template and a record of its problems."""

OF_ANOTHER_TOOL = (
    *("chat_template.jinja", "additional_chat_templates/tool_use.jinja", "generation_config.json"),
    *("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
)
"""Tokenizer files, which are kept too unless they are a run's copy of the base model's."""

MAX_BYTES = 2 * 2**30
_PART_BYTES = 4 * 2**20
_LOCK_TOPIC = "registry"


def read_adapter(folder: Path) -> dict[str, bytes]:
    """The files of a PEFT folder that are kept. A pickled one is never read."""
    names = [name for name in FILES if name in REQUIRED or (folder / name).exists()]
    try:
        if _has_own_tokenizer(folder):
            names += [name for name in OF_ANOTHER_TOOL if (folder / name).exists()]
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
    names = [*FILES, *(name for name in OF_ANOTHER_TOOL if name in files)]
    digests = (hashlib.sha256(files.get(name, b"")).digest() for name in names)
    return hashlib.sha256(b"".join(digests)).hexdigest()


def keep(connection: sql.Connection, key: str, files: dict[str, bytes]) -> None:
    """Store an adapter under its checksum, replacing any earlier copy in case that is damaged."""
    connection.execute(adapters.delete().where(adapters.c.checksum == key))
    for name, content in files.items():
        for part, start in enumerate(range(0, len(content), _PART_BYTES)):
            row = {"checksum": key, "file": name, "part": part}
            piece = content[start : start + _PART_BYTES]
            connection.execute(adapters.insert(), row | {"content": piece})


def cache_name(key: str) -> str:
    """The name of the folder into which the adapter with this checksum is unpacked."""
    return key[:16]


def unpack(database: Database, key: str) -> Path:
    """Return a folder with the adapter's files, writing them out unless their checksum matches.

    The folder is only a cache, and may be deleted while nothing is running.
    """
    home = Path(f"{database.file}.adapters" if database.file else ".ratoon/adapters")
    folder = (home / cache_name(key)).absolute()
    with suppress(ModelError):
        if checksum(read_adapter(folder)) == key:
            return folder
    c = adapters.c
    parts = database.rows(adapters.select().where(c.checksum == key).order_by(c.file, c.part))
    files = {
        name: b"".join(part.content for part in parts if part.file == name)
        for name in {part.file for part in parts}.intersection(FILES + OF_ANOTHER_TOOL)
    }
    if checksum(files) != key:
        raise StoreError(
            f"The adapter {key[:16]} in {database.name} is damaged: its checksum does not hold. "
            "To mend it, promote its folder again."
        )
    try:
        for stray in {*FILES, *OF_ANOTHER_TOOL} - files.keys():
            (folder / stray).unlink(missing_ok=True)
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with replacing(folder / name, shared=True) as draft:
                draft.write_bytes(content)
    except WriteError as error:
        raise StoreError(str(error)) from None
    except OSError as error:
        raise StoreError(f"Cannot unpack an adapter into {folder}: {error.strerror}.") from None
    return folder


def _has_own_tokenizer(folder: Path) -> bool:
    if not (rendering := folder / "ratoon-rendering.json").exists():
        return True
    with suppress(ValueError, AttributeError):  # a damaged one is refused when it is rendered with
        return bool(json.loads(rendering.read_bytes()).get("own_tokenizer"))
    return False


class Registry:
    """Records the decisions that `ratoon.promote` makes, each in one transaction."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables

    def names(self) -> list[str]:
        return sorted(row.name for row in self._tables.rows(sql.select(versions.c.name).distinct()))

    def versions(self, name: str) -> list[Version]:
        """Oldest first."""
        return [Version(**row._asdict()) for row in self._tables.rows(_rows_of(versions, name))]

    def version(self, name: str, number: int) -> Version:
        """One version, or a `NotFoundError`."""
        known = {version.number: version for version in self.versions(name)}
        if number not in known:
            raise NotFoundError(
                f"The model {name!r} has no version {number}. `ratoon models` lists them."
            )
        return known[number]

    def history(self, name: str) -> list[Change]:
        """Oldest first."""
        return [Change(**row._asdict()) for row in self._tables.rows(_rows_of(changes, name))]

    def state(self, name: str) -> State:
        """The live version and the canary, which servers poll."""
        return state_after(self.history(name))

    def base(self, name: str) -> str | None:
        """The base model of a name, which is fixed by the first version that was served."""
        served = (change.version for change in self.history(name) if change.action != "decline")
        number = next(served, None)
        return self.version(name, number).base if number else None

    def adapter(self, name: str, number: int) -> Path | None:
        """A PEFT folder with a version's verified files, or ``None`` for the base model."""
        if number == BASE:
            return None
        return unpack(self._tables.database, self.version(name, number).checksum)

    def register(
        self, name: str, adapter: Path, base: str, details: Mapping[str, Any] | None = None
    ) -> Version:
        """Store an adapter as the next version, or return the version that has the same files."""
        files = read_adapter(adapter)
        key = checksum(files)

        def write(connection: sql.Connection) -> Version:
            keep(connection, key, files)
            known = [
                Version(**row._asdict()) for row in connection.execute(_rows_of(versions, name))
            ]
            if same := [v for v in known if (v.checksum, v.base) == (key, base)]:
                return same[0]
            now = datetime.now(UTC)
            version = Version(name, len(known) + 1, base, key, now, dict(details or {}))
            connection.execute(versions.insert(), asdict(version))
            return version

        return self._tables.write(_LOCK_TOPIC, write)

    def promote(
        self,
        version: Version,
        *,
        against: int,
        share: float | None = None,
        ends: State | None = None,
        forced: bool = False,
        details: Mapping[str, Any] | None = None,
    ) -> Change:
        """Make a version the live one, or with a ``share`` the canary. Any other canary ends.

        Raises:
            ConflictError: The live version is no longer ``against``, which it was judged against.
                Or ``ends``, the state in which it won as the canary, is no longer current.
        """

        def decide(history: list[Change]) -> tuple[int, State]:
            live = _require_state(state_after(history), ends).live
            if live != against:
                raise ConflictError(
                    f"Version {version.number} was judged against version {against}, but version "
                    f"{live} has since become the live one. Run: ratoon promote {version.number}"
                )
            after = State(live, version.number, share) if share else State(version.number)
            return version.number, after

        return self._change(version.name, "canary" if share else "promote", decide, details, forced)

    def decline(
        self, version: Version, details: Mapping[str, Any], *, ends: State | None = None
    ) -> Change:
        """Record that a version did not pass. For a canary, ``ends`` is the state to end.

        Raises:
            ConflictError: ``ends`` is no longer the current state.
        """

        def decide(history: list[Change]) -> tuple[int, State]:
            state = _require_state(state_after(history), ends)
            return version.number, State(state.live) if ends else state

        return self._change(version.name, "decline", decide, details)

    def rollback(
        self, name: str, details: Mapping[str, Any] | None = None, *, ends: State | None = None
    ) -> Change:
        """End the canary if there is one, and otherwise go back to the previous live version.

        Raises:
            ConflictError: Only the base model is left, or ``ends`` is no longer the current state.
        """

        def decide(history: list[Change]) -> tuple[int, State]:
            state = _require_state(state_after(history), ends)
            if state.canary:
                return state.canary, State(state.live)
            if state.live == BASE:
                raise ConflictError(f"Nothing to roll back: {name!r} is at its base model.")
            return state.live, State(previous_live(history))

        return self._change(name, "rollback", decide, details)

    def withdraw(self, name: str, details: Mapping[str, Any], *, ends: State) -> Change:
        """Leave no version live. Raises `ConflictError` if ``ends`` is no longer the state."""

        def decide(history: list[Change]) -> tuple[int, State]:
            return _require_state(state_after(history), ends).live, State()

        return self._change(name, "rollback", decide, details)

    def _change(
        self,
        name: str,
        action: Action,
        decide: Callable[[list[Change]], tuple[int, State]],
        details: Mapping[str, Any] | None,
        forced: bool = False,
    ) -> Change:
        """Append the change that ``decide`` derives from the history as it is under the lock."""
        attempted: list[Change] = []

        def write(connection: sql.Connection) -> Change:
            history = [
                Change(**row._asdict()) for row in connection.execute(_rows_of(changes, name))
            ]
            # A commit whose answer was lost is tried again, and must not roll back twice.
            written = {(change.number, change.time) for change in history}
            if done := [change for change in attempted if (change.number, change.time) in written]:
                return done[0]
            version, after = decide(history)
            change = Change(
                *(name, len(history) + 1, datetime.now(UTC), action, version),
                *(after.live, after.canary, after.share, forced, dict(details or {})),
            )
            connection.execute(changes.insert(), asdict(change))
            attempted.append(change)
            return change

        return self._tables.write(_LOCK_TOPIC, write)


def _require_state(state: State, expected: State | None) -> State:
    if expected and state != expected:
        raise ConflictError(f"Version {expected.canary or expected.live} is no longer on trial.")
    return state


def _rows_of(table: sql.Table, name: str) -> sql.Select[Any]:
    return table.select().where(table.c.name == name).order_by(table.c.number)
