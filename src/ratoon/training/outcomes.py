"""Learning from recorded episodes: do more of what paid, and less of what did not."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from ratoon.core.backend import Backend, Example, Update
from ratoon.core.episodes import Group, Turn
from ratoon.core.source import Draw, GroupSource
from ratoon.training.advantages import group_advantages
from ratoon.training.method import Method, StepRecord
from ratoon.training.metrics import advantage_metrics, update_metrics

NEGLIGIBLE = 1e-6
"""The probability below which a bad answer is not worth a backward pass."""


@dataclass(frozen=True)
class Outcomes(Method):
    """A policy gradient on group advantages, for answers that another model wrote.

    Lowering a log-probability pays without limit, which wrecks a model that is pushed away from
    answers that it would not give anyway. So a negative advantage is multiplied by the answer's
    present probability, as in tapered off-policy REINFORCE (Le Roux et al., 2025).
    """

    scale_rewards: bool = True
    temperature: float = 1.0
    """That of the update, where it is shared with sampled answers."""

    def step(
        self, backend: Backend, source: GroupSource, batch_size: int, update: Update
    ) -> StepRecord:
        step = StepRecord(updated=True)
        examples = self.examples(backend, source.next_groups, batch_size, step)
        with step.timed("update"):
            result = backend.train_step(examples, update)
        step.metrics = update_metrics(examples, [result], update) | step.metrics
        return step

    def examples(self, backend: Backend, draw: Draw, count: int, step: StepRecord) -> list[Example]:
        """Draw a batch, put it on record, and give the turns to train."""
        step.groups = draw(count)
        credited = [pair for group in step.groups for pair in self._credit(group)]
        # Each episode's shares add up to its advantage, so episodes count equally.
        episodes = sum(len(group.episodes) for group in step.groups)
        weight = 1 / (episodes * fmean(len(turn.tokens) for turn, _ in credited))
        examples = [Example(turn.prompt, turn.tokens, weight, share) for turn, share in credited]
        good = [example for example in examples if example.advantage > 0]
        bad = [example for example in examples if example.advantage < 0]
        step.metrics |= advantage_metrics([share for _, share in credited])
        with step.timed("taper"):
            return good + _tapered(backend, bad, self.temperature)

    def _credit(self, group: Group) -> Iterator[tuple[Turn, float]]:
        rewards = [episode.reward for episode in group.episodes]
        advantages = group_advantages(rewards, scale=self.scale_rewards)
        for episode, advantage in zip(group.episodes, advantages, strict=True):
            if advantage:
                shares = [turn.praise if advantage > 0 else turn.blame for turn in episode.turns]
                for turn, share in zip(episode.turns, shares, strict=True):
                    yield turn, advantage * share / sum(shares)


def _tapered(backend: Backend, examples: Sequence[Example], temperature: float) -> list[Example]:
    scored = backend.logprobs(examples, temperature=temperature)
    chances = (math.exp(sum(logprobs)) for logprobs in scored)
    return [
        replace(example, advantage=example.advantage * chance)
        for example, chance in zip(examples, chances, strict=True)
        if chance > NEGLIGIBLE
    ]
