"""On-policy distillation: the student answers, and a teacher grades every token of the answer.

A token's lead is the teacher's log-probability of it less the student's. Reinforcing tokens by
their leads lowers the student's KL divergence from the teacher, in the situations that the student
gets itself into. Where GRPO learns one number from an episode, this learns one from each token, and
needs no reward. A task's rewards are only logged.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from types import MappingProxyType
from typing import Self

from ratoon.core.backend import Backend, Sampler, Update
from ratoon.core.episodes import GroupSource, Turn
from ratoon.training.algorithms.base import Algorithm, PlayConfig, StepRecord
from ratoon.training.credit import Credited
from ratoon.training.metrics import rollout_metrics, update_metrics


class Distill(Algorithm, PlayConfig):
    """On-policy distillation, which learns from a teacher's probabilities of its own answers."""

    learns_from = "teacher"
    defaults = MappingProxyType({"steps": 50, "batch_size": 4, "lr": 1e-4})

    _teacher: Sampler | None = None

    def taught_by(self, teacher: Sampler) -> Self:
        self._teacher = teacher
        return self

    def step(
        self, backend: Backend, source: GroupSource, batch_size: int, update: Update
    ) -> StepRecord:
        assert self._teacher
        step = StepRecord()
        with step.timed("sample"):
            step.groups = source.next_groups(batch_size)
        episodes = [episode for group in step.groups for episode in group.episodes]
        step.metrics |= rollout_metrics([Credited(group, ()) for group in step.groups])
        # Neither a tie nor a missing reward costs anything here. Only a failure does.
        step.metrics |= {
            "tied_share": None,
            "unscored_share": fmean(bool(e.error) for e in episodes),
        }
        turns = [turn for e in episodes if not e.error for turn in e.turns if turn.choice_places]
        if not turns:
            return step

        # The teacher reads at the student's temperature, and among the same allowed tokens.
        # A student that equals it then has no advantage anywhere.
        with step.timed("teacher"):
            graded = self._teacher.logprobs(turns, temperature=self.temperature)
        leads = [
            [theirs - own for theirs, own in zip(taught, turn.logprobs or (), strict=True)]
            for turn, taught in zip(turns, graded, strict=True)
        ]
        choices = sum(len(turn.choice_places) for turn in turns)
        examples = [
            replace(turn.example(1 / choices, fmean(own)), token_advantages=own)
            for turn, own in zip(turns, _less_the_others(leads, turns), strict=True)
        ]

        update = replace(update, temperature=self.temperature)
        with step.timed("update"):
            result = backend.train_step(examples, update)
        step.metrics |= update_metrics(examples, result, update)
        step.metrics["teacher_kl"] = -sum(map(sum, leads)) / choices
        step.updated = True
        return step


def _less_the_others(
    leads: Sequence[Sequence[float]], turns: Sequence[Turn]
) -> list[tuple[float, ...]]:
    """Subtract from each token's lead the mean of the other turns' at the same place.

    This baseline leaves the expected gradient as it is, since a token has no part in its own.
    Without it, a student that is far from its teacher is mostly told that all it says is wrong.
    """
    columns: dict[int, dict[int, float]] = defaultdict(dict)
    for row, turn in enumerate(turns):
        for place in turn.choice_places:
            columns[place][row] = leads[row][place]
    centred = [[*own] for own in leads]
    for place, column in columns.items():
        total, others = sum(column.values()), max(len(column) - 1, 1)
        for row, lead in column.items():
            centred[row][place] -= (total - lead) / others
    return [tuple(own) for own in centred]
