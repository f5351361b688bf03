"""Group relative policy optimisation: do more of what beat the rest of its group.

Several episodes of one problem are played, and each one's reward is compared with the others'.
That comparison, the advantage, takes the place of a critic. A KL penalty keeps the policy near the
one that the stage began with. KL is in nats per token that a constraint did not force.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from types import MappingProxyType
from typing import Annotated, Any

from pydantic import Field

from ratoon.config.settings import Count, CountOrZero, NonNegative, Positive
from ratoon.core.backend import Backend, Example, Logprobs, StepResult, Update
from ratoon.core.episodes import Draw, Group, GroupSource, Turn
from ratoon.core.errors import ConfigError, RunError, ServiceError
from ratoon.training.algorithms.base import REFERENCE, Algorithm, PlayConfig, StepRecord
from ratoon.training.credit import CreditConfig, Credited, group_advantages, less_the_mean
from ratoon.training.metrics import rollout_metrics, update_metrics

MIN_WEIGHT, MAX_WEIGHT = 1e-4, 10.0
ADAPTATION_RATE = 0.2


def mean_kl(examples: Sequence[Example], present: Sequence[Logprobs] | None = None) -> float:
    """Estimate the sampling policy's KL from the reference, per token.

    Given the ``present`` policy's logprobs, estimate that policy's KL by importance sampling.
    """
    own = present or [example.sampled_logprobs or () for example in examples]
    return fmean(
        math.exp(min(logprobs[place] - example.sampled_logprobs[place], 20.0))
        * token_kl(logprobs[place], example.reference_logprobs[place])
        for example, logprobs in zip(examples, own, strict=True)
        if example.sampled_logprobs and example.reference_logprobs
        for place in example.choice_places
    )


def token_kl(logprob: float, reference: float) -> float:
    """An estimate of KL from one sampled token, which is unbiased and never negative."""
    gap = min(reference - logprob, 20.0)
    return math.expm1(gap) - gap


class Grpo(Algorithm, CreditConfig, PlayConfig):
    """GRPO, which learns from the rewards of its own answers."""

    learns_from = "rewards"
    defaults = MappingProxyType({"steps": 50, "batch_size": 4, "lr": 1e-4})
    cost = 3.6

    kl_weight: NonNegative = 0.02
    """The weight of the penalty for leaving the starting policy."""
    kl_target: Positive | None = None
    """Adapt that weight to hold KL near this many nats per token."""
    kl_max: Positive | None = None
    """End GRPO once KL is above this many nats per token."""
    clip_eps: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """Clip the probability ratio this far from 1."""
    clip_eps_high: Positive | None = None
    """Another distance for the upper side."""
    updates_per_batch: Count = 1
    """Optimizer steps on each batch of answers."""
    scale_rewards: bool = True
    """Divide advantages by the group's standard deviation."""
    entropy_bonus: NonNegative = 0.0
    """The weight of a bonus for entropy."""
    mask_cut_off: bool = False
    """Do not train on answers that were cut off."""
    refill_tied: CountOrZero = 0
    """Draw new problems in place of tied groups, up to this many times a step."""

    _adapted_kl_weight: float | None = None

    def compare(self, rewards: Sequence[float]) -> Sequence[float]:
        """Each reward less its baseline, for the two or more scored episodes of an untied group."""
        return less_the_mean(rewards)

    def advantages(self, rewards: Sequence[float | None]) -> list[float | None]:
        """How much better each episode of a group did than the rest. ``None`` is no score."""
        return group_advantages(rewards, scale=self.scale_rewards, compare=self.compare)

    def check(self) -> None:
        if self.kl_target and not self.kl_weight:
            raise ConfigError("--kl-target adapts --kl-weight, which must therefore be above 0.")

    def billed_passes(self, *, played: bool) -> int:
        return self.updates_per_batch + bool(self.kl_weight) if played else 2

    def begin(self, backend: Backend) -> None:
        if self._measures_kl:
            backend.freeze(REFERENCE)

    def step(
        self, backend: Backend, source: GroupSource, batch_size: int, update: Update
    ) -> StepRecord:
        step = StepRecord()
        examples = self.examples(backend, source.next_groups, batch_size, step)
        self.learn(backend, examples, update, step)
        return step

    def examples(self, backend: Backend, draw: Draw, count: int, step: StepRecord) -> list[Example]:
        """Sample a batch, record it in ``step``, and return the turns to train on."""

        def play(groups: int) -> list[Credited]:
            return [self.credited(group) for group in draw(groups)]

        with step.timed("sample"):
            batch = play(count)
            wanted = len(batch)
            for _ in range(self.refill_tied):
                if missing := wanted - sum(each.has_signal for each in batch):
                    batch += play(missing)
        step.groups += [each.group for each in batch]
        step.metrics |= rollout_metrics(batch)
        return self._weighted([each for each in batch if each.has_signal or not self.refill_tied])

    def learn(
        self, backend: Backend, examples: Sequence[Example], update: Update, step: StepRecord
    ) -> list[StepResult]:
        """Update the weights, unless there is nothing to train or KL is past its limit."""
        if not examples:
            return []
        update = replace(
            update,
            temperature=self.temperature,  # the sampler's, so a fresh answer has a ratio of 1
            clip_eps=self.clip_eps,
            clip_eps_high=self.clip_eps_high or self.clip_eps,
            kl_weight=self._kl_weight,
            entropy_bonus=self.entropy_bonus,
        )
        has_kl = self._measures_kl and any(example.sampled_logprobs for example in examples)
        stale = any(group.staleness for group in step.groups)
        if has_kl:
            with step.timed("reference"):
                examples = self._with_reference(backend, examples)
                kl = mean_kl(examples)
                if stale and self.kl_max is not None:  # the limit needs the current KL now
                    kl = mean_kl(examples, backend.logprobs(examples, temperature=self.temperature))
            if self.kl_max is not None and kl > self.kl_max:
                self._note_kl(kl, step)
                step.stop_reason = f"KL reached {kl:.3g} per token, which is above --kl-max"
                return []
        with step.timed("update"):
            results = self._updates(backend, examples, update)
        if has_kl:
            self._note_kl(mean_kl(examples, results[0].logprobs) if stale else kl, step)
        step.metrics |= update_metrics(examples, results, update)
        step.updated = True
        return results

    def state(self) -> dict[str, Any]:
        return {"kl_weight": self._kl_weight}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._adapted_kl_weight = state["kl_weight"]

    @property
    def _kl_weight(self) -> float:
        return self.kl_weight if self._adapted_kl_weight is None else self._adapted_kl_weight

    @property
    def _measures_kl(self) -> bool:
        """KL is measured only when needed, since it costs a forward pass of the reference."""
        return self._kl_weight > 0 or self.kl_max is not None

    def credited(self, group: Group) -> Credited:
        """A group with the advantage of each of its turns."""
        if self.credit != "episode":
            return self.credit_by_turn(group, scale=self.scale_rewards)
        pairs = zip(
            group.episodes, self.advantages([e.reward for e in group.episodes]), strict=True
        )
        return Credited(group, [None if a is None else [a] * len(e.turns) for e, a in pairs])

    def _updates(
        self, backend: Backend, examples: Sequence[Example], update: Update
    ) -> list[StepResult]:
        first, more = backend.train_step(examples, update), range(1, self.updates_per_batch)
        try:
            return [first, *(backend.train_step(examples, update) for _ in more)]
        except ServiceError as error:  # the loop would checkpoint the half-made step
            raise RunError(f"{error}\nA step was half made. Go on with --resume.") from error

    def _weighted(self, groups: Sequence[Credited]) -> list[Example]:
        """The turns to train on, weighted so that the loss is a mean over the batch's tokens.

        Forced tokens and tied groups count in the denominator. Forced tokens have no loss, and tied
        groups are trained on only if there is an entropy bonus.
        """
        credited: list[tuple[Turn, float]] = []
        tokens = 0
        for each in groups:
            turns = [
                (turn, advantage)
                for episode, advantages in zip(each.group.episodes, each.advantages, strict=True)
                if advantages is not None
                for turn, advantage in zip(episode.turns, advantages, strict=True)
                if not (self.mask_cut_off and turn.cut_off)
            ]
            tokens += sum(len(turn.tokens) for turn, _ in turns)
            if each.has_signal or self.entropy_bonus:
                credited += turns
        return [
            turn.example(1 / tokens, advantage)
            for turn, advantage in credited
            if turn.choice_places
        ]

    def _note_kl(self, kl: float, step: StepRecord) -> None:
        step.metrics |= {"kl": kl, "kl_weight": self._kl_weight}
        if self.kl_target is not None:  # the weight rises while KL is above it, and falls below it
            factor = 1 + ADAPTATION_RATE * min(kl / self.kl_target - 1, 1.0)
            self._adapted_kl_weight = min(max(self._kl_weight * factor, MIN_WEIGHT), MAX_WEIGHT)

    def _with_reference(self, backend: Backend, examples: Sequence[Example]) -> list[Example]:
        """Give sampled examples the reference's log-probabilities."""
        sampled = [example for example in examples if example.sampled_logprobs]
        scored = backend.logprobs(sampled, temperature=self.temperature, version=REFERENCE)
        references = iter(scored)
        return [
            replace(example, reference_logprobs=next(references))
            if example.sampled_logprobs
            else example
            for example in examples
        ]
