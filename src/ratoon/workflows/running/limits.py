"""Holding a run's settings to what its backend, sampler and source can do."""

import logging
from collections.abc import Mapping
from typing import Any

from ratoon.backends.limits import MLX, TINKER, VLLM, Limits
from ratoon.core.errors import ConfigError
from ratoon.workflows.settings.layers import flag
from ratoon.workflows.settings.train import TrainConfig

logger = logging.getLogger(__name__)

_ATROPOS = Limits(
    "--task atropos",
    {"method": "grpo", "mode": "online", "curriculum": False, "credit": "episode"},
)
_BY_SETTING = {
    ("backend", "mlx"): MLX,
    ("backend", "tinker"): TINKER,
    ("sampler", "vllm"): VLLM,
    ("task", "atropos"): _ATROPOS,
}


def fixed_settings(given: TrainConfig) -> dict[str, Any]:
    """The settings that the run has no choice in. One that was given otherwise is refused."""
    fixed: dict[str, Any] = {}
    for (setting, choice), limits in _BY_SETTING.items():
        if getattr(given, setting) != choice:
            continue
        for name, value in limits.fixed.items():
            if name == "constrain" and given.task != "trading":
                continue
            if name in given.model_fields_set and getattr(given, name) != value:
                raise ConfigError(
                    f"{limits.name} cannot run with {_typed(name, getattr(given, name))}. "
                    "Leave it out."
                )
            fixed[name] = value
    return fixed


def note_overruled(
    given: TrainConfig, of_task: Mapping[str, Any], fixed: Mapping[str, Any]
) -> None:
    """Say where the run will differ from the same one on a backend that can do it all."""
    usual = {"constrain": True, **of_task}
    if not given.adapter:
        usual.setdefault("lora_alpha", 2 * given.lora_rank)
    lost = [
        _typed(name, usual[name])
        for name, value in fixed.items()
        if usual.get(name, value) != value and name not in given.model_fields_set
    ]
    if lost:
        logger.warning("These defaults cannot apply here, and are dropped: %s.", ", ".join(lost))


def _typed(name: str, value: object) -> str:
    if isinstance(value, bool):
        return flag(name if value else f"no_{name}")
    return f"{flag(name)} {value}"
