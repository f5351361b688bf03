"""What each backend and remote sampler cannot do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ratoon.core.backend import Request
from ratoon.core.errors import ConfigError


@dataclass(frozen=True)
class Limits:
    """The settings that can have only one value there. ``None`` is that of not giving one."""

    name: str
    fixed: Mapping[str, Any]


# A server's log-probabilities are comparable with the trainer's only at a temperature of 1.
_REMOTE = {"lora": True, "constrain": False, "temperature": 1.0}

MLX = Limits("MLX", {"lora": True})
VLLM = Limits("vLLM", _REMOTE | {"weight_sync_interval": 1})
GENERATE = Limits("The route /generate", {"constrain": False})
TINKER = Limits(
    "Tinker",
    _REMOTE
    | {
        "lora_alpha": 32.0,
        "lora_layers": None,
        "reset_adapter": False,
        "optimizer": "adamw",
        "entropy_bonus": 0.0,
        "precision": None,
        "sampler": None,
    },
)


def check_unconstrained(requests: Sequence[Request], limits: Limits) -> None:
    """A task can ask for a schema at any turn, so this cannot be known before it plays."""
    if any(request.constraint for request in requests):
        raise ConfigError(
            f"{limits.name} cannot hold an answer to a schema. For --task trading, add "
            "--no-constrain. A task of your own must leave out the schema."
        )
