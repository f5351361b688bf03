"""Everything about a run that can be settled before the model loads."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

from ratoon.core.episodes import Group, Problem
from ratoon.core.errors import ConfigError, DataError
from ratoon.core.seeds import fingerprint
from ratoon.core.task import Split, Task
from ratoon.evaluation.suite import RECORDED_METRICS
from ratoon.rollout import demonstrate, replay
from ratoon.workflows.config import GrpoConfig, TrainConfig
from ratoon.workflows.layers import flag, overlay, validate
from ratoon.workflows.logs_task import LogsOptions
from ratoon.workflows.model_setup import ModelSetup
from ratoon.workflows.task_setup import TaskSetup, checked_problems

logger = logging.getLogger(__name__)

DEFAULT_EPOCHS = 3

_STAGE_DEFAULTS = {
    "sft_batch_size": 8,
    "sft_lr": 3e-4,
    "grpo_steps": 50,
    "grpo_batch_size": 4,
    "grpo_lr": 1e-4,
    "dpo_batch_size": 8,
    "dpo_lr": 1e-4,
}
_FULL_TUNING_DEFAULTS = {"sft_lr": 3e-5, "grpo_lr": 1e-5, "dpo_lr": 1e-5, "optimizer": "adamw"}
_HELD_OUT: tuple[Split, ...] = ("validation", "test")
_PER_STAGE = ("steps", "batch_size", "lr")
_STAGE_SETTINGS = {
    "sft": ("sft_steps", "sft_batch_size", "sft_lr", "format_only", "top_share"),
    "grpo": ("grpo_steps", "grpo_batch_size", "grpo_lr", "offline", *GrpoConfig.model_fields),
    "dpo": ("dpo_steps", "dpo_batch_size", "dpo_lr", "dpo_beta"),
}
_NEED_SAMPLING = [name for name in GrpoConfig.model_fields if name != "scale_rewards"]


class Plan:
    """A run's task, problems and final settings.

    Attributes:
        config: Resolved: it names each stage's steps, batch size and learning rate.
        recorded: The groups of each stage that draws no answers of its own.
    """

    def __init__(self, settings: Mapping[str, Any], options: LogsOptions) -> None:
        setup = TaskSetup(settings)
        given = validate(TrainConfig, setup.settings)
        _check_consistent(given)
        self.task = setup.build(given, options, format_only=given.format_only)
        self.problems: dict[Split, Sequence[Problem]] = checked_problems(self.task, options.loop)
        if not self.problems["train"]:
            raise DataError(
                "No problem is left to train on after holding some out for the test. --data needs "
                "at least two different prompts, or one that --eval-data does not have."
            )

        config = validate(TrainConfig, overlay(_defaults(self.task, given), setup.settings))
        self.stages = str(config.method).split("+")
        if "grpo" in self.stages and self.task.metric == "loss per token":
            raise ConfigError(
                "GRPO needs a reward: add --reward file.py:name, or use --method sft."
            )
        if "dpo" in self.stages and not any(p.recordings for p in self.problems["train"]):
            raise ConfigError("DPO needs pairs: use --task chat with a file of them, or logs.")
        _warn_of_unused(given, self.stages)

        self.model = ModelSetup(config)
        rendering = self.model.renderer, self.model.config.max_length
        renderers = {"sft": demonstrate, "dpo": replay}
        if config.offline == "outcomes":
            renderers["grpo"] = replay
        self.recorded: dict[str, list[Group]] = {
            stage: renderers[stage](self.problems["train"], *rendering, options.progress)
            for stage in self.stages
            if stage in renderers
        }
        if render := RECORDED_METRICS.get(self.task.metric):
            for split in filter(self.problems.get, _HELD_OUT):
                try:
                    render(self.problems[split], *rendering, warn=False)  # to fail before training
                except DataError as error:
                    raise DataError(f"In the {split} split: {error}") from error
        self.config = self._resolve(self.model.config)

    @property
    def fingerprint(self) -> str:
        """Changes when the problems do, or the way that they are rendered."""
        contents = [
            (split, problem.row, problem.label, problem.demonstration, *problem.recordings)
            for split, problems in self.problems.items()
            for problem in problems
        ]
        return fingerprint([self.model.renderer.template, contents])

    def setting(self, stage: str, name: str) -> Any:
        """A stage's ``steps``, ``batch_size`` or ``lr``."""
        return getattr(self.config, f"{stage}_{name}")

    def _resolve(self, config: TrainConfig) -> TrainConfig:
        resolved: dict[str, Any] = dict.fromkeys(
            [*_PER_STAGE, "epochs", *_STAGE_DEFAULTS, "sft_steps", "dpo_steps"]
        )
        for stage in self.stages:
            own = {
                name: getattr(config, f"{stage}_{name}") or getattr(config, name)
                for name in _PER_STAGE
            }
            if own["steps"] is None:
                problems = len(self.recorded.get(stage) or self.problems["train"])
                batches = math.ceil(problems / own["batch_size"])
                own["steps"] = math.ceil((config.epochs or DEFAULT_EPOCHS) * batches)
            if config.min_lr > own["lr"]:
                raise ConfigError(f"--min-lr is above the learning rate of {stage}, {own['lr']}.")
            resolved |= {f"{stage}_{name}": value for name, value in own.items()}

        for name, value in self.model.adapter_shape.items():
            if config.lora and name in config.model_fields_set and getattr(config, name) != value:
                raise ConfigError(
                    f"{flag(name)} cannot change that of --adapter, which is {value}."
                )
        return config.model_copy(
            update=resolved | (self.model.adapter_shape if config.lora else {})
        )


def _defaults(task: Task, given: TrainConfig) -> dict[str, Any]:
    """Ratoon's and the task's, less those of the task that do not suit the given settings."""
    void: list[str] = []
    if given.adapter or not given.lora:
        void += ["lora_rank", "lora_alpha", "lora_layers"]
    tuned_with = task.defaults.get("optimizer", given.optimizer)
    if "optimizer" in given.model_fields_set and given.optimizer != tuned_with:
        void += ["lr", "sft_lr", "grpo_lr", "dpo_lr"]
    if given.method == "grpo" and task.defaults.get("method") == "sft+grpo":
        void += ["grpo_steps"]  # enough only to finish what supervised training began
    return overlay(
        {"method": "grpo", **_STAGE_DEFAULTS},
        {name: value for name, value in task.defaults.items() if name not in void},
        {} if given.lora else _FULL_TUNING_DEFAULTS,
    )


def _warn_of_unused(given: TrainConfig, stages: Sequence[str]) -> None:
    changed = given.model_dump(exclude_defaults=True)
    for stage, names in _STAGE_SETTINGS.items():
        if stage not in stages and (unused := [flag(name) for name in names if name in changed]):
            logger.warning("No effect without a %s stage: %s.", stage, ", ".join(unused))
    if given.offline == "outcomes" and (
        unused := [flag(n) for n in _NEED_SAMPLING if n in changed]
    ):
        logger.warning("No effect with --offline outcomes: %s.", ", ".join(unused))


def _check_consistent(config: TrainConfig) -> None:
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
