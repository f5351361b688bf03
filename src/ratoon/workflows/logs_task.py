"""From settings to the task ``logs``."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ratoon.core.errors import ConfigError, DataError
from ratoon.core.event_loop import EventLoop
from ratoon.core.progress import Progress
from ratoon.core.task import Split
from ratoon.core.trajectories import Cohort
from ratoon.formats import calls_of
from ratoon.rewards import Reward
from ratoon.tasks.chat import TRIAL_REPLY
from ratoon.tasks.logs import LogsTask, Poser, ScoredCohort, Use, split_by_time
from ratoon.workflows.config import TaskConfig
from ratoon.workflows.logs import load_cohorts
from ratoon.workflows.scoring_setup import build_scorer

logger = logging.getLogger(__name__)

_TRIAL_PROMPT = [{"role": "user", "content": "This is a trial prompt."}]


@dataclass(frozen=True)
class LogsOptions:
    """How the logs are read, beyond what the settings say."""

    loop: EventLoop
    progress: Progress
    pinned: Collection[str] = ()
    """The trajectories that a resumed run began with, whatever has arrived or aged since."""
    ask_judge: bool = True


def logs_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that decide which trajectories are read, and so come before the task."""
    last_stage = str(settings.get("method", "grpo")).rpartition("+")[2]
    compares = last_stage != "sft" and settings.get("offline") != "resample"
    offline = {"offline": "outcomes"} if last_stage == "grpo" else {}
    return offline | ({} if compares or "top_share" in settings else {"min_agents": 1})


def build_logs_task(
    config: TaskConfig, rewards: Sequence[Reward], options: LogsOptions, *, only_test: bool
) -> LogsTask:
    """Read, split and score the trajectories. With ``only_test``, all are held out."""
    use = _use(config)
    if use == "resample" and rewards and config.judge_model:
        raise ConfigError("Fresh answers are scored by --reward or by --judge-model, not both.")
    splits, refused = _read(config, options, only_test)

    scorer = build_scorer(config)
    # Fresh answers need no verdict on the recorded ones, which a judge would be paid for.
    needs_verdicts = use in ("outcomes", "dpo") or config.top_share < 1
    no_judge = {"judge_model": None, "judge_url": None, "judge_temperature": 0}
    ranker = scorer
    if not (needs_verdicts and options.ask_judge):
        ranker = build_scorer(config.model_copy(update=no_judge))
    if use == "resample" and config.judge_model and options.ask_judge:
        options.loop.run(scorer.score_answers(_TRIAL_PROMPT, [TRIAL_REPLY]))  # fail before training
    cohorts = [cohort for part in splits.values() for cohort in part]
    outcomes = iter(options.loop.run(ranker.score_cohorts(cohorts, options.progress)))
    scored = {
        split: [ScoredCohort(cohort, next(outcomes)) for cohort in part]
        for split, part in splits.items()
    }

    calls = partial(
        calls_of,
        purposes=config.purpose,
        max_steps=config.max_steps,
        render_steps=config.render_steps,
        think=config.think,
    )
    task = LogsTask(scored, use, Poser(calls, config.top_share), scorer, rewards)
    task.refused = refused
    return task


def _use(config: TaskConfig) -> Use:
    if config.method in ("dpo", "sft+dpo"):
        return "dpo"
    return "sft" if config.method == "sft" else config.offline or "outcomes"


def _read(
    config: TaskConfig, options: LogsOptions, only_test: bool
) -> tuple[dict[Split, list[Cohort]], tuple[str, ...]]:
    logs = load_cohorts(config, options.progress, only=options.pinned)
    if only_test:
        everything = [*logs.cohorts, *logs.evaluation]
        return {"train": [], "validation": [], "test": everything}, logs.refused

    test, refused = list(logs.evaluation), logs.refused
    if config.eval_data:
        apart = config.model_copy(update={"data": config.eval_data, "min_trajectories": 1})
        held_out = load_cohorts(apart, options.progress, only=options.pinned)
        test, refused = [*held_out.cohorts, *held_out.evaluation], refused + held_out.refused
    # A window that is tested is never trained on, whoever else played in it.
    tested = {(cohort.window_id, cohort.scenario_id) for cohort in test}
    cohorts = [c for c in logs.cohorts if (c.window_id, c.scenario_id) not in tested]
    if overlap := len(logs.cohorts) - len(cohorts):
        logger.warning("Groups left out of training because the test has them too: %d.", overlap)

    splits = split_by_time(cohorts, test=not config.eval_data)
    splits["test"] += test
    if not splits["train"]:
        raise DataError(
            "No window is left to train on after holding the latest out for the test. The logs "
            "need at least two windows or scenarios; `ratoon windows` lists them."
        )
    return splits, refused
