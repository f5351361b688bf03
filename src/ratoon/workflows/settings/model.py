"""The settings of every command that runs a model."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from ratoon.workflows.settings.base import Count, NonNegative, Positive, Settings
from ratoon.workflows.settings.logs import StoreConfig


def _none_empty(texts: tuple[str, ...]) -> tuple[str, ...]:
    if not all(texts):
        raise ValueError("each text needs a character")
    return texts


def _no_spelled_booleans(arguments: dict[str, Any]) -> dict[str, Any]:
    """To a template, the text "false" is true."""
    spelled = {"true": True, "false": False}
    return {name: spelled.get(str(value).lower(), value) for name, value in arguments.items()}


class ModelConfig(Settings):
    """Which model runs, and how it answers."""

    model: str | None = None
    """A hub name or a folder. By default the adapter's base, or one that suits the hardware."""
    adapter: Path | None = None
    """A run's folder, a PEFT folder, or a version in the registry, such as default@live."""
    backend: Literal["cpu", "cuda", "mlx", "tinker"] | None = None
    """Where it runs. By default a CUDA GPU if there is one, and else the CPU."""
    remote_timeout: Positive = 600.0
    """Seconds to wait for Tinker, vLLM, Atropos, or a Ray process's loading or job."""
    precision: Literal["float32", "bfloat16"] | None = None
    """By default bfloat16 where the hardware has it."""
    qlora: bool = False
    """Keep the frozen weights in four bits, to fit a larger model."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides all randomness but the held-out split."""
    max_tokens: Count = 256
    """The longest answer."""
    max_length: Count = 4096
    """The longest prompt, or supervised prompt and answer, in tokens."""
    temperature: NonNegative = 0.0
    """0 takes the likeliest token."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Draw from the likeliest tokens that make up this share."""
    stop: Annotated[tuple[str, ...], AfterValidator(_none_empty)] = ()
    """A text that ends an answer. May be repeated."""
    chat_template: Path | None = None
    """A Jinja file to use in place of the model's chat template."""
    chat_template_args: Annotated[dict[str, Any], AfterValidator(_no_spelled_booleans)] = Field(
        default_factory=dict
    )
    """Arguments of the chat template, as JSON: '{"enable_thinking": false}'."""
    token_budget: Count | None = None
    """Tokens in one forward pass, which bounds the memory of training."""
    cache_tokens: Count | None = None
    """Tokens cached at once, which bounds the memory of sampling."""
    prefix_tree: bool = True
    """Compute shared tokens once. Without it, the stock model runs each sequence alone."""
    cuda_graphs: bool = True
    """On a GPU, launch each decoding step as one recorded graph."""


class ChatConfig(ModelConfig, StoreConfig):
    """The settings of a `Conversation`."""
