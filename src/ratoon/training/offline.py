"""Learning from logs: from their outcomes alone, or in one update with live groups."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from statistics import fmean
from typing import Any

from ratoon.core.backend import Backend, Example, StepResult, Update
from ratoon.core.episodes import Draw, Group, GroupSource, Turn
from ratoon.training.algorithms.base import Method, StepRecord
from ratoon.training.algorithms.batch import LocalBatch
from ratoon.training.algorithms.grpo import Grpo
from ratoon.training.credit import group_advantages
from ratoon.training.metrics import (
    Metrics,
    advantage_tally,
    combined,
    example_tally,
    update_metrics,
)

NEGLIGIBLE = 1e-6
"""The probability below which a bad answer is not worth a backward pass."""

LIVE_SIZE_STEPS = 5
"""The span, in steps, of the moving average of the live advantages' magnitude."""


@dataclass(frozen=True)
class Outcomes(Method):
    """An off-policy policy gradient on logged answers. It needs no logged logprobs and has no KL.

    Pushing down a log-probability is unbounded, and wrecks a model that would not give the answer
    anyway. So a negative advantage is multiplied by the answer's current probability, as in tapered
    off-policy REINFORCE (Le Roux et al., 2025).
    """

    advantages: Callable[[Sequence[float | None]], list[float | None]] = group_advantages
    temperature: float = 1.0
    """The temperature of the update, which in hybrid mode is the sampling temperature."""

    def step(
        self, backend: Backend, source: GroupSource, batch_size: int, update: Update
    ) -> StepRecord:
        step = StepRecord(updated=True)
        examples = self.examples(backend, source.next_groups, batch_size, step)
        with step.timed("update"):
            result = backend.train_step(examples, update)
        step.metrics = update_metrics(examples, result, update) | step.metrics
        return step

    def examples(self, backend: Backend, draw: Draw, count: int, step: StepRecord) -> list[Example]:
        """Draw a batch, record it in ``step``, and return the turns to train on."""
        step.groups = draw(count)
        credited = [pair for group in step.groups for pair in self._credit(group)]
        # Each episode's shares add up to its advantage, so episodes count equally.
        episodes = sum(len(group.episodes) for group in step.groups)
        weight = 1 / (episodes * fmean(len(turn.tokens) for turn, _ in credited))
        examples = [Example(turn.prompt, turn.tokens, weight, share) for turn, share in credited]
        good = [example for example in examples if example.advantage > 0]
        bad = [example for example in examples if example.advantage < 0]
        step.metrics |= combined(advantage_tally([share for _, share in credited]))
        with step.timed("taper"):
            return good + _tapered(backend, bad, self.temperature)

    def _credit(self, group: Group) -> Iterator[tuple[Turn, float]]:
        rewards = [episode.reward for episode in group.episodes]
        advantages = self.advantages(rewards)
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


@dataclass(kw_only=True)
class Hybrid(Method):
    """Trains on batches that mix live groups from the stage's source with groups from logs.

    Each kind's loss is weighted by its share of the batch, so a live group counts as much as a
    logged one whatever their lengths. If live advantages are not normalised, the logs' loss is
    scaled to match them, by ``offline/scale``. Clipping and KL apply only to sampled answers.
    """

    online: Grpo
    """Also makes the update, at its temperature. Only live groups get its entropy bonus."""
    offline: Grpo | Outcomes
    """Computes the logs' advantages, which it must normalise."""
    logs: GroupSource
    hybrid_online_ratio: float
    """The target share of live groups. ``online_share`` logs the actual share so far."""
    _drawn: int = 0
    _live_size: float | None = None

    def begin(self, backend: Backend) -> None:
        self.online.begin(backend)

    def step(
        self, backend: Backend, source: GroupSource, batch_size: int, update: Update
    ) -> StepRecord:
        live = self._live_among(self._drawn + batch_size) - self._live_among(self._drawn)
        self._drawn += batch_size
        step = StepRecord(metrics={"online_share": self._live_among(self._drawn) / self._drawn})
        kinds = {
            "online": (self.online, source, live),
            "offline": (self.offline, self.logs, batch_size - live),
        }
        examples: dict[str, list[Example]] = {}
        for kind, (method, supply, count) in kinds.items():
            part, draw = StepRecord(), partial(_exactly, supply)
            drawn = method.examples(backend, draw, count, part) if count else []
            examples[kind] = [replace(e, weight=e.weight * count / batch_size) for e in drawn]
            step.metrics[f"{kind}/groups"] = count
            _absorb(step, part, kind)
        step.metrics["offline/scale"] = scale = self._scale_for_logs(examples["online"])
        logged = [replace(e, weight=e.weight * scale, explores=False) for e in examples["offline"]]
        batch = LocalBatch(backend, examples["online"] + logged)
        self.online.learn(batch, update, step)
        if step.updated:
            step.metrics = _metrics_by_kind(examples, batch.results[0]) | step.metrics
        return step

    def state(self) -> dict[str, Any]:
        own = {"dealt": self._drawn, "live_size": self._live_size, "logs": self.logs.state()}
        return self.online.state() | own

    def restore(self, state: Mapping[str, Any]) -> None:
        self.online.restore(state)
        self.logs.restore(state["logs"])
        self._drawn, self._live_size = state["dealt"], state["live_size"]

    def _scale_for_logs(self, live: Sequence[Example]) -> float:
        """The recent root mean square of unscaled live advantages, and 1 until there are any."""
        squares = [example.advantage**2 for example in live if example.advantage]
        if squares and not self.online.scale_rewards:
            size = math.sqrt(fmean(squares))
            before = self._live_size or size
            self._live_size = before + (size - before) / LIVE_SIZE_STEPS
        return self._live_size or 1.0

    def _live_among(self, groups: int) -> int:
        return math.floor(Fraction(str(self.hybrid_online_ratio)) * groups + Fraction(1, 2))


def _exactly(source: GroupSource, count: int) -> list[Group]:
    """Draw exactly ``count`` groups, even across an epoch's end, to keep the live ratio."""
    groups: list[Group] = []
    while missing := count - len(groups):
        groups += source.next_groups(missing)
    return groups


def _absorb(step: StepRecord, part: StepRecord, kind: str) -> None:
    """Add a kind's groups and metrics. Those without a prefix describe the live task."""
    step.groups += part.groups
    for name, value in part.metrics.items():
        if name.startswith("seconds/"):
            step.metrics[name] = (step.metrics.get(name) or 0.0) + (value or 0.0)
        else:
            step.metrics[f"{kind}/{name}"] = value
            if kind == "online":
                step.metrics[name] = value


def _metrics_by_kind(examples: Mapping[str, Sequence[Example]], result: StepResult) -> Metrics:
    logprobs = iter(result.logprobs)
    return {
        f"{kind}/{name}": value
        for kind, own in examples.items()
        for name, value in combined(example_tally(own, [next(logprobs) for _ in own])).items()
    }
