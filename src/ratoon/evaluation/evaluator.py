"""Scoring a policy on fixed problems, by sampling or by its likelihood of recorded answers."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Protocol, runtime_checkable

from scipy.special import softmax

from ratoon.core.backend import Logprobs, Tokens
from ratoon.core.episodes import Episode, Group, Outcome, Problem, Turn, as_reward, unmarked
from ratoon.core.errors import TaskError
from ratoon.core.progress import Progress, no_progress
from ratoon.core.seeds import derive_seed
from ratoon.core.task import Metric
from ratoon.evaluation.breakdowns import HasBaselines, placed
from ratoon.evaluation.results import Evaluation, Trial
from ratoon.evaluation.verdicts import Range
from ratoon.rollout.player import BasePlayer, Player, Plays
from ratoon.rollout.replay import demonstrate, replay

logger = logging.getLogger(__name__)

Choice = list[tuple[float, float]]
"""Candidate answers, each as (log-probability, share of the other episodes that it beat)."""

BATCH = 100
SAMPLE_ANSWERS = 8

RECORDED_METRICS = {"loss per token": demonstrate, "preference": replay}
"""The metrics that score recorded answers, each with the function that tokenizes them."""


def loss_per_token(group: Group, logprobs: Mapping[Turn, Logprobs]) -> Trial:
    """The loss on a demonstration, weighted by its tokens."""
    values = [value for turn in group.episodes[0].turns for value in logprobs[turn]]
    return _trial(group.problem, -fmean(values), len(values))


def preference(group: Group, logprobs: Mapping[Turn, Logprobs]) -> Trial:
    """The expected standing of the model's answer, if it had to pick among the recorded ones.

    An episode's standing is the share of the other episodes that it beat. For a simple pair, the
    score is thus the probability of picking the better answer.
    """
    rewards = [episode.reward or 0.0 for episode in group.episodes]
    ranked = [
        (episode, (sum((own > r) + (own == r) / 2 for r in rewards) - 0.5) / (len(rewards) - 1))
        for episode, own in zip(group.episodes, rewards, strict=True)
    ]
    related = _among_answers(ranked, logprobs)
    choices = related or [_among_episodes(ranked, logprobs)]
    value = fmean(
        fmean([standing for _, standing in choice], softmax([logprob for logprob, _ in choice]))
        for choice in choices
    )
    return replace(_trial(group.problem, value), unrelated=not related)


def _trial(problem: Problem, value: float, weight: float = 1.0) -> Trial:
    trial = Trial(problem.id, value, weight, family=problem.family)
    if not math.isfinite(value):
        trial = replace(trial, value=None, error="the model's probabilities are not numbers")
    return placed(trial, problem)


def _among_answers(
    ranked: Sequence[tuple[Episode, float]], logprobs: Mapping[Turn, Logprobs]
) -> list[Choice]:
    """A choice for each prompt that was answered in several ways."""
    prompts: dict[Tokens, dict[Tokens, Choice]] = defaultdict(lambda: defaultdict(list))
    for episode, standing in ranked:
        for turn in episode.turns:
            prompts[turn.prompt][turn.tokens].append((sum(logprobs[turn]), standing))
    return [
        [(same[0][0], fmean(standing for _, standing in same)) for same in answers.values()]
        for answers in prompts.values()
        if len(answers) > 1
    ]


def _among_episodes(
    ranked: Sequence[tuple[Episode, float]], logprobs: Mapping[Turn, Logprobs]
) -> Choice:
    """Compare answers to different prompts, normalised for length so the shortest cannot win."""
    length = fmean(len(turn.tokens) for episode, _ in ranked for turn in episode.turns)
    return [
        (length * fmean(value for turn in episode.turns for value in logprobs[turn]), standing)
        for episode, standing in ranked
    ]


@runtime_checkable
class HasRoles(Protocol):
    """A task that draws a problem's archetype each time that it is played."""

    def draw_archetype(self, problem: Problem) -> str | None:
        """The archetype that the problem's seed selects."""


@dataclass(frozen=True)
class Evaluator:
    """Scores a player on fixed problems and seeds, so that two evaluations can be paired."""

    player: Plays
    problems: Sequence[Problem]
    seed: int
    samples: int = 1
    """Rollouts of each problem. Each is a trial, and together they count as one in an interval."""
    on_group: Callable[[Group], None] = lambda group: None
    """Is called with each problem's rollouts."""
    reward_range: Range | None = None
    """In place of the task's own."""
    teacher: Callable[[Sequence[Turn]], list[Logprobs]] | None = None
    """If set, an episode's score is its divergence from the model that gives these."""

    def evaluate(
        self, progress: Progress = no_progress, activity: str = "Evaluating"
    ) -> Evaluation:
        """Score the current weights. A problem that fails is counted, and the others go on.

        Raises:
            TaskError: No problem got a score.
        """
        task = self.player.task
        trials: list[Trial] = []
        total = len(self._recorded or self.problems)
        size = max(1, BATCH // self.samples)
        for start in range(0, total, size):
            progress(activity, start, total)
            trials += self._read(start, size) if self._recorded else self._play(start, size)
        progress(activity, total, total)

        evaluation = Evaluation(task.metric, tuple(trials), self.reward_range or task.reward_range)
        if evaluation.failed:
            first = next(trial for trial in trials if trial.value is None)
            cause = f"{first.problem}: {first.error or 'the reward was None'}"
            if not evaluation.n:
                raise TaskError(f"None of {total} problems got a score. The first, {cause}")
            notice = "%s: %d of %d got no score. The first, %s"
            logger.warning(notice, activity, evaluation.failed, len(trials), cause)
        if count := evaluation.malformed_calls:
            logger.warning("Tool calls that were malformed or cut off, and stayed text: %d.", count)
        played_here = isinstance(self.player, BasePlayer) and not self._recorded
        if played_here and not any(trial.messages for trial in trials):
            logger.warning("The task never asked the model. Is an await missing before policy()?")
        return evaluation

    def evaluate_for_reading(self, progress: Progress, activity: str) -> Evaluation:
        """Like `evaluate`, with all the text that people need to judge each case.

        Where scoring draws no answers, the worst few cases get one.
        """
        if not self._recorded:
            groups: list[Group] = []
            evaluation = replace(self, on_group=groups.append).evaluate(progress, activity)
            played = zip(evaluation.trials, (e for g in groups for e in g.episodes), strict=True)
            trials = [replace(trial, earlier=episode.earlier) for trial, episode in played]
            return replace(evaluation, trials=tuple(trials))
        evaluation = self.evaluate(progress, activity)
        trials = [
            replace(
                trial, recorded=unmarked(max(group.episodes, key=lambda e: e.reward or 0).messages)
            )
            for trial, group in zip(evaluation.trials, self._recorded, strict=True)
        ]
        worst = evaluation.worst_first[:SAMPLE_ANSWERS]
        answered = self.player.play([self._recorded[at].problem for at in worst], 1, self.seed)
        for at, (episode,) in zip(worst, (group.episodes for group in answered), strict=True):
            trial = replace(trials[at], messages=episode.messages, earlier=episode.earlier)
            trials[at] = replace(trial, cut_off=episode.cut_off)
        return replace(evaluation, trials=tuple(trials))

    @cached_property
    def _recorded(self) -> list[Group]:
        """The tokenized recorded answers, or an empty list if the metric samples answers."""
        if not (render := RECORDED_METRICS.get(self.player.task.metric)):
            return []
        assert isinstance(self.player, Player)
        return render(self.problems, self.player.renderer, self.player.max_length)

    def _read(self, start: int, size: int) -> list[Trial]:
        assert isinstance(self.player, Player)
        groups = self._recorded[start : start + size]
        turns = [turn for group in groups for episode in group.episodes for turn in episode.turns]
        logprobs = dict(zip(turns, self.player.sampler.logprobs(turns), strict=True))
        trial = preference if self.player.task.metric == "preference" else loss_per_token
        return [trial(group, logprobs) for group in groups]

    def _play(self, start: int, size: int) -> list[Trial]:
        problems = self.problems[start : start + size]
        trials = []
        groups = self.player.play(problems, self.samples, derive_seed(self.seed, start))
        for group in _with_divergence(groups, self.teacher) if self.teacher else groups:
            problem = self._as_played(group.problem)
            trials += [placed(self._trial(problem, episode), problem) for episode in group.episodes]
            self.on_group(replace(group, problem=problem))
        return trials

    def _as_played(self, problem: Problem) -> Problem:
        if isinstance(task := self.player.task, HasRoles):
            return replace(problem, archetype=task.draw_archetype(problem))
        return problem

    def _trial(self, problem: Problem, episode: Episode) -> Trial:
        task = self.player.task
        try:
            value, error = _value(task.metric, problem, episode.outcome), episode.error
        except TaskError as fault:
            value, error = None, str(fault)
        return Trial(
            problem.id,
            value,
            label=problem.label,
            family=problem.family or (problem.id if self.samples > 1 else None),
            prediction=episode.outcome.prediction,
            probability=episode.outcome.probability,
            valid=episode.outcome.valid,
            cut_off=episode.cut_off,
            malformed_calls=episode.malformed_calls,
            messages=episode.messages,
            error=error,
            parts=episode.outcome.parts,
            baselines=task.baselines(problem) if isinstance(task, HasBaselines) else {},
        )


def _with_divergence(
    groups: Sequence[Group], teacher: Callable[[Sequence[Turn]], list[Logprobs]]
) -> list[Group]:
    """Score each episode by its log-probability less the teacher's, whose mean estimates KL."""
    turns = [turn for group in groups for episode in group.episodes for turn in episode.turns]
    taught = dict(zip(turns, map(sum, teacher(turns)), strict=True))

    def scored(episode: Episode) -> Episode:
        gap = sum(sum(turn.logprobs or ()) - taught[turn] for turn in episode.turns)
        is_known = episode.turns and not episode.error and math.isfinite(gap)
        return replace(episode, outcome=replace(episode.outcome, reward=gap if is_known else None))

    return [replace(group, episodes=tuple(map(scored, group.episodes))) for group in groups]


def _value(metric: Metric, problem: Problem, outcome: Outcome) -> float | None:
    if outcome.reward is None:
        return None
    if metric in ("accuracy", "balanced accuracy"):
        if problem.label is None or outcome.prediction is None:
            raise TaskError(
                f"{metric} needs a label on each problem, and an Outcome with a "
                "prediction from each episode."
            )
        return float(outcome.prediction == problem.label)
    if metric == "mean profit":
        if outcome.profit is None:
            raise TaskError("mean profit needs an Outcome with a profit.")
        return as_reward(outcome.profit)
    return outcome.reward
