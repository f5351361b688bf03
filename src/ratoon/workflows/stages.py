"""From a plan to the stages that the loop runs."""

import math
from collections.abc import Iterator

from ratoon.core.backend import Update
from ratoon.core.seeds import derive_seed
from ratoon.core.source import GroupSource
from ratoon.rollout import Player
from ratoon.sources import LiveSource, RecordedSource
from ratoon.training.dpo import Dpo
from ratoon.training.grpo import Grpo
from ratoon.training.kl import KlControl
from ratoon.training.loop import Stage
from ratoon.training.method import Method
from ratoon.training.outcomes import Outcomes
from ratoon.training.schedule import Schedule
from ratoon.training.supervised import Supervised
from ratoon.workflows.config import TrainConfig
from ratoon.workflows.plan import Plan


def build_stages(plan: Plan, player: Player) -> Iterator[Stage]:
    """The plan's stages in order. ``player`` draws the answers that are trained on."""
    config = plan.config
    for name in plan.stages:
        seed = derive_seed(config.seed, name)
        source: GroupSource
        if name in plan.recorded:
            source = RecordedSource(plan.recorded[name], seed)
        else:
            source = LiveSource(player, plan.problems["train"], config.group_size, seed)

        steps, rate = plan.setting(name, "steps"), plan.setting(name, "lr")
        warmup = _given_or(config.warmup_steps, min(steps // 10, 10))
        yield Stage(
            name=name,
            method=_method(name, config),
            source=source,
            schedule=Schedule(steps, rate, warmup, config.lr_scheduler, config.min_lr),
            batch_size=plan.setting(name, "batch_size"),
            update=Update(rate, config.max_grad_norm, config.weight_decay),
            validate_every=_given_or(config.validate_every, max(math.ceil(steps / 3), 10)),
        )


def _method(stage: str, config: TrainConfig) -> Method:
    if stage == "sft":
        return Supervised()
    if stage == "dpo":
        return Dpo(config.dpo_beta)
    if config.offline == "outcomes":
        return Outcomes(config.scale_rewards)
    return Grpo(
        kl=KlControl(config.kl_weight, config.kl_target, config.kl_max),
        temperature=config.temperature,
        clip_low=config.clip_eps,
        clip_high=config.clip_eps_high or config.clip_eps,
        entropy_bonus=config.entropy_bonus,
        updates_per_batch=config.updates_per_batch,
        scale_rewards=config.scale_rewards,
        mask_cut_off=config.mask_cut_off,
        refill_tied=config.refill_tied,
    )


def _given_or(value: int | None, default: int) -> int:
    return default if value is None else value
