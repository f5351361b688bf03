"""Filling in a run's default and forced settings, and warning of settings with no effect."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, TypeVar

from ratoon.backends.builder import backend_builder
from ratoon.config.plugins import ALGORITHMS
from ratoon.config.settings import Mark, Unused, as_typed, flag
from ratoon.core.errors import ConfigError, TaskError
from ratoon.core.task import Task
from ratoon.tasks.builder import ConstrainConfig
from ratoon.tasks.logs.builder import LogsBuilder
from ratoon.training.algorithms.grpo import Grpo
from ratoon.training.settings import STAGE_CONFIGS, TrainConfig

logger = logging.getLogger(__name__)

Config = TypeVar("Config", bound=TrainConfig)

DEFAULT_ONLINE_RATIO = 0.2


def with_mode_defaults(config: Config) -> Config:
    """Fill in the defaults of ``--mode``, which are needed to read the task and the logs."""
    if config.hybrid_online_ratio is not None and config.mode != "hybrid":
        raise ConfigError("--hybrid-online-ratio needs --mode hybrid.")
    if config.task == "logs" and config.mode in ("online", "hybrid"):
        raise ConfigError(
            f"--task logs has no world to play in, so it is offline. For --mode {config.mode}, "
            "name the task that the logs are of, such as --task trading."
        )
    if not config.adds_logs:
        return config
    if config.builder.on_rows:
        raise ConfigError(
            f"--mode {config.mode} does not apply here: --task {config.task} learns from its own "
            "rows and reads no logs. To learn from logs, use --task logs."
        )
    if config.mode == "offline":
        config = config.with_defaults({"method": "grpo"})
    else:
        config = config.with_variable(
            "hybrid_online_ratio", "HYBRID_ONLINE_RATIO", DEFAULT_ONLINE_RATIO
        )
    return config.with_defaults(logs_builder(config).early_defaults())


def logs_builder(config: TrainConfig) -> LogsBuilder:
    """The builder of the logs added to a live task. Hybrid mode uses them only for RL."""
    of_the_task = {"eval_data", "split_seed", *(["method"] if config.mode == "hybrid" else [])}
    return config.part(LogsBuilder, without=of_the_task)


def fixed_settings(given: TrainConfig) -> dict[str, Any]:
    """The values forced by the backend, extensions and task. A conflicting flag is an error."""
    of_extensions = [extension.limits(given) for extension in given.extensions]
    stated, fixed = given.stated(), {}
    for limits in filter(
        None, [backend_builder(given).limits, *of_extensions, given.builder.limits]
    ):
        for name, value in limits.fixed.items():
            if name == "constrain" and not isinstance(given.builder, ConstrainConfig):
                continue
            if stated.get(name, value) != value:
                typed = as_typed(name, stated[name])
                raise ConfigError(f"{limits.name} cannot run with {typed}. Leave it out.")
            fixed[name] = value
    return fixed


def run_defaults(task: Task, logs: Task | None, given: TrainConfig) -> dict[str, Any]:
    """The algorithms' and the task's defaults, except those unsuited to the given settings."""
    for name in ("mode", "hybrid_online_ratio"):  # logs are read before the defaults are known
        if name in task.defaults:
            raise TaskError(f"A task's defaults cannot hold {name}. Give {flag(name)} instead.")
    algorithms = {stage: given.algorithm(stage) for stage in ALGORITHMS}
    usual = {
        f"{s}_{n}": v for s, algorithm in algorithms.items() for n, v in algorithm.defaults.items()
    }
    full_tuning = {
        f"{stage}_lr": algorithm.full_tuning_lr for stage, algorithm in algorithms.items()
    }
    dropped, offline = _unsuited(task.defaults, given), {}
    if logs and given.mode == "offline":  # the task only tests, so its pace and play do not apply
        dropped |= {"steps", *given.yielding_to("steps"), *Grpo.model_fields}
        offline = {name: value for name, value in logs.defaults.items() if name != "eval_size"}
    return given.overlay(
        {"method": "grpo", **usual},
        {name: value for name, value in task.defaults.items() if name not in dropped},
        offline,
        {} if given.lora else {**full_tuning, "optimizer": "adamw"},
    )


def warn_of_overruled(
    given: TrainConfig, of_task: Mapping[str, Any], fixed: Mapping[str, Any]
) -> None:
    """Warn of each default that the ``fixed`` settings override."""
    usual = {"constrain": True, **of_task}
    if not given.adapter:
        usual.setdefault("lora_alpha", 2 * given.lora_rank)
    lost = [
        as_typed(name, usual[name])
        for name, value in fixed.items()
        if usual.get(name, value) != value and name not in given.model_fields_set
    ]
    if lost:
        logger.warning("These defaults cannot apply here, and are dropped: %s.", ", ".join(lost))


def warn_of_unused(given: TrainConfig, resolved: TrainConfig, of_task: Mapping[str, Any]) -> None:
    """Warn once of each given setting that will have no effect.

    Values equal to Ratoon's or the task's defaults are skipped, since a saved config lists them.
    """
    used = {name for stage in resolved.stages for name in STAGE_CONFIGS[stage].model_fields}
    idle: dict[str, list[str]] = defaultdict(list)
    for stage, kind in STAGE_CONFIGS.items():
        idle[f"without a {stage} stage"] = [name for name in kind.model_fields if name not in used]
    if "demonstrations" not in resolved.signals:
        idle["without a sft stage"] += ["format_only", "top_share"]
    if "rewards" not in resolved.signals:
        idle["without a grpo stage"] += ["offline"]
    if given.offline == "outcomes" and given.mode != "hybrid":
        idle["with --offline outcomes"] = [n for n in Grpo.model_fields if n != "scale_rewards"]
    for name, mark in resolved.marks(Unused):
        if mark.when(resolved):
            idle[mark.reason.format_map(dict(resolved))].append(name)
    changed = {name for name, value in given.changed().items() if value != of_task.get(name)}
    for reason, names in idle.items():
        if unused := [name for name in names if name in changed]:
            logger.warning("No effect %s: %s.", reason, ", ".join(map(flag, unused)))
            changed -= {*unused}


def _unsuited(defaults: Mapping[str, Any], given: TrainConfig) -> set[str]:
    """The task's defaults that were tuned for other settings than the given ones."""
    dropped, grpo = set(), given.part(Grpo)
    if given.adapter or not given.lora:
        dropped |= given.marked(Mark.NEW_ADAPTER)
    if "optimizer" in given.stated() and given.optimizer != defaults.get(
        "optimizer", given.optimizer
    ):
        dropped |= {"lr", *given.yielding_to("lr")}
    if given.method == "grpo" and defaults.get("method") == "sft+grpo":
        dropped.add("grpo_steps")  # enough only to finish what supervised training began
    if grpo.kl_target and not defaults.get("kl_weight"):
        dropped.add("kl_weight")  # a weight of 0 cannot be adapted
    if not grpo.kl_weight:
        dropped.add("kl_target")
    if not given.part(ConstrainConfig).constrain:
        dropped |= {"entropy_bonus", "kl_weight"}  # what suits a few actions makes free text noise
    return dropped
