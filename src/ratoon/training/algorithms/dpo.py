"""Direct preference optimisation (DPO)."""

from collections.abc import Sequence
from statistics import fmean
from types import MappingProxyType

from ratoon.config.settings import Positive
from ratoon.core.backend import CURRENT, Backend, Example, Update
from ratoon.core.episodes import Episode, GroupSource
from ratoon.training.algorithms.base import REFERENCE, Algorithm, StepRecord
from ratoon.training.metrics import update_metrics

Pairs = Sequence[tuple[Episode, Episode]]


class Dpo(Algorithm):
    """DPO, which learns from pairs of a better and a worse answer.

    It minimises ``-log sigmoid(margin)``, against the policy that the stage began as. The margins
    are measured first. The loss's gradient is then that of a weighted log-likelihood, which any
    backend can take, however it splits a pair over its passes.
    """

    learns_from = "pairs"
    defaults = MappingProxyType({"batch_size": 8, "lr": 1e-4})
    cost = 4.6

    dpo_beta: Positive = 0.1
    """The higher, the nearer DPO stays to the starting policy."""

    def billed_passes(self, *, played: bool) -> int:
        return 4

    def begin(self, backend: Backend) -> None:
        backend.freeze(REFERENCE)

    def step(
        self, backend: Backend, source: GroupSource, batch_size: int, update: Update
    ) -> StepRecord:
        from scipy.special import expit, log_expit  # slow to import, and --help reads this file

        step = StepRecord(source.next_groups(batch_size), updated=True)
        pairs = [pair for group in step.groups for pair in group.pairs()]
        with step.timed("reference"):
            leads = zip(
                *(_logprob_gaps(backend, pairs, v) for v in (CURRENT, REFERENCE)), strict=True
            )
            margins = [self.dpo_beta * (now - at_first) for now, at_first in leads]
        examples = [
            Example(
                turn.prompt, turn.tokens, self.dpo_beta / len(pairs), sign * float(expit(-margin))
            )
            for pair, margin in zip(pairs, margins, strict=True)
            for episode, sign in zip(pair, (1, -1), strict=True)
            for turn in episode.turns
        ]
        with step.timed("update"):
            result = backend.train_step(examples, update)
        loss = -fmean(log_expit(margins))
        step.metrics |= update_metrics(examples, result, update)
        step.metrics |= {"loss": loss, "train/loss": loss, "margin": fmean(margins)}
        return step


def _logprob_gaps(backend: Backend, pairs: Pairs, version: str) -> list[float]:
    """For each pair, the log-probability of the better episode less that of the worse."""
    turns = [turn for pair in pairs for episode in pair for turn in episode.turns]
    logprobs = dict(zip(turns, map(sum, backend.logprobs(turns, version=version)), strict=True))
    return [
        sum(logprobs[turn] for turn in better.turns) - sum(logprobs[turn] for turn in worse.turns)
        for better, worse in pairs
    ]
