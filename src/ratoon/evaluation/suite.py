"""Scoring a policy on fixed problems."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ratoon.core.episodes import Group, Outcome, Problem
from ratoon.core.errors import TaskError
from ratoon.core.progress import Progress, no_progress
from ratoon.core.rewards import as_reward
from ratoon.core.seeds import derive_seed
from ratoon.core.task import Metric
from ratoon.evaluation.baselines import HasBaselines
from ratoon.evaluation.recorded import loss_per_token, preference
from ratoon.evaluation.results import Evaluation, Trial
from ratoon.rollout import Player, demonstrate, replay

logger = logging.getLogger(__name__)

BATCH = 100
SAMPLE_ANSWERS = 4

RECORDED_METRICS = {"loss per token": demonstrate, "preference": replay}
"""The metrics that score recorded answers, and what renders those."""


@dataclass(frozen=True)
class Suite:
    """Problems that meet the same randomness every time, so that two results can be paired."""

    player: Player
    problems: Sequence[Problem]
    seed: int

    def evaluate(
        self, progress: Progress = no_progress, activity: str = "Evaluating"
    ) -> Evaluation:
        """Score the current weights. A problem that fails is counted, and the others go on.

        Raises:
            TaskError: No problem got a score.
        """
        metric = self.player.task.metric
        trials: list[Trial] = []
        total = len(self._recorded or self.problems)
        for start in range(0, total, BATCH):
            progress(activity, start, total)
            trials += self._read(start) if self._recorded else self._play(start)
        progress(activity, total, total)

        evaluation = Evaluation(metric, tuple(trials))
        if evaluation.failed:
            first = next(trial for trial in trials if trial.value is None)
            cause = f"{first.problem}: {first.error or 'the reward was None'}"
            if not evaluation.n:
                raise TaskError(f"None of {total} problems got a score. The first, {cause}")
            logger.warning("%d of %d got no score. The first, %s", evaluation.failed, total, cause)
        return evaluation

    def with_sample_answers(self, evaluation: Evaluation) -> Evaluation:
        """Add a few answers for people to read, where scoring drew none."""
        if not self._recorded:
            return evaluation
        problems = [group.problem for group in self._recorded[:SAMPLE_ANSWERS]]
        trials = list(evaluation.trials)
        for index, group in enumerate(self.player.play(problems, 1, self.seed)):
            trials[index] = replace(trials[index], messages=group.episodes[0].messages)
        return replace(evaluation, trials=tuple(trials))

    @cached_property
    def _recorded(self) -> list[Group]:
        """What is read in place of playing, if the metric is one of those."""
        render = RECORDED_METRICS.get(self.player.task.metric)
        return render(self.problems, self.player.renderer, self.player.max_length) if render else []

    def _read(self, start: int) -> list[Trial]:
        groups = self._recorded[start : start + BATCH]
        turns = [turn for group in groups for episode in group.episodes for turn in episode.turns]
        logprobs = dict(zip(turns, self.player.sampler.logprobs(turns), strict=True))
        trial = preference if self.player.task.metric == "preference" else loss_per_token
        return [trial(group, logprobs) for group in groups]

    def _play(self, start: int) -> list[Trial]:
        problems = self.problems[start : start + BATCH]
        return [
            self._trial(g) for g in self.player.play(problems, 1, derive_seed(self.seed, start))
        ]

    def _trial(self, group: Group) -> Trial:
        task, problem, (episode,) = self.player.task, group.problem, group.episodes
        return Trial(
            problem.id,
            _value(task.metric, problem, episode.outcome),
            label=problem.label,
            family=problem.family,
            prediction=episode.outcome.prediction,
            valid=episode.outcome.valid,
            cut_off=any(turn.cut_off for turn in episode.turns),
            messages=episode.messages,
            error=episode.error,
            parts=episode.outcome.parts,
            baselines=task.baselines(problem) if isinstance(task, HasBaselines) else {},
        )


def _value(metric: Metric, problem: Problem, outcome: Outcome) -> float | None:
    if outcome.reward is None:
        return None
    if metric == "balanced accuracy":
        if problem.label is None or outcome.prediction is None:
            raise TaskError(
                f"{problem.id}: balanced accuracy needs a label on each problem, and an "
                "Outcome with a prediction from each episode."
            )
        return float(outcome.prediction == problem.label)
    if metric == "mean profit":
        if outcome.profit is None:
            raise TaskError(f"{problem.id}: mean profit needs an Outcome with a profit.")
        return as_reward(outcome.profit)
    return outcome.reward
