"""Group relative policy optimisation: do more of what beat the rest of its group.

Several episodes of one problem are played, and each one's reward is compared with the others'.
That comparison, the advantage, takes the place of a critic. A KL penalty keeps the policy near the
one that the stage began with. KL is in nats per token that a constraint did not force.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Annotated, Any, Protocol, TypeVar

from pydantic import Field

from ratoon.config.settings import Count, CountOrZero, NonNegative, Positive
from ratoon.core.backend import Backend, Example, Update
from ratoon.core.episodes import Draw, Group, GroupSource, Turn
from ratoon.core.errors import ConfigError, RunError, ServiceError
from ratoon.training.algorithms.base import REFERENCE, Algorithm, PlayConfig, StepRecord
from ratoon.training.algorithms.batch import Batch, LocalBatch
from ratoon.training.credit import CreditConfig, Credited, group_advantages, less_the_mean
from ratoon.training.metrics import Metrics, over_updates, rollout_metrics

MIN_WEIGHT, MAX_WEIGHT = 1e-4, 10.0
ADAPTATION_RATE = 0.2


class _Judged(Protocol):
    @property
    def has_signal(self) -> bool: ...


Judged = TypeVar("Judged", bound=_Judged)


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
        self.learn(LocalBatch(backend, examples), update, step)
        return step

    def examples(self, backend: Backend, draw: Draw, count: int, step: StepRecord) -> list[Example]:
        """Sample a batch, record it in ``step``, and return the turns to train on."""
        with step.timed("sample"):
            batch = self.refilled(lambda groups: [*map(self.credited, draw(groups))], count)
        step.groups += [each.group for each in batch]
        step.metrics |= rollout_metrics(batch)
        turns, tokens = self.trained_turns(batch)
        return [turn.example(1 / tokens, advantage) for turn, advantage in turns]

    def refilled(self, play: Callable[[int], list[Judged]], count: int) -> list[Judged]:
        """Play a batch of groups, and further ones in place of those that are tied."""
        batch = play(count)
        wanted = len(batch)
        for _ in range(self.refill_tied):
            if missing := wanted - sum(each.has_signal for each in batch):
                batch += play(missing)
        return batch

    def learn(self, batch: Batch, update: Update, step: StepRecord) -> None:
        """Update the weights, unless there is nothing to train or KL is past its limit."""
        if batch.is_empty:
            return
        update = replace(
            update,
            temperature=self.temperature,  # the sampler's, so a fresh answer has a ratio of 1
            clip_eps=self.clip_eps,
            clip_eps_high=self.clip_eps_high or self.clip_eps,
            kl_weight=self._kl_weight,
            entropy_bonus=self.entropy_bonus,
        )
        kl, stale = None, any(group.staleness for group in step.groups)
        if self._measures_kl and batch.is_sampled:
            with step.timed("reference"):  # a limit needs the present KL before the update
                kl = batch.kl(self.temperature, present=stale and self.kl_max is not None)["kl"]
        if kl is not None and self.kl_max is not None and kl > self.kl_max:
            step.stop_reason = f"KL reached {kl:.3g} per token, which is above --kl-max"
        else:
            with step.timed("update"):
                metrics = self._updates(batch, update)
            present_kl = metrics.pop("kl")
            kl = present_kl if stale else kl
            step.metrics |= metrics
            step.updated = True
        if kl is not None:
            self._note_kl(kl, step)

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

    def _updates(self, batch: Batch, update: Update) -> Metrics:
        first, more = batch.learn(update), range(1, self.updates_per_batch)
        try:
            return over_updates([first, *(batch.learn(update) for _ in more)])
        except ServiceError as error:  # the loop would checkpoint the half-made step
            raise RunError(f"{error}\nA step was half made. Go on with --resume.") from error

    def trained_turns(self, groups: Sequence[Credited]) -> tuple[list[tuple[Turn, float]], int]:
        """The turns to train on with their advantages, and the tokens that the loss is a mean over.

        Those include forced tokens, and tied groups unless they were replaced. Forced tokens have
        no loss, and tied groups are trained on only if there is an entropy bonus.
        """
        credited: list[tuple[Turn, float]] = []
        tokens = 0
        for each in groups:
            if self.refill_tied and not each.has_signal:
                continue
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
        return [(turn, advantage) for turn, advantage in credited if turn.choice_places], tokens

    def _note_kl(self, kl: float, step: StepRecord) -> None:
        step.metrics |= {"kl": kl, "kl_weight": self._kl_weight}
        if self.kl_target is not None:  # the weight rises while KL is above it, and falls below it
            factor = 1 + ADAPTATION_RATE * min(kl / self.kl_target - 1, 1.0)
            self._adapted_kl_weight = min(max(self._kl_weight * factor, MIN_WEIGHT), MAX_WEIGHT)
