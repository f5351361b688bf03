"""The calls in logs as rows of a dataset: their scores, and how varied they are."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any, Literal

from ratoon.config.settings import Count
from ratoon.core.episodes import Outcome
from ratoon.core.errors import DataError
from ratoon.core.progress import Progress
from ratoon.core.task import EventLoop
from ratoon.core.trajectories import Trajectory
from ratoon.formats import Logged
from ratoon.formats.chats import to_chat_row
from ratoon.formats.log_episodes import content_id
from ratoon.formats.rows import Record
from ratoon.formats.writing import Sample, chat_row
from ratoon.rewards.builder import ScoringConfig, build_scorer, choose_outcomes
from ratoon.rewards.outcomes import GAINS, credit
from ratoon.rewards.relative import rank_scores
from ratoon.store.selection import describe_reasons, load_cohorts
from ratoon.store.settings import CallsConfig, LogsConfig
from ratoon.tasks.logs.builder import chosen_calls

logger = logging.getLogger(__name__)

_FEW_TRAJECTORIES = 3


DatasetFormat = Literal[
    "chat", "csv", "preference", "calls", "trajectories", "corrections", "test-corrections"
]


class DatasetConfig(ScoringConfig, CallsConfig, LogsConfig):
    """What is written."""

    min_agents: Count = 1
    """Leave out a window's scenario if fewer agents played it."""
    format: DatasetFormat = "chat"
    """What a row is. trajectories exports every record as it was logged, and corrections those of
    the dashboard."""
    output: Path | None = None
    """The file to write. It is Parquet if it ends in .parquet, and gzipped if it ends in .gz."""
    overwrite: bool = False
    """Replace that file if it exists."""
    min_score: float | None = None
    """Leave out trajectories, or preferred answers, whose score from 0 to 1 is below this."""


def scored_samples(config: DatasetConfig, refused: list[str], progress: Progress) -> list[Sample]:
    """The samples that training would accept. Errors in the others are added to ``refused``."""
    scorer = build_scorer(config)
    logs = load_cohorts(config, progress)
    refused += logs.refused
    if held_out := sum(len(cohort.trajectories) for cohort in logs.evaluation):
        logger.info("Trajectories left out because they are marked for evaluation: %d.", held_out)
    cohorts = choose_outcomes(logs.cohorts, config)
    with closing(EventLoop()) as loop:
        outcomes = loop.run(scorer.score_cohorts(cohorts, progress))
    if scorer.warning:
        logger.warning(scorer.warning)
    samples, left_out = list[Sample](), Counter[str]()
    for cohort, scored in zip(cohorts, outcomes, strict=True):
        scores = _scores(scored)
        # Training keeps a row without a score, which is right only if none could be expected.
        needs_score = config.outcome or {*scores} != {None}
        for one, outcome, score in zip(cohort.trajectories, scored, scores, strict=True):
            if one.failed and config.format != "preference":
                left_out["that ended in an error or did not pass their scenario"] += 1
            elif score is None and config.judge_model:
                refuse(DataError("the judge gave no verdict", f"trajectory {one.id!r}"), refused)
            elif score is None and needs_score:
                left_out["without a score"] += 1
            elif own := _samples(one, score, outcome.reward, config, refused):
                samples += own
            else:
                left_out["without a call to use"] += 1
    if not samples:
        advice = "See --purpose, and --render-steps for steps without calls."
        raise DataError(f"No trajectory has a usable call: {describe_reasons(left_out)}. {advice}")
    if left_out:
        logger.info("Trajectories left out: %s.", describe_reasons(left_out))
    return samples


def _scores(cohort: Sequence[Outcome]) -> list[float | None]:
    """Use rewards from 0 to 1 as they are. Convert money, or any other scale, to ranks."""
    rewards = [outcome.reward for outcome in cohort]
    is_money = any(name in GAINS for outcome in cohort for name in outcome.parts)
    in_range = all(reward is None or 0 <= reward <= 1 for reward in rewards)
    return rewards if in_range and not is_money else rank_scores(rewards)


def _samples(
    trajectory: Trajectory,
    score: float | None,
    reward: float | None,
    config: DatasetConfig,
    refused: list[str],
) -> list[Sample]:
    examples = list(chosen_calls(config)(trajectory))
    places = [(example.step, example.call or 0) for example in examples]
    shares = {} if reward is None else credit(trajectory, reward, places)
    samples = (
        Sample(trajectory, *example, score, reward, shares.get(place))
        for example, place in zip(examples, places, strict=True)
    )
    return [sample for sample in samples if _is_readable(sample, refused)]


def _is_readable(sample: Sample, refused: list[str]) -> bool:
    """Whether training would take the chat. If not, it is refused here and now."""
    try:
        to_chat_row(Record(chat_row(sample), ""))
    except DataError as error:
        origin = f"trajectory {sample.trajectory.id!r}, step {sample.step}, call {sample.call}"
        refuse(DataError(error.problem, origin, error.field), refused)
        return False
    return True


def refuse(error: DataError, refused: list[str]) -> None:
    logger.warning("%s", error)
    refused.append(str(error))


class TrajectoryCounts:
    """Counts trajectories as they stream past."""

    def __init__(self) -> None:
        self.trajectories = 0
        self._steps = 0
        self._agents: set[str] = set()
        self._windows: set[str] = set()
        self._archetypes: Counter[str | None] = Counter()

    def count(self, logged: Logged) -> None:
        self.trajectories += 1
        self._steps += logged.step_count
        self._agents.add(logged.agent_id)
        self._windows.add(logged.window_id)
        self._archetypes[logged.archetype] += 1

    def diversity(self) -> dict[str, Any]:
        return {
            "trajectories": self.trajectories,
            "agents": len(self._agents),
            "windows": len(self._windows),
            "archetypes": _tally(self._archetypes.elements()),
            "steps": self._steps,
        }


def diversity_of(samples: Sequence[Sample]) -> dict[str, Any]:
    """Counts of what differs among the samples, and the spread of their scores."""
    trajectories = {sample.trajectory.id: sample.trajectory for sample in samples}.values()
    scores = [sample.score for sample in samples if sample.score is not None]
    return {
        "trajectories": len(trajectories),
        "agents": len({trajectory.agent_id for trajectory in trajectories}),
        "windows": len({trajectory.window_id for trajectory in trajectories}),
        "archetypes": _tally(trajectory.archetype for trajectory in trajectories),
        "distinct_prompts": len({content_id(sample.chat.messages[:-1]) for sample in samples}),
        "distinct_answers": len({content_id(sample.chat.messages[-1]) for sample in samples}),
        "purposes": _tally(sample.purpose for sample in samples),
        "action_types": _tally(sample.action_type for sample in samples),
        "scores": _spread(scores) if scores else {},
        "unscored": len(samples) - len(scores),
    }


def shortcomings(diversity: dict[str, Any]) -> Iterator[str]:
    """The ways in which samples of this `diversity_of` are too alike to teach much."""
    if diversity["trajectories"] < _FEW_TRAJECTORIES:
        yield f"it comes from fewer than {_FEW_TRAJECTORIES} trajectories"
    if diversity["distinct_answers"] == 1:
        yield "every answer is the same"
    if len(diversity["action_types"]) == 1:
        yield "every action is of one type"
    if diversity["scores"].get("deviation") == 0:
        yield "every score is the same"


def _spread(scores: Sequence[float]) -> dict[str, float]:
    return {
        "mean": fmean(scores),
        "deviation": pstdev(scores),
        "min": min(scores),
        "max": max(scores),
    }


def _tally(names: Iterable[str | None]) -> dict[str, int]:
    return dict(Counter(filter(None, names)).most_common())
