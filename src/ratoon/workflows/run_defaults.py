"""The settings of a run that its user did not give."""

from typing import Any

from ratoon.core.task import Task
from ratoon.workflows.config import TrainConfig
from ratoon.workflows.layers import overlay

STAGE_DEFAULTS = {
    "sft_batch_size": 8,
    "sft_lr": 3e-4,
    "grpo_steps": 50,
    "grpo_batch_size": 4,
    "grpo_lr": 1e-4,
    "dpo_batch_size": 8,
    "dpo_lr": 1e-4,
}
_FULL_TUNING_DEFAULTS = {"sft_lr": 3e-5, "grpo_lr": 1e-5, "dpo_lr": 1e-5, "optimizer": "adamw"}


def run_defaults(task: Task, logs: Task | None, given: TrainConfig) -> dict[str, Any]:
    """Ratoon's and the task's, less those of the task that do not suit the given settings."""
    void: list[str] = []
    if given.adapter or not given.lora:
        void += ["lora_rank", "lora_alpha", "lora_layers"]
    tuned_with = task.defaults.get("optimizer", given.optimizer)
    if "optimizer" in given.model_fields_set and given.optimizer != tuned_with:
        void += ["lr", "sft_lr", "grpo_lr", "dpo_lr"]
    if given.method == "grpo" and task.defaults.get("method") == "sft+grpo":
        void += ["grpo_steps"]  # enough only to finish what supervised training began
    offline = {}
    if logs and given.mode == "offline":  # the live task only tests, and the logs set the pace
        void += ["steps", "epochs", "sft_steps", "grpo_steps", "dpo_steps"]
        offline = {name: value for name, value in logs.defaults.items() if name != "eval_size"}
    return overlay(
        {"method": "grpo", **STAGE_DEFAULTS},
        {name: value for name, value in task.defaults.items() if name not in void},
        offline,
        {} if given.lora else _FULL_TUNING_DEFAULTS,
    )
