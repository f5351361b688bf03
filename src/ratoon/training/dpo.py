"""Direct preference optimisation: widen the lead of each better answer over a worse one."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from scipy.special import expit, log_expit

from ratoon.core.backend import CURRENT, Backend, Example, Update
from ratoon.core.episodes import Episode
from ratoon.core.source import GroupSource
from ratoon.training.method import REFERENCE, Method, StepRecord
from ratoon.training.metrics import update_metrics

Pairs = Sequence[tuple[Episode, Episode]]


@dataclass(frozen=True)
class Dpo(Method):
    """Minimises ``-log sigmoid(margin)``, against the policy that the stage began as.

    The margins are measured first. The loss's gradient is then that of a weighted log-likelihood,
    which any backend can take, however it splits a pair over its passes.
    """

    beta: float

    def begin(self, backend: Backend) -> None:
        backend.freeze(REFERENCE)

    def step(
        self, backend: Backend, source: GroupSource, batch_size: int, update: Update
    ) -> StepRecord:
        step = StepRecord(source.next_groups(batch_size), updated=True)
        pairs = [pair for group in step.groups for pair in group.pairs()]
        with step.timed("reference"):
            leads = zip(*(_leads(backend, pairs, v) for v in (CURRENT, REFERENCE)), strict=True)
            margins = [self.beta * (now - at_first) for now, at_first in leads]
        examples = [
            Example(turn.prompt, turn.tokens, self.beta / len(pairs), sign * float(expit(-margin)))
            for pair, margin in zip(pairs, margins, strict=True)
            for episode, sign in zip(pair, (1, -1), strict=True)
            for turn in episode.turns
        ]
        with step.timed("update"):
            result = backend.train_step(examples, update)
        loss = -fmean(log_expit(margins))
        step.metrics |= update_metrics(examples, [result], update)
        step.metrics |= {"loss": loss, "train/loss": loss, "margin": fmean(margins)}
        return step


def _leads(backend: Backend, pairs: Pairs, version: str) -> list[float]:
    """For each pair, the log-probability of the better episode less that of the worse."""
    turns = [turn for pair in pairs for episode in pair for turn in episode.turns]
    logprobs = dict(zip(turns, map(sum, backend.logprobs(turns, version=version)), strict=True))
    return [
        sum(logprobs[turn] for turn in better.turns) - sum(logprobs[turn] for turn in worse.turns)
        for better, worse in pairs
    ]
