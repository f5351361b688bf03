"""From settings to the task ``logs``: reading, splitting and scoring the trajectories."""

import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Annotated, Any, Literal

from pydantic import Field

from ratoon.config.settings import Unused
from ratoon.core.errors import ConfigError, DataError
from ratoon.core.task import Metric, Split, Task
from ratoon.core.trajectories import Cohort, Trajectory
from ratoon.formats import calls_of
from ratoon.formats.logged import CallExample
from ratoon.rewards import Scorer
from ratoon.rewards.archetypes import load_archetypes
from ratoon.rewards.builder import (
    UNREWARDED,
    ScoringConfig,
    are_unrewarded,
    build_scorer,
    choose_outcomes,
)
from ratoon.rewards.judge import requests_for
from ratoon.store.settings import CallsConfig, LogsConfig
from ratoon.tasks.builder import BuildContext, DataConfig, RewardConfig, SavedProblems, TaskBuilder
from ratoon.tasks.chat import TRIAL_PROMPT, TRIAL_REPLY, try_rewards
from ratoon.tasks.logs.problems import (
    ProblemMaker,
    ScoredCohort,
    group_calls,
    separate_calls,
    split_by_time,
    split_calls,
)
from ratoon.tasks.logs.task import LogsTask, Use

logger = logging.getLogger(__name__)

_USES: dict[Metric, Use] = {"mean reward": "resample", "loss per token": "sft"}
_NOT_IN_HYBRID = Unused(
    "with --mode hybrid, where supervised training imitates the task",
    lambda config: config.mode == "hybrid",
)


class LogsTaskConfig(DataConfig, ScoringConfig, CallsConfig, LogsConfig):
    """How logs are learned from."""

    offline: Literal["outcomes", "resample"] | None = None
    """For logs: train the recorded calls by how they turned out (default), or fresh answers."""
    top_share: Annotated[float, Field(gt=0, le=1), _NOT_IN_HYBRID] = 1.0
    """For logs: supervised training imitates this share of each group, from its best.
    It is 0.5 unless given."""


class LogsBuilder(TaskBuilder, LogsTaskConfig, RewardConfig):
    """What agents did, from files or from the store."""

    @property
    def reads_store(self) -> bool:
        return True

    def early_defaults(self) -> dict[str, Any]:
        signals = self.signals or ["rewards"]
        compares = bool({"rewards", "pairs"} & {*signals}) and self.offline != "resample"
        return {
            **({"offline": "outcomes"} if "rewards" in signals else {}),
            **({"top_share": 0.5} if "demonstrations" in signals else {}),
            **({} if compares or self.top_share != 1 else {"min_agents": 1}),
        }

    def build(self, context: BuildContext) -> LogsTask:
        self.refuse("the latest windows are held out, or those of --eval-data", "split_seed")
        return _build(self, context)

    def reopen(self, saved: SavedProblems, context: BuildContext) -> Task:
        # Recorded answers have their scores with them, and need no judge or rubric.
        scorer = build_scorer(self if self._scores_by_role(saved) else ScoringConfig(), alone=True)
        use, rewards = _USES.get(saved.metric, "dpo"), context.code.rewards(self.reward)
        return LogsTask({"train": [], "test": []}, use, ProblemMaker(calls_of), scorer, rewards)

    def rules(self, saved: SavedProblems) -> str:
        if not self._scores_by_role(saved):
            return ""
        return load_archetypes(self.rubrics)[self.archetype or ""].hash

    def _scores_by_role(self, saved: SavedProblems) -> bool:
        """Whether fresh answers go before a judge or an archetype's rules."""
        return saved.metric == "mean reward" and not self.reward


def _build(config: LogsBuilder, context: BuildContext) -> LogsTask:
    rewards = context.code.rewards(config.reward)
    use = _use(config)
    if use == "resample" and rewards and config.judge_model:
        raise ConfigError("Fresh answers are scored by --reward or by --judge-model, not both.")
    if use == "resample" and not (rewards or config.judge_model):
        logger.warning(
            "Without --reward or --judge-model, --offline resample scores only the form of an "
            "answer, and nothing that the logs' episodes earned."
        )
    splits, refused = _read(config, context)

    scorer = build_scorer(config, alone=not context.is_training)
    if use == "resample" and config.judge_model and context.ask_judge:
        context.loop.run(scorer.score_answers(TRIAL_PROMPT, [TRIAL_REPLY]))  # fail before training
    ranks = use in ("outcomes", "dpo") or config.top_share < 1
    if use == "sft" and not ranks and scorer.method != "outcome":
        logger.warning("With --top-share 1, --method sft imitates all, whatever their scores.")
    cohorts = [*chain(*splits.values())]
    if not context.pinned:
        cohorts = choose_outcomes(cohorts, config)
    scores = _score(cohorts, scorer if ranks else None, context)
    in_order = map(ScoredCohort, cohorts, scores)
    scored = {split: [next(in_order) for _ in part] for split, part in splits.items()}
    _warn_of_unknown_purposes(config.purpose, cohorts)

    top_share = config.top_share
    if top_share < 1 and scorer.method == "outcome" and {*chain(*scores)} == {None}:
        logger.warning("The logs record no outcome, so all their answers are imitated.")
        top_share = 1
    task = LogsTask(scored, use, ProblemMaker(chosen_calls(config), top_share), scorer, rewards)
    task.refused = refused
    if ranks and config.judge_model and not context.pinned:
        task.judge_calls = sum(requests_for(len(cohort.trajectories)) for cohort in cohorts)
    if context.held_out is not None:  # or else the task's own check does this, on its test
        context.loop.run(try_rewards(rewards, task.problems("train")[0]))
    return task


def chosen_calls(config: CallsConfig) -> Callable[[Trajectory], Iterable[CallExample]]:
    """A function that selects the calls of a trajectory to train on."""
    return partial(
        calls_of,
        purposes=config.purpose,
        max_steps=config.max_steps,
        render_steps=config.render_steps,
        think=config.think,
    )


def _score(
    cohorts: Sequence[Cohort], scorer: Scorer | None, context: BuildContext
) -> list[list[float | None]]:
    """Each trajectory's reward: by the scorer or, without one, as recorded."""
    if context.pinned:
        return [[context.pinned[t.id] for t in cohort.trajectories] for cohort in cohorts]
    scorer = scorer or Scorer()
    if scorer.method == "judge" and not context.ask_judge:
        return [list(map(float, range(len(cohort.trajectories)))) for cohort in cohorts]
    outcomes = context.loop.run(scorer.score_cohorts(cohorts, context.progress))
    if scorer.warning:
        logger.warning("%s", scorer.warning)
    return [[outcome.reward for outcome in group] for group in outcomes]


def _warn_of_unknown_purposes(purposes: Sequence[str], cohorts: Sequence[Cohort]) -> None:
    steps = (step for cohort in cohorts for t in cohort.trajectories for step in t.steps)
    known = {"action"} | {call.purpose for step in steps for call in step.calls}
    if unknown := [purpose for purpose in purposes if purpose.strip().lower() not in known]:
        logger.warning("No call has the --purpose %s.", ", ".join(unknown))


def _use(config: LogsBuilder) -> Use:
    if "pairs" in config.signals:
        return "dpo"
    return (
        "sft"
        if config.signals and "rewards" not in config.signals
        else config.offline or "outcomes"
    )


def _read(
    config: LogsBuilder, context: BuildContext
) -> tuple[dict[Split, list[Cohort]], tuple[str, ...]]:
    from ratoon.store.selection import load_cohorts  # SQLAlchemy would slow --help

    only = context.pinned or context.only
    logs = load_cohorts(config, context.progress, only=only, to_test=context.only_test)
    by_outcome = _use(config) in ("outcomes", "dpo") and not (
        config.judge_model or config.archetype
    )
    if by_outcome and not context.only_test and are_unrewarded(logs.cohorts):
        raise DataError(UNREWARDED)
    if context.only_test:
        everything = [*logs.cohorts, *logs.evaluation]
        return {"train": [], "validation": [], "test": everything}, logs.refused

    test, refused = list(logs.evaluation), logs.refused
    if config.eval_data:
        apart = config.model_copy(update={"data": config.eval_data, "min_trajectories": 1})
        held_out = load_cohorts(apart, context.progress, only=context.pinned, to_test=True)
        test += held_out.cohorts + held_out.evaluation
        refused += held_out.refused
    # A window that is tested is never trained on, whoever else played in it.
    tested = {(cohort.window_id, cohort.scenario_id) for cohort in test}
    cohorts = [c for c in logs.cohorts if (c.window_id, c.scenario_id) not in tested]
    if overlap := len(logs.cohorts) - len(cohorts):
        logger.warning("Groups left out of training because the test has them too: %d.", overlap)

    if _use(config) == "sft":
        cohorts = _with_a_success(cohorts)
    if context.held_out is not None:
        if test:
            logger.warning("Logged groups left out for being marked for evaluation: %d.", len(test))
        cohorts, calls = separate_calls(_unseen(cohorts, context.held_out), logs.captured)
        return {"train": cohorts + group_calls(calls), "validation": [], "test": []}, refused
    if not (config.eval_data or any(t.start for cohort in cohorts for t in cohort.trajectories)):
        logger.warning("The logs have no times, so the last groups by name are held out.")
    cohorts, calls = separate_calls(cohorts, logs.captured)
    splits = split_by_time(cohorts, test=not config.eval_data)
    earlier, latest = (calls, []) if config.eval_data else split_calls(calls)
    splits["train"] += group_calls(earlier)
    splits["test"] += group_calls(latest) + test
    if not splits["train"]:
        raise DataError(
            "No window is left to train on after holding the latest out for the test. The logs "
            "need at least two windows or scenarios; `ratoon windows` lists them. To imitate the "
            "calls of one window, write them with `ratoon dataset`, and train on that file."
        )
    return splits, refused


def _with_a_success(cohorts: Sequence[Cohort]) -> list[Cohort]:
    """The cohorts that have something to imitate, so that no split is made of failures alone."""
    kept = [cohort for cohort in cohorts if not all(t.failed for t in cohort.trajectories)]
    if cohorts and not kept:
        raise DataError("Every trajectory is marked as failed, so there is nothing to imitate.")
    if left_out := len(cohorts) - len(kept):
        logger.warning("Groups left out because all their trajectories failed: %d.", left_out)
    return kept


def _unseen(cohorts: Sequence[Cohort], held_out: Collection[str]) -> list[Cohort]:
    kept = [cohort for cohort in cohorts if cohort.scenario_id not in held_out]
    if not kept:
        raise DataError(
            "No logs are left to train on: all are of scenarios that the task holds out, or of "
            "windows that are marked for evaluation."
        )
    if left_out := len(cohorts) - len(kept):
        logger.warning("Logged groups left out because their scenario is held out: %d.", left_out)
    logger.info("Logged groups to train on: %d.", len(kept))
    return kept
