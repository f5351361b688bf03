"""`evaluate` and `compare`: scoring one policy, and testing one against another."""

import logging
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ratoon.backends.memory import needing_memory
from ratoon.backends.model import ModelSetup
from ratoon.core.episodes import Group
from ratoon.core.errors import ConfigError
from ratoon.core.progress import Progress, no_progress
from ratoon.core.task import EventLoop
from ratoon.evaluation.breakdowns import (
    baselines_in_words,
    slice_table,
)
from ratoon.evaluation.compare_result import CompareResult
from ratoon.evaluation.dumps import Dump, DumpSetup
from ratoon.evaluation.eval_sets import load_eval_set
from ratoon.evaluation.evidence import score_summary
from ratoon.evaluation.results import Evaluation
from ratoon.evaluation.settings import CompareConfig, EvalConfig
from ratoon.evaluation.sides import (
    compare_on,
    find_sides,
)
from ratoon.evaluation.suites import History, add_run, history
from ratoon.evaluation.trained_on import warn_if_trained_on
from ratoon.rollout.player import Player
from ratoon.store.runs import names_version
from ratoon.store.store import open_store
from ratoon.tasks.builder import BuildContext
from ratoon.tasks.classify import ClassifyTask, LabelledTask, warn_of_unknown_labels
from ratoon.tasks.judged import judge_of

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvalResult:
    """One policy's score."""

    evaluation: Evaluation
    refused: tuple[str, ...]
    """A message for each record of the data that could not be used."""
    trained_on: int = 0
    """How many of the problems the weights are known to have been trained on."""
    history: History | None = None
    """The saved suite's history, if a suite was scored. This run is the last in it."""
    dump: Dump | None = None

    @property
    def score(self) -> float:
        return self.evaluation.score

    @property
    def interval(self) -> tuple[float, float] | None:
        return self.evaluation.interval

    @property
    def baselines(self) -> list[str]:
        """Sentences that hold the score against simple rules, where the task has any."""
        return baselines_in_words(self.evaluation)

    def slice_table(self) -> list[list[str]]:
        """The score for each archetype and difficulty, with its gain over a suite's baseline."""
        past = self.history
        baseline = past.baseline if past and past.gain(past.runs[-1]) else None
        return slice_table(self.evaluation, baseline.evaluation if baseline else None)

    def summary(self) -> dict[str, Any]:
        return {
            "metric": self.evaluation.metric,
            **score_summary(self.evaluation),
            "trained_on": self.trained_on,
            "suite": self.history and self.history.summary(),
            "dump": self.dump and self.dump.summary(),
            "refused": self.refused,
        }


@needing_memory()
def evaluate(*, progress: Progress = no_progress, **settings: Any) -> EvalResult:
    """Score a model, with or without an adapter, and give the score's 95 % interval.

    A score on a saved ``suite`` is kept in the store, and held against that suite's baseline.

    Args:
        progress: Is told how far the work has come.
        **settings: Those of `EvalConfig`. ``task`` and ``reward`` may be objects, as in `train`.

    Example:
        >>> ratoon.evaluate(task="should-respond", adapter="runs/first").score
    """
    given = EvalConfig.read(settings)
    if given.stated().get("profit") == "expected":
        logger.warning("--profit has no effect on a score, which is always the realised profit.")
    with closing(EventLoop()) as loop:
        eval_set = load_eval_set(given, BuildContext(loop, progress))
        eval_set.config.check_needs()
        uses_store = given.suite or given.judge_model or eval_set.config.builder.reads_store
        if not (uses_store or names_version(given.adapter)):
            given.refuse("it is for logs, a judge, a --suite or a version", "database_url")
        model = ModelSetup(eval_set.config)
        config = model.config
        name = str(config.adapter or config.model)
        seen = warn_if_trained_on(name, eval_set.problems, config.adapter, config.model)
        if seen and config.baseline:
            raise ConfigError(f"{name} was trained on the suite, so it cannot be its --baseline.")
        if isinstance(eval_set.task, ClassifyTask) and model.renderer.labels:
            warn_of_unknown_labels(eval_set.problems, model.renderer.labels)
        wants_label = isinstance(eval_set.task, LabelledTask) and eval_set.task.labels
        if wants_label and config.adapter and not model.renderer.labels:
            logger.warning("%s was not trained to answer with a label, as it must here.", name)
        dump = DumpSetup(eval_set) if config.dump else None

        groups: list[Group] = []
        evaluator = eval_set.evaluator(
            Player.of(model, eval_set.task, model.load(), config.temperature, loop)
        )
        if dump:
            evaluator = replace(evaluator, on_group=groups.append)
        evaluation = evaluator.evaluate(progress)
    for warning in eval_set.task.warnings:
        logger.warning("%s", warning)
    judge = judge_of(eval_set.task)
    return EvalResult(
        evaluation,
        tuple(eval_set.task.refused),
        trained_on=seen,
        dump=dump.write(groups, evaluation) if dump else None,
        history=_keep(config.suite, config, evaluation, seen, judge) if config.suite else None,
    )


def _keep(
    suite: str, config: EvalConfig, evaluation: Evaluation, trained_on: int, judge: str | None
) -> History:
    """Store the run, and give the suite's history up to it, whatever others add meanwhile."""
    with open_store(config) as store:
        own = add_run(
            store, suite, config, evaluation, trained_on, baseline=config.baseline, judge=judge
        )
        past = history(store, suite)
    return replace(past, runs=tuple(run for run in past.runs if run.id <= own))


def compare(
    a: str | Path, b: str | Path, *, progress: Progress = no_progress, **settings: Any
) -> CompareResult:
    """Test whether B is better than A, on the same problems with the same randomness.

    Problems that either was trained on are left out. The result is kept in the store. `serve`
    captures these requests without rewards, so use its ``--no-capture`` if you train on such calls.

    Args:
        a: The baseline. A side is the folder of a run, an adapter or a model, a hub name,
            ``base`` for the base model of the other side, a version such as ``default@3`` or
            ``default@live``, or an endpoint such as ``http://localhost:8080/v1#MODEL``.
        b: The candidate, which the difference and the verdict are about.
        progress: Is told how far the work has come.
        **settings: Those of `CompareConfig`. ``task`` and ``reward`` may be objects, as in `train`.

    Example:
        >>> ratoon.compare("base", "runs/first", task="should-respond").verdict
    """
    config = CompareConfig.read(settings)
    sides = find_sides(a, b, config.model, config)
    with closing(EventLoop()) as loop:
        eval_set = load_eval_set(config, BuildContext(loop, progress))
        with open_store(config) as store:
            return compare_on(
                eval_set, *sides, store, loop, progress, config.concurrency, unseen_only=True
            )
