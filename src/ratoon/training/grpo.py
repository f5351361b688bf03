"""Group relative policy optimisation: do more of what beat the rest of its group."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ratoon.core.backend import Backend, Example, StepResult, Update
from ratoon.core.episodes import Turn
from ratoon.core.errors import RunError, ServiceError
from ratoon.core.source import Draw, GroupSource
from ratoon.training.credit import Credit, Credited
from ratoon.training.kl import KlControl, mean_kl
from ratoon.training.method import REFERENCE, Method, StepRecord
from ratoon.training.metrics import rollout_metrics, update_metrics


@dataclass(kw_only=True)
class Grpo(Method):
    """Clipped policy gradient on group advantages, held near the policy that the stage began as."""

    kl: KlControl
    credit: Credit = field(default_factory=Credit)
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
        examples = self.examples(backend, source.next_groups, batch_size, step)
        self.learn(backend, examples, update, step)
        return step

    def examples(self, backend: Backend, draw: Draw, count: int, step: StepRecord) -> list[Example]:
        """Play a batch, put it on record, and give the turns to train."""

        def play(groups: int) -> list[Credited]:
            return [self.credit.assign(group, scale=self.scale_rewards) for group in draw(groups)]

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
            temperature=self.temperature,
            clip_low=self.clip_low,
            clip_high=self.clip_high,
            kl_weight=self.kl.weight,
            entropy_bonus=self.entropy_bonus,
        )
        held = self.kl.active and any(example.sampled_logprobs for example in examples)
        stale = any(group.staleness for group in step.groups)
        if held:
            with step.timed("reference"):
                examples = self._with_reference(backend, examples)
                kl = mean_kl(examples)
                if stale and self.kl.limit is not None:  # or else it can wait for the update's pass
                    kl = mean_kl(examples, backend.logprobs(examples, temperature=self.temperature))
            if self.kl.exceeded_by(kl):
                self._note_kl(kl, step)
                step.stop_reason = f"KL reached {kl:.3g} per token, which is above --kl-max"
                return []
        with step.timed("update"):
            results = self._updates(backend, examples, update)
        if held:
            self._note_kl(mean_kl(examples, results[0].logprobs) if stale else kl, step)
        step.metrics |= update_metrics(examples, results, update)
        step.updated = True
        return results

    def state(self) -> dict[str, Any]:
        return {"kl_weight": self.kl.weight}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.kl.weight = state["kl_weight"]

    def _updates(
        self, backend: Backend, examples: Sequence[Example], update: Update
    ) -> list[StepResult]:
        first, more = backend.train_step(examples, update), range(1, self.updates_per_batch)
        try:
            return [first, *(backend.train_step(examples, update) for _ in more)]
        except ServiceError as error:  # on which the loop would save the weights as a whole step's
            raise RunError(f"{error}\nA step was half made. Go on with --resume.") from error

    def _weighted(self, groups: Sequence[Credited]) -> list[Example]:
        """The turns to train, weighted so that the loss is a mean over the batch's tokens.

        Forced tokens and tied groups count in that mean. The former have no loss, and the latter
        are computed only for an entropy bonus.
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
        step.metrics |= {"kl": kl, "kl_weight": self.kl.weight}
        self.kl.adapt(kl)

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
