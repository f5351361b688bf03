"""`score`: showing the rewards that training would give logged trajectories."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Any

from ratoon.commands.settings import ScoreConfig
from ratoon.core.episodes import Outcome
from ratoon.core.progress import Progress, no_progress
from ratoon.core.task import EventLoop
from ratoon.core.trajectories import Cohort, OutcomeName
from ratoon.rewards import Archetype, score_outcomes, score_trajectories
from ratoon.rewards.builder import (
    UNREWARDED,
    are_unrewarded,
    build_scorer,
    choose_outcomes,
    outcome_of,
)
from ratoon.store.selection import load_cohorts

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ScoredTrajectory:
    """One trajectory's standing in its cohort."""

    id: str
    agent_id: str
    rank: int | None
    """1 is the best. Ties share a rank, and a trajectory without a reward has none."""
    reward: float | None
    parts: Mapping[str, float]
    """The judge's score, the recorded outcome and each rule's score, where they exist."""


@dataclass(frozen=True)
class ScoredCohort:
    """The trajectories of one window and scenario, best first."""

    window_id: str
    scenario_id: str | None
    is_evaluation: bool
    outcome: OutcomeName | None
    """Which recorded outcome its members are compared by."""
    trajectories: tuple[ScoredTrajectory, ...]


@dataclass(frozen=True)
class ScoreResult:
    """The rewards that training would use."""

    method: str
    """judge, rules or outcome."""
    archetype: Archetype
    """Whose rubric and rules were used."""
    cohorts: tuple[ScoredCohort, ...]
    counts: Mapping[str, int]
    """Those of `Scorer.summary`."""
    refused: tuple[str, ...]
    """A message for each record of the data that could not be used."""

    def summary(self) -> dict[str, Any]:
        return {
            "method": self.method,
            "archetype": self.archetype.name,
            "archetype_hash": self.archetype.hash,
            **self.counts,
            "cohorts": [asdict(cohort) for cohort in self.cohorts],
            "refused": self.refused,
        }


def score(*, progress: Progress = no_progress, **settings: Any) -> ScoreResult:
    """Rank the trajectories of each window and scenario, and give every part of their rewards.

    Args:
        progress: Is told how far the work has come.
        **settings: Those of `LogsConfig` and `ScoringConfig`.

    Example:
        >>> ratoon.score(data="examples/logs", archetype="degen").cohorts[0].trajectories[0]
    """
    config = ScoreConfig.read(settings)
    scorer = build_scorer(config)
    logs = load_cohorts(config, progress)
    cohorts = [*logs.cohorts, *logs.evaluation]
    if scorer.method == "outcome" and are_unrewarded(cohorts):
        logger.warning(UNREWARDED)
    cohorts = choose_outcomes(cohorts, config)
    with closing(EventLoop()) as loop:
        outcomes = loop.run(scorer.score_cohorts(cohorts, progress))
    if scorer.warning:
        logger.warning("%s", scorer.warning)
    scored = tuple(
        ScoredCohort(
            cohort.window_id,
            cohort.scenario_id,
            is_evaluation=cohort.trajectories[0].is_evaluation,
            outcome=outcome_of(cohort),
            trajectories=_standings(cohort, rewards, scorer.role),
        )
        for cohort, rewards in zip(cohorts, outcomes, strict=True)
    )
    return ScoreResult(scorer.method, scorer.role, scored, scorer.summary(), tuple(logs.refused))


def _standings(
    cohort: Cohort, outcomes: Sequence[Outcome], role: Archetype
) -> tuple[ScoredTrajectory, ...]:
    members = cohort.trajectories
    rewards = sorted((o.reward for o in outcomes if o.reward is not None), reverse=True)
    ranks: dict[float | None, int] = {}
    for rank, reward in enumerate(rewards, 1):
        ranks.setdefault(reward, rank)
    standings = [
        ScoredTrajectory(
            trajectory.id,
            trajectory.agent_id,
            ranks.get(outcome.reward),
            outcome.reward,
            {**recorded.parts, **ruled.parts, **outcome.parts},
        )
        for trajectory, outcome, recorded, ruled in zip(
            members,
            outcomes,
            score_outcomes(members),
            score_trajectories(members, role),
            strict=True,
        )
    ]
    return tuple(sorted(standings, key=lambda standing: standing.rank or len(members) + 1))
