"""`models`, `promote` and `rollback`: which version of a model is live, and why."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ratoon.commands.settings import ModelsConfig
from ratoon.continual.settings import PromoteConfig
from ratoon.core.progress import Progress, no_progress
from ratoon.core.task import EventLoop
from ratoon.store.database import NotFoundError
from ratoon.store.history import Model, PromoteResult
from ratoon.store.settings import RegistryConfig
from ratoon.store.store import open_store


@dataclass(frozen=True)
class ModelsResult:
    """The registry's models, by name."""

    store: str
    models: tuple[Model, ...]
    refused: tuple[str, ...] = ()

    def summary(self) -> dict[str, Any]:
        return {"store": self.store, "models": [model.summary() for model in self.models]}


def models(**settings: Any) -> ModelsResult:
    """List each model's versions with their data, config and evidence, and its history.

    Args:
        **settings: ``database_url``, and a ``name`` to list only that model.

    Example:
        >>> ratoon.models(name="default").models[0].state.live
    """
    config = ModelsConfig.read(settings)
    with open_store(config, must_exist=True) as store:
        registry = store.registry
        names = [name for name in registry.names() if config.name in (None, name)]
        if config.name and not names:
            raise NotFoundError(f"There is no model {config.name!r} in {store.name}.")
        # Versions are read last, so that the history names none that they lack.
        histories = {name: tuple(registry.history(name)) for name in names}
        found = (Model(name, tuple(registry.versions(name)), histories[name]) for name in names)
        return ModelsResult(store.name, tuple(found))


def promote(
    candidate: str | Path | int,
    *,
    force: bool = False,
    progress: Progress = no_progress,
    **settings: Any,
) -> PromoteResult:
    """Register a candidate, and make it live if it is measurably better and breaks no guard.

    A decline is a result, and not an error.

    Args:
        candidate: A run's folder, a PEFT folder, or a registered version's number.
        force: Go ahead whatever the evidence. The history says so.
        progress: Is told how far the work has come.
        **settings: Those of `PromoteConfig`. Without a ``suite`` or a ``task``, a run is judged on
            its own task's held-out problems.

    Raises:
        StoreError: Another version became the live one while this one was being measured.

    Example:
        >>> result = ratoon.promote("runs/first", suite="nightly", guard=["safety"])
        >>> print(result.passed, result.reasons)
    """
    # It loads torch, which listing and rolling back have no use for.
    from ratoon.continual.promotion import prepare_promotion, promote_on
    from ratoon.tasks.builder import BuildContext

    with closing(EventLoop()) as loop:
        context = BuildContext(loop, progress)
        config = PromoteConfig.read(settings)
        found, gate, eval_set = prepare_promotion(candidate, config, context, force=force)
        return promote_on(found, gate, eval_set, context, force=force)


def rollback(**settings: Any) -> PromoteResult:
    """End the canary if there is one, and otherwise make the previous live version live again.

    It never returns to a version that was rolled back. Promote that version again instead.

    Args:
        **settings: ``database_url``, and the model's ``name``.

    Raises:
        StoreError: Only the base model is left.

    Example:
        >>> ratoon.rollback().live
    """
    config = RegistryConfig.read(settings)
    with open_store(config, must_exist=True) as store:
        if config.name not in store.registry.names():
            raise NotFoundError(f"There is no model {config.name!r} in {store.name}.")
        if not (state := store.registry.state(config.name)).canary:
            return PromoteResult.of(store.registry.rollback(config.name))
        from ratoon.continual.canary import evidence_so_far  # which loads the server's libraries

        details = {"evidence": evidence_so_far(store, config.name, state)}
        return PromoteResult.of(store.registry.rollback(config.name, details, ends=state))
