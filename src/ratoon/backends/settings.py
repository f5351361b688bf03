"""The settings of every command that runs a model."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, Field

from ratoon.config.plugins import BACKENDS
from ratoon.config.settings import (
    Count,
    Mark,
    Needs,
    NonNegative,
    Positive,
    Repeatable,
    Settings,
    Unused,
    flag,
)
from ratoon.core.errors import ConfigError

if TYPE_CHECKING:
    BackendName = str
else:
    BackendName = Literal[tuple(BACKENDS)]

REMOTE_LIMITS = {"lora": True, "constrain": False, "temperature": 1.0}
"""Settings fixed for remote samplers, whose log-probabilities match ours only at temperature 1."""
_LOCAL = Unused("on Tinker", lambda config: config.backend == "tinker")


def _none_empty(texts: tuple[str, ...]) -> tuple[str, ...]:
    if not all(texts):
        raise ValueError("each text needs a character")
    return texts


def _no_spelled_booleans(arguments: dict[str, Any]) -> dict[str, Any]:
    """Turn "true" and "false" into booleans, since Jinja treats any non-empty string as true."""
    spelled = {"true": True, "false": False}
    return {name: spelled.get(str(value).lower(), value) for name, value in arguments.items()}


class ModelConfig(Settings):
    """Which model runs, and how it answers."""

    model: Annotated[str | None, Mark.POLICY] = None
    """A hub name or a folder. By default the adapter's base, or one that suits the hardware."""
    adapter: Annotated[Path | None, Mark.POLICY] = None
    """A run's folder, a PEFT folder, or a version in the registry, such as default@live."""
    backend: Annotated[BackendName | None, Mark.POLICY, Mark.ENGINE, Mark.MAY_CHANGE] = None
    """Where it runs. By default a CUDA GPU if there is one, and else the CPU."""
    remote_timeout: Annotated[Positive, Mark.POLICY, Mark.MAY_CHANGE] = 600.0
    """Seconds to wait for a server or a worker process. Unless it is given, Tinker gets 7200."""
    precision: Annotated[Literal["float32", "bfloat16"] | None, Mark.POLICY, Mark.ENGINE] = None
    """By default bfloat16 where the hardware has it."""
    qlora: Annotated[bool, Mark.POLICY, Mark.ENGINE] = False
    """Keep the frozen weights in four bits, to fit a larger model."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides all randomness but the held-out split."""
    max_tokens: Count = 256
    """The longest answer."""
    max_length: Count = 8192
    """The longest prompt, or supervised prompt and answer, in tokens."""
    temperature: NonNegative = 0.0
    """0 takes the likeliest token."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Draw from the likeliest tokens that make up this share."""
    stop: Annotated[tuple[str, ...], AfterValidator(_none_empty), Repeatable] = ()
    """A text that ends an answer. May be repeated."""
    chat_template: Annotated[Path | None, Mark.POLICY] = None
    """A Jinja file to use in place of the model's chat template."""
    chat_template_args: Annotated[
        dict[str, Any], AfterValidator(_no_spelled_booleans), Mark.POLICY
    ] = Field(default_factory=dict)
    """Arguments of the chat template, as JSON: '{"enable_thinking": false}'."""
    token_budget: Annotated[Count | None, Mark.POLICY, Mark.ENGINE, Mark.MAY_CHANGE, _LOCAL] = None
    """Tokens in one forward pass, which bounds the memory of training."""
    cache_tokens: Annotated[Count | None, Mark.POLICY, Mark.ENGINE, Mark.MAY_CHANGE, _LOCAL] = None
    """Tokens cached at once, which bounds the memory of sampling."""
    prefix_tree: Annotated[bool, Mark.POLICY, Mark.ENGINE, _LOCAL] = True
    """Compute shared tokens once. Without it, the stock model runs each sequence alone."""
    cuda_graphs: Annotated[bool, Mark.POLICY, Mark.ENGINE, Mark.MAY_CHANGE, _LOCAL] = True
    """On a GPU, launch each decoding step as one recorded graph."""


class TuningConfig(ModelConfig):
    """Which weights are trained, and by which optimizer."""

    lora: bool = True
    """Train an adapter. Without it, all weights are trained, by default at lower rates."""
    lora_rank: Annotated[Count, Mark.NEW_ADAPTER] = 16
    """The rank of a new adapter."""
    lora_alpha: Annotated[Positive | None, Mark.NEW_ADAPTER] = None
    """The adapter's scale is alpha / rank. By default twice the rank."""
    lora_layers: Annotated[Count | None, Mark.NEW_ADAPTER] = None
    """Adapt at most this many layers, from the top."""
    lora_targets: Annotated[tuple[str, ...], Repeatable, Mark.NEW_ADAPTER] = ()
    """Adapt all-linear (the default), experts, or a part such as q_proj. May be repeated."""
    reset_adapter: Annotated[bool, Needs("adapter")] = False
    """Take only the shape of the given adapter, and start its weights afresh."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """Muon is for adapters only. Its learning rates are on AdamW's scale."""

    def check_tuning(self) -> None:
        """Refuse settings that cannot go together."""
        if not self.lora and self.changed().keys() & {"lora_rank", "lora_alpha"}:
            raise ConfigError("--lora-rank and --lora-alpha do not apply with --no-lora.")
        if not self.lora and self.optimizer == "muon":
            raise ConfigError(
                "--optimizer muon trains only adapters, so it cannot go with --no-lora."
            )
        if not self.lora and self.qlora:
            raise ConfigError("--qlora trains an adapter, so it cannot run with --no-lora.")
        for name in ("lora_layers", "lora_targets"):
            if getattr(self, name) and (self.adapter or not self.lora):
                raise ConfigError(f"{flag(name)} applies only to a new adapter.")
