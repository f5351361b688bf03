"""The registries of algorithms, tasks, backends and integrations.

Entries are ``module:class`` strings, imported on demand. Their modules must import quickly and
without optional dependencies, because ``--help`` reads their settings.
"""

from collections.abc import Mapping
from importlib.metadata import version
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any

from ratoon.core.errors import ConfigError

ALGORITHMS = {
    "sft": "ratoon.training.algorithms.sft:Sft",
    "grpo": "ratoon.training.algorithms.grpo:Grpo",
    "dpo": "ratoon.training.algorithms.dpo:Dpo",
    "distill": "ratoon.training.algorithms.distill:Distill",
}
"""Subclasses of `Algorithm`, by their name in ``--method``."""

TASKS = {
    "classify": "ratoon.tasks.classify:ClassifyBuilder",
    "chat": "ratoon.tasks.chat:ChatBuilder",
    "should-respond": "ratoon.integrations.elizaos.should_respond:ShouldRespondBuilder",
    "trading": "ratoon.tasks.trading.builder:TradingBuilder",
    "logs": "ratoon.tasks.logs.builder:LogsBuilder",
    "atropos": "ratoon.integrations.atropos.extension:AtroposBuilder",
    "agent": "ratoon.tasks.agent:AgentBuilder",
    "reasoning-gym:NAME": "ratoon.integrations.environments.reasoning_gym:ReasoningGymBuilder",
    "verifiers:NAME": "ratoon.integrations.environments.verifiers:VerifiersBuilder",
}
"""Subclasses of `TaskBuilder`, by their name in ``--task``."""

TASK_VARIANTS = {"trading --bridge": "ratoon.integrations.babylon.trading:BridgeBuilder"}
"""Builders that take a task's place when their own settings ask for it."""

BACKENDS = {
    "cpu": "ratoon.backends.builder:TorchBuilder",
    "cuda": "ratoon.backends.builder:TorchBuilder",
    "mlx": "ratoon.backends.mlx:MlxBuilder",
    "tinker": "ratoon.backends.tinker:TinkerBuilder",
}
"""Subclasses of `BackendBuilder`, by their name in ``--backend``."""

EXTENSIONS = {
    "profile": "ratoon.integrations.elizaos.old_trainer:GpuProfile",
    "wandb": "ratoon.integrations.wandb:WandbExtension",
    "ray": "ratoon.integrations.ray.extension:RayExtension",
    "vllm": "ratoon.integrations.vllm.extension:VllmExtension",
    "atropos": "ratoon.integrations.atropos.extension:AtroposExtension",
}
"""Subclasses of `Extension`, in the order in which they join a run."""

DATABASES = {
    "Babylon": "ratoon.integrations.babylon.table:BabylonTable",
    "ElizaOS": "ratoon.integrations.elizaos.table:ElizaTable",
}
"""Subclasses of `ForeignTable`, by the program that writes the table."""

_MODULES = {"mlx": "mlx_lm", "qlora": "bitsandbytes", "reasoning-gym": "reasoning_gym"}


def load(registry: Mapping[str, str], name: str) -> Any:
    return resolve_name(registry[name])


def load_all(registry: Mapping[str, str]) -> dict[str, Any]:
    return {name: load(registry, name) for name in registry}


def registered_task(task: str | None) -> str | None:
    """The key in `TASKS` for a value of ``--task``, or ``None`` for a task of the user's own."""
    library, _, name = (task or "").partition(":")
    key = f"{library}:NAME" if name else task
    return key if key in TASKS else None


def has_extra(extra: str) -> bool:
    return find_spec(_MODULES.get(extra, extra)) is not None


def extra_version(extra: str) -> str:
    return version(_MODULES.get(extra, extra))


def how_to_get(extra: str) -> str:
    return f"pip install 'ratoon[{extra}]', or in a clone uv sync --extra {extra}"


def require_extra(extra: str, purpose: str) -> None:
    """Refuse to go on without an extra, and say how to get it."""
    if not has_extra(extra):
        raise ConfigError(f"For {purpose}, run: {how_to_get(extra)}")
