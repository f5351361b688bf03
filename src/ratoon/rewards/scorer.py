"""Scoring recorded episodes and fresh answers, by a judge, by rules or by their outcome."""

import logging
from collections import Counter
from collections.abc import Awaitable, Sequence
from functools import partial
from itertools import count
from typing import Any

from ratoon.core.episodes import Message, Outcome, Problem
from ratoon.core.progress import Progress, no_progress
from ratoon.core.trajectories import Cohort, Trajectory
from ratoon.rewards.answers import score_answer
from ratoon.rewards.archetypes import Archetype, load_archetypes
from ratoon.rewards.composite import score_trajectories
from ratoon.rewards.judge import Judge, JudgeError, Verdict, all_or_none
from ratoon.rewards.outcomes import score_outcomes

logger = logging.getLogger(__name__)


class Scorer:
    """Scores groups, and counts what became of those that went to the judge.

    Args:
        archetype: The role to score by. Without it or a judge, recorded outcomes are the reward.
        judge: Scores in place of the rules. If it is of no use at all, `ModelError` is raised.
        default: Stands in where a role is needed and none is given. By default the built-in one.
        alone: Show the judge one answer at a time, as a test must. In company, a score would
            depend on the answer's place, and so on how many different answers the model gave.

    Attributes:
        role: The archetype, or else the default.
        method: "judge", "rules" or "outcome": what scores a cohort.
    """

    def __init__(
        self,
        archetype: Archetype | None = None,
        judge: Judge | None = None,
        default: Archetype | None = None,
        *,
        alone: bool = False,
    ) -> None:
        self.role = archetype or default or load_archetypes()["default"]
        self.method = "judge" if judge else "rules" if archetype else "outcome"
        self._judge, self._alone = judge, alone
        self._counts: Counter[str] = Counter()
        self._last_problem = ""

    async def score_cohorts(
        self, cohorts: Sequence[Cohort], progress: Progress = no_progress
    ) -> list[list[Outcome]]:
        """An outcome for each trajectory. Where the judge fails, a whole cohort has no score.

        Raises:
            JudgeError: It failed on all.
        """
        done = count(1)

        async def score(cohort: Cohort) -> list[Outcome]:
            outcomes = await self._score_cohort(cohort.trajectories)
            progress("Scoring", next(done), len(cohorts))
            return outcomes

        if self._judge and cohorts:
            progress("Scoring", 0, len(cohorts))
        scored = await all_or_none(map(score, cohorts))
        if self._counts["failures"] and not self._counts["judged"]:
            raise JudgeError(f"The judge scored no group. The last time: {self._last_problem}.")
        return scored

    async def score_answers(
        self, messages: Sequence[Message], answers: Sequence[Any], problem: Problem | None = None
    ) -> list[Outcome]:
        """An outcome from 0 to 1 for each answer to a prompt. Where the judge fails, no score.

        Unrelated problems share no verdict, even on the same words. A test counts them as
        independent, and would take one slip of the judge, repeated in each, for a sure gain.
        """
        if not self._judge:
            return [score_answer(answer, self.role) for answer in answers]
        occasion = str(problem.family or problem.seed) if problem else ""
        ask = partial(
            self._judge.score_answers, messages, rubric=self.role.rubric, occasion=occasion
        )
        if not self._alone:
            return await self._outcomes(ask(answers), len(answers))
        distinct = [answer for at, answer in enumerate(answers) if answer not in answers[:at]]
        found = await all_or_none(self._outcomes(ask([answer]), 1) for answer in distinct)
        return [found[distinct.index(answer)][0] for answer in answers]

    def summary(self) -> dict[str, int]:
        """Counts of groups. ``cached`` is part of ``judged``; the judge failed on the others."""
        return {name: self._counts[name] for name in ("judged", "cached", "failures")}

    @property
    def judge_fingerprint(self) -> str | None:
        """Identifies the judge's model, once it has been called."""
        return self._judge.fingerprint if self._judge else None

    @property
    def warning(self) -> str | None:
        """What the user should know of the judge's failures so far, if it had any."""
        if not (failed := self._counts["failures"]):
            return None
        return (
            f"The judge failed on {failed} of {failed + self._counts['judged']} groups, which "
            f"have no score. The last time: {self._last_problem}."
        )

    async def _score_cohort(self, trajectories: Sequence[Trajectory]) -> list[Outcome]:
        if self._judge:
            verdict = self._judge.score_trajectories(trajectories, self.role.rubric)
            return await self._outcomes(verdict, len(trajectories))
        if self.method == "rules":
            return score_trajectories(trajectories, self.role)
        return score_outcomes(trajectories)

    async def _outcomes(self, judging: Awaitable[Verdict], size: int) -> list[Outcome]:
        try:
            verdict = await judging
        except JudgeError as error:
            if not self._last_problem:
                logger.warning("The judge failed on a group: %s. Others will be counted.", error)
            self._counts["failures"] += 1
            self._last_problem = str(error)
            return [Outcome(None) for _ in range(size)]
        self._counts.update(judged=1, cached=int(verdict.cached))
        return [
            Outcome(score, {"judge": score}, weights={"judge": 1.0}) for score in verdict.scores
        ]
