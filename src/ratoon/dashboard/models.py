"""The pages on the registry: each model's versions, history and rounds."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from ratoon.core.errors import RatoonError
from ratoon.dashboard.pages import Page, Paged, PageNumber
from ratoon.dashboard.runs import RunPages
from ratoon.serve.routing import Router
from ratoon.store.database import NotFoundError
from ratoon.store.history import Model, Version
from ratoon.store.ledger import Round
from ratoon.store.registry import REQUIRED, checksum, read_adapter
from ratoon.store.runs import RunFolder
from ratoon.store.store import Store

_REUSED = "The run is gone: its folder now holds another."
_REMOVED = "The run is gone: its folder was moved or removed, or is on another machine."


class Source(NamedTuple):
    """The folder that a version or a round came from, as it is now."""

    run: tuple[str, str] | None = None
    """The key and the name of its run, if the dashboard shows that."""
    loss: str | None = None
    """Why the run is gone."""


@dataclass(frozen=True)
class ModelPages:
    store: Store
    runs: RunPages
    served: str
    router: Router | None

    def routes(self) -> dict[str, Callable[..., Page]]:
        return {"/models": self.models, "/model": self.model}

    def models(self, page: PageNumber = 1) -> Page:
        paged = Paged(self._names(), page)
        server = self.router.status() if self.router else None
        return Page(
            "models",
            paged=paged,
            models=list(map(self._model, paged.rows)),
            name=self.served,
            server=server,
            test=(server and server["evidence"]) or self._last_test(),
        )

    def model(
        self, name: str, versions: PageNumber = 1, history: PageNumber = 1, rounds: PageNumber = 1
    ) -> Page:
        if name not in self._names():
            raise NotFoundError("The store has no model of this name.")
        model = self._model(name)
        return Page(
            "model",
            model=model,
            base=self.store.registry.base(name),
            versions=Paged(model.versions[::-1], versions),
            history=Paged(model.history[::-1], history),
            rounds=Paged(self.store.ledger.rounds(name)[::-1], rounds),
            source_of=partial(_source, self.runs.locator()),
            keeps_folder=_keeps_folder,
        )

    def _names(self) -> list[str]:
        """A model's first round of training comes before its first version."""
        return sorted({*self.store.registry.names(), *(r.name for r in self.store.ledger.rounds())})

    def _model(self, name: str) -> Model:
        registry = self.store.registry
        return Model(name, tuple(registry.versions(name)), tuple(registry.history(name)))

    def _last_test(self) -> dict[str, Any] | None:
        """The served model's latest test on users, which outlasts the server that made it."""
        history = self.store.registry.history(self.served)
        tests = (found for change in history[::-1] for found in change.evidence)
        return next((found for found in tests if "canary" in found), None)


def _keeps_folder(done: Round) -> bool:
    """One of corrections or of a kind removes its own, which holds users' words."""
    return done.details.keys().isdisjoint({"corrections", "pattern"})


def _source(
    locate: Callable[[str], tuple[str, str] | None], path: str, version: Version | None = None
) -> Source:
    """A round's folder has a name of its own, but a version's may have been used again."""
    if version and "config" in version.details and not _holds_run_of(Path(path), version):
        there = any(RunFolder(folder).holds_run for folder in Path(path).parents[:2])
        return Source(loss=_REUSED if there else _REMOVED)
    run = locate(path)
    return Source(run, None if run or Path(path).exists() else _REMOVED)


def _holds_run_of(adapter: Path, version: Version) -> bool:
    """By the run's id or, for a version that was registered without one, by its weights."""
    try:
        if run_id := version.details.get("run_id"):
            runs = (run for run in map(RunFolder, adapter.parents[:2]) if run.holds_run)
            return any(run.manifest().get("run_id") == run_id for run in runs)
        return _checksum(adapter, (adapter / REQUIRED[-1]).stat().st_mtime_ns) == version.checksum
    except (RatoonError, OSError):
        return False


@lru_cache(256)
def _checksum(adapter: Path, _written: int) -> str:
    return checksum(read_adapter(adapter))
