"""Supervised training: every demonstrated token counts the same."""

from ratoon.core.backend import Backend, Example, Update
from ratoon.core.episodes import GroupSource
from ratoon.training.algorithms.base import Algorithm, StepRecord
from ratoon.training.metrics import update_metrics


class Sft(Algorithm):
    """Supervised training, which minimises the mean loss per token of the assistant's turns."""

    learns_from = "demonstrations"
    full_tuning_lr = 3e-5

    def step(
        self, backend: Backend, source: GroupSource, batch_size: int, update: Update
    ) -> StepRecord:
        step = StepRecord(source.next_groups(batch_size), updated=True)
        turns = [turn for g in step.groups for episode in g.episodes for turn in episode.turns]
        weight = 1 / sum(len(turn.tokens) for turn in turns)
        examples = [Example(turn.prompt, turn.tokens, weight) for turn in turns]
        with step.timed("update"):
            result = backend.train_step(examples, update)
        step.metrics |= update_metrics(examples, result, update)
        return step
