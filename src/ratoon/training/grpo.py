"""Group relative policy optimisation: do more of what beat the rest of its group."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from ratoon.core.backend import Backend, Example, Update
from ratoon.core.episodes import Group, Turn
from ratoon.core.source import GroupSource
from ratoon.training.advantages import group_advantages, has_signal
from ratoon.training.kl import KlControl, token_kl
from ratoon.training.method import REFERENCE, Method, StepRecord
from ratoon.training.metrics import rollout_metrics, update_metrics


@dataclass(kw_only=True)
class Grpo(Method):
    """Clipped policy gradient on group advantages, held near the policy that the stage began as."""

    kl: KlControl
    temperature: float = 1.0
    """The sampler's. All log-probabilities use it, so that a fresh answer has a ratio of 1."""
    clip_low: float = 0.2
    clip_high: float = 0.2
    entropy_bonus: float = 0.0
    updates_per_batch: int = 1
    scale_rewards: bool = True
    mask_cut_off: bool = False
    refill_tied: int = 0
    """How many times to draw again in place of tied groups."""

    def begin(self, backend: Backend) -> None:
        if self.kl.active:
            backend.freeze(REFERENCE)

    def step(
        self, backend: Backend, source: GroupSource, batch_size: int, update: Update
    ) -> StepRecord:
        step = StepRecord()
        with step.timed("sample"):
            step.groups = source.next_groups(batch_size)
            wanted = len(step.groups)
            for _ in range(self.refill_tied):
                if missing := wanted - sum(map(has_signal, step.groups)):
                    step.groups += source.next_groups(missing)
        step.metrics |= rollout_metrics(step.groups)

        batch = [*filter(has_signal, step.groups)] if self.refill_tied else step.groups
        if not (examples := self._examples(batch)):
            return step
        update = replace(
            update,
            temperature=self.temperature,
            clip_low=self.clip_low,
            clip_high=self.clip_high,
            kl_weight=self.kl.weight,
            entropy_bonus=self.entropy_bonus,
        )
        if self.kl.active:
            with step.timed("reference"):
                examples, kl = self._against_reference(backend, examples)
            step.metrics |= {"kl": kl, "kl_weight": self.kl.weight}
            self.kl.adapt(kl)
            if self.kl.exceeded_by(kl):
                step.stop_reason = f"KL reached {kl:.3g} per token, which is above --kl-max"
                return step
        with step.timed("update"):
            results = [backend.train_step(examples, update) for _ in range(self.updates_per_batch)]
        step.metrics |= update_metrics(examples, results, update)
        step.updated = True
        return step

    def state(self) -> dict[str, Any]:
        return {"kl_weight": self.kl.weight}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.kl.weight = state["kl_weight"]

    def _examples(self, groups: Sequence[Group]) -> list[Example]:
        """The turns to train, weighted so that the loss is a mean over the batch's tokens.

        Tied groups count in that mean, but are computed only for an entropy bonus.
        """
        credited: list[tuple[Turn, float]] = []
        tokens = 0
        for group in groups:
            rewards = [episode.reward for episode in group.episodes]
            advantages = group_advantages(rewards, scale=self.scale_rewards)
            turns = [
                (turn, advantage)
                for episode, advantage in zip(group.episodes, advantages, strict=True)
                for turn in episode.turns
                if advantage is not None and not (self.mask_cut_off and turn.cut_off)
            ]
            tokens += sum(len(turn.tokens) for turn, _ in turns)
            if any(advantages) or self.entropy_bonus:
                credited += turns
        return [Example(t.prompt, t.tokens, 1 / tokens, a, t.logprobs) for t, a in credited]

    def _against_reference(
        self, backend: Backend, examples: Sequence[Example]
    ) -> tuple[list[Example], float]:
        """The examples with the reference's log-probabilities, and the sampler's KL from it."""
        scored = backend.logprobs(examples, temperature=self.temperature, version=REFERENCE)
        pairs = list(zip(examples, scored, strict=True))
        kl = fmean(
            token_kl(*logprobs)
            for example, reference in pairs
            for logprobs in zip(example.sampled_logprobs or (), reference, strict=True)
        )
        return [replace(example, reference_logprobs=ref) for example, ref in pairs], kl
