"""Saving a suite, and listing those that are saved."""

import logging
import re
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from ratoon.config.settings import flag
from ratoon.core.errors import ConfigError
from ratoon.core.progress import Progress, no_progress
from ratoon.core.task import EventLoop
from ratoon.evaluation.settings import FIXED, POLICY, EvalSetConfig
from ratoon.evaluation.suites import History, histories, history
from ratoon.store.settings import StoreConfig
from ratoon.store.store import Store, open_store
from ratoon.tasks.builder import BuildContext

logger = logging.getLogger(__name__)

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")


@dataclass(frozen=True)
class SuitesResult:
    """The suite that was named, or else all of them, each with its runs."""

    suites: tuple[History, ...]
    refused: tuple[str, ...] = ()
    """A message for each record of a new suite's data that could not be used."""

    def summary(self) -> dict[str, Any]:
        return {"suites": [suite.summary() for suite in self.suites], "refused": self.refused}


def suites(
    name: str | None = None,
    *,
    save: bool = False,
    progress: Progress = no_progress,
    **settings: Any,
) -> SuitesResult:
    """List the saved suites with their scores and trends, or save a new one.

    Args:
        name: Only this suite.
        save: Keep the problems that `evaluate` would score with these settings, under ``name``.
        progress: Is told how far the work has come.
        **settings: ``database_url`` and, with ``save``, those of `evaluate` that decide the
            problems, the sampling and the scoring.

    Example:
        >>> ratoon.suites("nightly", save=True, task="trading", difficulty=["easy", "hard"])
        >>> ratoon.evaluate(suite="nightly", adapter="runs/first/adapter")
        >>> print(ratoon.suites("nightly").suites[0].trend_in_words)
    """
    config = EvalSetConfig.read(settings)
    if not save and (idle := sorted(config.stated().keys() - StoreConfig.model_fields.keys())):
        raise ConfigError(f"{flag(idle[0])} is for a new suite: ratoon suites NAME --save.")
    with open_store(config, must_exist=not save) as store:
        refused = _save(store, name or "", config, progress) if save else ()
        found = histories(store) if name is None else [history(store, name)]
    return SuitesResult(tuple(found), refused)


def _save(store: Store, name: str, config: EvalSetConfig, progress: Progress) -> tuple[str, ...]:
    if not _NAME.fullmatch(name):
        raise ConfigError(
            "A suite needs a name of up to 64 letters, digits, dots, dashes and underscores, "
            "which begins with a letter or a digit: ratoon suites NAME --save."
        )
    # It loads torch, which a listing should not wait for.
    from ratoon.evaluation.eval_sets import load_eval_set, reopen_suite, to_suite

    if idle := sorted(config.stated().keys() & {*POLICY, "suite"}):
        raise ConfigError(f"{flag(idle[0])} is no part of a suite. Give it to `ratoon eval`.")
    with closing(EventLoop()) as loop:
        context = BuildContext(loop, progress)
        eval_set = load_eval_set(config, context)
        suite = to_suite(name, eval_set)
        code = config.part(EvalSetConfig, without=FIXED - {"task", "reward"})
        reopen_suite(suite, code, context)  # one that cannot be scored is not kept
    store.evidence.add_suite(name, suite.record())
    logger.info("Saved in %s.", store.name)
    return tuple(eval_set.task.refused)
