"""Listing the registry's models, and changing which version of one is live."""

from contextlib import closing
from pathlib import Path
from typing import Any

from ratoon.core.event_loop import EventLoop
from ratoon.core.progress import Progress, no_progress
from ratoon.store import NotFoundError
from ratoon.workflows.registry.results import Model, ModelsResult, PromoteResult
from ratoon.workflows.settings.layers import overlay, validate
from ratoon.workflows.settings.registry import ModelsConfig, RegistryConfig
from ratoon.workflows.setup.store import open_store

__all__ = ["ModelsResult", "PromoteResult", "models", "promote", "rollback"]


def models(**settings: Any) -> ModelsResult:
    """List each model's versions with their data, config and evidence, and its history.

    Args:
        **settings: ``database_url``, and a ``name`` to list only that model.

    Example:
        >>> ratoon.models(name="default").models[0].state.live
    """
    config = validate(ModelsConfig, overlay(settings))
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
        progress: Hears how far the work has come.
        **settings: Those of `PromoteConfig`. Without a ``suite`` or a ``task``, a run is judged on
            its own task's held-out problems.

    Raises:
        StoreError: Another version became the live one while this one was being measured.

    Example:
        >>> result = ratoon.promote("runs/first", suite="nightly", guard=["safety"])
        >>> print(result.passed, result.reasons)
    """
    # These load torch, which listing and rolling back have no use for.
    from ratoon.workflows.registry.promotion import promote_on
    from ratoon.workflows.registry.setup import prepare_promotion
    from ratoon.workflows.setup.logs_task import LogsOptions

    with closing(EventLoop()) as loop:
        options = LogsOptions(loop, progress)
        found, gate, exam = prepare_promotion(candidate, overlay(settings), options, force=force)
        return promote_on(found, gate, exam, options, force=force)


def rollback(**settings: Any) -> PromoteResult:
    """End the canary if there is one, and otherwise make the previous live version live again.

    Args:
        **settings: ``database_url``, and the model's ``name``.

    Raises:
        StoreError: Only the base model is left.

    Example:
        >>> ratoon.rollback().live
    """
    config = validate(RegistryConfig, overlay(settings))
    with open_store(config, must_exist=True) as store:
        if config.name not in store.registry.names():
            raise NotFoundError(f"There is no model {config.name!r} in {store.name}.")
        return PromoteResult.of(store.registry.rollback(config.name))
