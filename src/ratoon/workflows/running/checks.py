"""Settings that contradict each other, or have no effect."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from ratoon.core.errors import ConfigError
from ratoon.workflows.running.defaults import OF_PLAY
from ratoon.workflows.settings.layers import flag
from ratoon.workflows.settings.train import TrainConfig

logger = logging.getLogger(__name__)

_STAGE_SETTINGS = {
    "sft": ("sft_steps", "sft_batch_size", "sft_lr", "format_only", "top_share"),
    "grpo": ("grpo_steps", "grpo_batch_size", "grpo_lr", "offline", *OF_PLAY),
    "dpo": ("dpo_steps", "dpo_batch_size", "dpo_lr", "dpo_beta"),
}


def warn_of_unused(
    given: TrainConfig, resolved: TrainConfig, stages: Sequence[str], of_task: Mapping[str, Any]
) -> None:
    """Name each given setting that will have no effect, once.

    A saved config repeats Ratoon's defaults and those of the task, which nobody asked for.
    """
    idle = {
        f"without a {stage} stage": names
        for stage, names in _STAGE_SETTINGS.items()
        if stage not in stages
    }
    if given.offline == "outcomes" and given.mode != "hybrid":
        idle["with --offline outcomes"] = tuple(n for n in OF_PLAY if n != "scale_rewards")
    if not given.sampler:
        idle["without --sampler vllm"] = ("vllm_host", "vllm_port", "vllm_gpu_memory")
    if not given.sampler and given.task != "atropos":
        idle["without --sampler vllm or --task atropos"] = ("skip_services",)
    if not resolved.workers:
        idle["without --workers"] = ("max_staleness",)
    if given.task != "atropos":
        idle["without --task atropos"] = ("atropos_env", "atropos_url", "api_port", "generate_port")
    if given.backend == "tinker":
        idle["on Tinker"] = ("token_budget", "cache_tokens", "prefix_tree", "cuda_graphs")
    if given.mode == "offline":
        idle["with --mode offline"] = ("profit", "snapshot")
    if given.mode == "hybrid":
        idle["with --mode hybrid, where supervised training imitates the task"] = ("top_share",)
    idle[f"with --credit {resolved.credit}"] = {
        "episode": ("gamma", "gae_lambda"),
        "return": ("gae_lambda",),
        "gae": (),
    }[resolved.credit]

    stated = given.model_dump(exclude_defaults=True)
    changed = {name: value for name, value in stated.items() if value != of_task.get(name)}
    for reason, names in idle.items():
        if unused := [flag(name) for name in names if changed.pop(name, None) is not None]:
            logger.warning("No effect %s: %s.", reason, ", ".join(unused))


def check_consistent(config: TrainConfig) -> None:
    """Refuse settings that cannot go together."""
    if config.steps and config.epochs:
        raise ConfigError("Give --steps or --epochs, not both.")
    if config.reset_adapter and not config.adapter:
        raise ConfigError("--reset-adapter needs an --adapter to take the shape of.")
    if not config.lora and (config.lora_alpha or config.lora_rank != TrainConfig().lora_rank):
        raise ConfigError("--lora-rank and --lora-alpha do not apply with --no-lora.")
    if not config.lora and config.optimizer == "muon":
        raise ConfigError("--optimizer muon trains only adapters, so it cannot go with --no-lora.")
    if config.lora_layers and (config.adapter or not config.lora):
        raise ConfigError("--lora-layers applies only to a new adapter.")
    if config.kl_target and not config.kl_weight:
        raise ConfigError("--kl-target adapts --kl-weight, which must therefore be above 0.")
