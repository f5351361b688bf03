"""A run's folder, and finding weights by the name of a run, a folder or a registered version."""

import json
import os
import re
import shlex
import sys
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ratoon.core.errors import NEWER, ConfigError, ModelError, RunError
from ratoon.core.files import check_empty, write_atomically
from ratoon.store.database import NotFoundError
from ratoon.store.history import BASE
from ratoon.store.settings import RegistryConfig, StoreConfig
from ratoon.store.store import open_store

FORMAT_VERSION = 1

_LOCK_PATIENCE_SECONDS = 1
"""A dashboard holds a run's lock for a moment, to learn whether it is training."""

_VERSION_PATTERN = re.compile(r".+@([0-9]{1,9}|live|canary)", re.DOTALL)


@dataclass(frozen=True)
class RunFolder:
    """Knows where a run's files are, and guards them against a second run."""

    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.toml"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def status(self) -> Path:
        return self.path / "status.json"

    @property
    def resume_command(self) -> str:
        return f"ratoon train --output {shlex.quote(str(self.path))} --resume"

    @property
    def holds_run(self) -> bool:
        return self.config.is_file() and self._manifest.is_file()

    @property
    def finished(self) -> bool:
        return self.weights(lora=True).exists() or self.weights(lora=False).exists()

    @property
    def last_checkpoint(self) -> Path | None:
        """The latest by name. `Checkpoints.latest` also checks that it is complete."""
        return max(self.checkpoints.glob("step-*"), default=None)

    def weights(self, *, lora: bool) -> Path:
        return self.path / ("adapter" if lora else "model")

    @property
    def _manifest(self) -> Path:
        return self.path / "run.json"

    def check_unused(self) -> None:
        """Refuse a path that holds a run, or anything but the leftovers of a failed start."""
        if self.holds_run:
            raise ConfigError(
                f"{self.path} already exists and holds a run, which is never overwritten. "
                "Go on with it with --resume, or choose another --output."
            )
        written = {"run.json", "status.json"}
        drafts = {f".{name}.partial" for name in (*written, "config.toml")}
        check_empty(self.path, but={".lock", *written, *drafts})

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder, and keep other processes out of it."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(_LOCK_PATIENCE_SECONDS)
        except Timeout:
            raise RunError(f"Another process is training in {self.path}.") from None
        with lock:
            yield

    @contextmanager
    def probing(self) -> Iterator[bool | None]:
        """Whether a process holds the lock, or None if that cannot be told. It writes nothing.

        If none does, none takes it until the block ends.
        """
        is_held = None
        with ExitStack() as stack:
            if sys.platform != "win32":
                import fcntl

                with suppress(OSError):  # there is no such file, or its drive has no locks
                    file = stack.enter_context((self.path / ".lock").open("rb"))
                    try:
                        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                        is_held = False
                    except BlockingIOError:
                        is_held = True
            yield is_held

    def describe(
        self,
        run_id: str,
        problems: str,
        config: str,
        trajectories: Mapping[str, float | None] | None = None,
    ) -> None:
        """Write what the run is: its id, its problems' fingerprint, its settings, and its logs."""
        manifest: dict[str, Any] = {
            "version": FORMAT_VERSION,
            "run_id": run_id,
            "problems": problems,
        }
        if trajectories:
            manifest["trajectories"] = trajectories
        write_atomically(self._manifest, json.dumps(manifest, indent=2))
        write_atomically(self.config, config)

    def manifest(self) -> dict[str, Any]:
        """What `describe` wrote besides the settings."""
        manifest = self._read(self._manifest)
        if not isinstance(version := manifest.get("version"), int):
            raise RunError(f"{self._manifest} is damaged: it names no version.")
        if version > FORMAT_VERSION:
            raise RunError(f"{self.path} {NEWER}")
        return manifest

    def settings(self) -> dict[str, Any]:
        """The run's saved settings, unchecked."""
        return self._read(self.config, tomllib.loads)

    def save_evaluation(self, stage: str, record: Mapping[str, Any]) -> None:
        self._evaluation(stage).parent.mkdir(exist_ok=True)
        write_atomically(self._evaluation(stage), json.dumps(record, default=repr))

    def evaluation(self, stage: str) -> dict[str, Any]:
        return self._read(self._evaluation(stage))

    def _evaluation(self, stage: str) -> Path:
        return self.path / "evaluations" / f"{stage}.json"

    def _read(self, path: Path, parse: Callable[[str], Any] = json.loads) -> dict[str, Any]:
        try:
            return dict(parse(path.read_text("utf-8-sig")))
        except (OSError, TypeError, ValueError) as error:
            raise RunError(f"The run cannot go on, because {path} is damaged: {error}") from error


def weights_in(folder: str | Path) -> Path:
    """The trained weights if the folder is a run's, and otherwise the folder itself."""
    run = RunFolder(Path(os.path.expanduser(folder)))  # noqa: PTH111 - the method may raise
    if not run.holds_run:
        return run.path
    if not run.finished:
        latest = run.last_checkpoint
        raise ModelError(
            f"The run in {folder} has not finished. Go on with it with `ratoon train --output "
            f"{folder} --resume`{f', or give its checkpoint {latest}' if latest else ''}."
        )
    return run.weights(lora=run.weights(lora=True).exists())


@dataclass(frozen=True)
class Registered:
    """A version, ready to be loaded."""

    name: str
    number: int
    base: str
    adapter: Path | None
    """A folder with its verified files, or ``None`` for version 0, the base model."""

    @property
    def label(self) -> str:
        return f"{self.name}@{self.number}"


def names_version(text: str | Path | None) -> bool:
    """Whether the text has the form ``NAME@VERSION`` and is not an existing path."""
    return bool(_VERSION_PATTERN.fullmatch(str(text))) and not Path(str(text)).exists()


def find_registered(text: str, config: StoreConfig) -> Registered | None:
    """What ``NAME@3``, ``NAME@live`` or ``NAME@canary`` means. Other texts, and paths, give None.

    Raises:
        NotFoundError: The text has that form, but the registry has no such version.
    """
    if not names_version(text):
        return None
    name, _, which = text.rpartition("@")
    with open_store(config, must_exist=True) as store:
        registry, state = store.registry, store.registry.state(name)
        if not (versions := registry.versions(name)):
            raise NotFoundError(f"There is no model {name!r} in {store.name}.")
        number = int(which) if which.isdecimal() else getattr(state, which)
        if number is None:
            raise NotFoundError(f"The model {name!r} has no canary.")
        if number == BASE:
            return Registered(name, BASE, registry.base(name) or versions[-1].base, None)
        base = registry.version(name, number).base
        return Registered(name, number, base, registry.adapter(name, number))


def find_numbered(given: str | Path | int, config: RegistryConfig) -> Registered | None:
    """Like `find_registered`, where a number alone is a version of the model in ``config``."""
    text = str(given)
    is_number = isinstance(given, int) or (text.isdecimal() and not Path(text).exists())
    return find_registered(f"{config.name}@{text}" if is_number else text, config)


def locate_model(model: str) -> str:
    """Resolve a model folder or a run to an absolute path. A hub name is returned unchanged."""
    path = weights_in(model)
    if is_adapter(path) or names_version(model):
        raise ModelError(f"{model} is an adapter. Pass it as --adapter.")
    if path.is_dir():
        return str(path.resolve())
    if path.exists():
        raise ModelError(f"{model} is a file. A model is a folder, or a name on the hub.")
    if path.is_absolute() or model.startswith((".", "~")) or len(path.parts) > 2:
        raise ModelError(f"The model folder {model} does not exist.")
    return model


def is_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").is_file()
