"""Writing checkpoints atomically, and finding the latest complete one."""

import json
import logging
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ratoon.core.backend import Backend
from ratoon.core.errors import RunError
from ratoon.core.files import publishing, restore, tidy

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
_PUBLISHED = r"step-(\d+)"


@dataclass(frozen=True)
class Checkpoint:
    """A folder with a backend's files, and the loop's state."""

    folder: Path
    state: dict[str, Any]


@dataclass(frozen=True)
class Checkpoints:
    """A run's checkpoints: the last ``keep_checkpoints``, and the best."""

    root: Path
    keep_checkpoints: int
    annotate: Callable[[Path], None] | None = None
    """Adds what makes a checkpoint's weights usable alone, such as the chat template."""

    def folder(self, step: int) -> Path:
        return self.root / f"step-{step:06d}"

    def save(self, step: int, backend: Backend, state: dict[str, Any], best: int | None) -> None:
        """Publish a checkpoint, and only then remove those that it outdates."""
        with publishing(self.folder(step)) as draft:
            backend.save(draft)
            if self.annotate:
                self.annotate(draft)
            sizes = {path.name: path.stat().st_size for path in draft.iterdir() if path.is_file()}
            manifest = {"version": FORMAT_VERSION, "files": sizes, "state": state}
            (draft / MANIFEST).write_text(json.dumps(manifest, indent=2))
        earlier = [other for other in self._numbered(_PUBLISHED) if other <= step]
        whole = [other for other in earlier if self._open(other)]
        for other in set(earlier) - {*whole[-self.keep_checkpoints :], best}:
            shutil.rmtree(self.folder(other))
        for other in self._numbered(r"\.step-(\d+)\.(?:partial|old)"):
            tidy(self.folder(other))

    def latest(self) -> Checkpoint | None:
        """The newest whole checkpoint."""
        for step in self._numbered(r"\.step-(\d+)\.old"):
            restore(self.folder(step))
        for step in reversed(self._numbered(_PUBLISHED)):
            if checkpoint := self._open(step):
                return checkpoint
            logger.warning("%s is incomplete, so it is passed over.", self.folder(step))
        return None

    def _open(self, step: int) -> Checkpoint | None:
        folder = self.folder(step)
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            if manifest["version"] > FORMAT_VERSION:
                raise RunError(f"{folder} was written by a newer Ratoon. Upgrade to resume it.")
            sizes = {name: (folder / name).stat().st_size for name in manifest["files"]}
            return Checkpoint(folder, manifest["state"]) if sizes == manifest["files"] else None
        except (FileNotFoundError, KeyError, TypeError, ValueError):
            return None

    def _numbered(self, pattern: str) -> list[int]:
        names = (re.fullmatch(pattern, path.name) for path in self.root.glob("*"))
        return sorted(int(name[1]) for name in names if name)
