"""Scoring one policy."""

import logging
import random
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from ratoon.core.episodes import Problem
from ratoon.core.errors import ConfigError
from ratoon.core.event_loop import EventLoop
from ratoon.core.progress import Progress, no_progress
from ratoon.core.seeds import derive_seed
from ratoon.core.task import Split
from ratoon.evaluation import Suite
from ratoon.rollout import Player
from ratoon.workflows.config import EvalConfig, TaskConfig
from ratoon.workflows.layers import overlay, read_toml, validate
from ratoon.workflows.logs_task import LogsOptions
from ratoon.workflows.model_setup import ModelSetup
from ratoon.workflows.results import EvalResult
from ratoon.workflows.run_folder import RunFolder
from ratoon.workflows.task_setup import TaskSetup, checked_problems

logger = logging.getLogger(__name__)


def evaluate(*, progress: Progress = no_progress, **settings: Any) -> EvalResult:
    """Score a model, with or without an adapter, and give the score's 95 % interval.

    Args:
        progress: Hears how far the work has come.
        **settings: Those of `EvalConfig`. ``task`` and ``reward`` may be objects, as in `train`.

    Example:
        >>> ratoon.evaluate(task="should-respond", adapter="runs/first/adapter").score
    """
    setup = TaskSetup(overlay(settings))
    given = validate(EvalConfig, setup.settings)
    if "profit" in given.model_fields_set and given.profit == "expected":
        logger.warning("--profit has no effect on a score, which is always the realised profit.")
    own_data = given.data or given.snapshot or given.logged_scenarios
    whole_file = given.split == "all" and own_data and not given.eval_data
    if whole_file:
        _warn_if_trained_on(given)
    split: Split = "validation" if given.split == "validation" else "test"
    with closing(EventLoop()) as loop:
        task = setup.build(given, LogsOptions(loop, progress), only_test=bool(whole_file))
        problems = checked_problems(task, loop)
        if not problems[split]:
            raise ConfigError(f"The task has no {split} problems.")
        defaults = {k: v for k, v in task.defaults.items() if k in EvalConfig.model_fields}
        defaults["temperature"] = task.defaults.get("eval_temperature")
        model = ModelSetup(validate(EvalConfig, overlay(defaults, setup.settings)))
        player = model.player(task, model.load(), model.config.temperature, loop)
        evaluation = build_suite(player, problems, split, model.config).evaluate(progress)
    for warning in task.warnings:
        logger.warning("%s", warning)
    return EvalResult(evaluation, tuple(task.refused))


def _warn_if_trained_on(config: EvalConfig) -> None:
    """Look for the run that the weights lie in, as its result or as a checkpoint."""
    weights = Path(config.adapter or config.model or "").resolve()
    for run in map(RunFolder, weights.parents[:2]):
        saved = read_toml(run.config) if run.holds_run else {}
        trained_on = [saved.get("data"), *saved.get("snapshot", ())]
        for path in filter(None, [config.data, *config.snapshot]):
            if path.resolve() in trained_on:
                logger.warning(
                    "These weights were trained on %s, so its score flatters them. "
                    "Add --split test to score only the problems that were held out.",
                    path,
                )


def build_suite(
    player: Player, problems: Mapping[Split, Sequence[Problem]], split: Split, config: TaskConfig
) -> Suite:
    """A split's problems, or a sample of them, as `train` and `evaluate` both score them."""
    chosen = problems[split]
    if config.eval_size and config.eval_size < len(chosen):
        indices = random.Random(config.split_seed).sample(range(len(chosen)), config.eval_size)
        chosen = [chosen[index] for index in sorted(indices)]
    return Suite(player, chosen, derive_seed(config.seed, split))
