"""What this machine has, and what suits it."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

from ratoon.core.errors import ConfigError

LARGE_GPU_BYTES = 30 * 2**30

FULL_TUNING_BYTES = 22
"""For each weight: itself, its gradient, two moments, the reference's and a bfloat16 copy."""

GPU_TOKEN_BUDGETS = 512, 8192
"""The least and the most that are chosen."""


@dataclass(frozen=True)
class Hardware:
    """A device, and the defaults that follow from it."""

    device: Literal["cpu", "cuda"]
    description: str
    precision: Literal["float32", "bfloat16"]
    model: str
    token_budget: int = 1024
    cache_tokens: int = 16384
    gpu_bytes: int = 0

    def fitted(self, config: PreTrainedConfig, precision: str, *, full: bool = False) -> Self:
        """With budgets that suit the GPU memory which a model, ``full``y tuned or not, leaves."""
        if not self.gpu_bytes:
            return self
        with torch.device("meta"):
            weights = list(AutoModelForCausalLM.from_config(config).parameters())
        size = getattr(torch, precision).itemsize
        held = sum(weight.numel() for weight in weights) * (FULL_TUNING_BYTES if full else size)
        # The rest is for the trunks above a pack, and for the prompts as they enter the cache.
        share = (self.gpu_bytes - held) // 4
        # The backward pass needs about the input and the output of each matrix.
        activations = sum(sum(weight.shape) for weight in weights if weight.ndim > 1)
        least, most = GPU_TOKEN_BUDGETS
        return replace(
            self,
            token_budget=min(max(share // (size * activations), least), most),
            cache_tokens=max(share // (size * _cached_values(config)), least),
        )


def detect(device: Literal["cpu", "cuda"] | None = None) -> Hardware:
    """Describe the given device, or the best one present."""
    if device == "cuda" and not torch.cuda.is_available():
        raise ConfigError(
            f"--backend cuda was asked for, but torch {torch.__version__} finds no CUDA device. "
            "Use --backend cpu, or see `ratoon doctor`."
        )
    return _gpu() if device != "cpu" and torch.cuda.is_available() else _cpu()


def _cpu() -> Hardware:
    # Without these instructions bfloat16 is emulated, and several times slower than float32.
    capabilities = torch.cpu.get_capabilities()
    native_bfloat16 = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    return Hardware(
        device="cpu",
        description=f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}",
        precision="bfloat16" if native_bfloat16 else "float32",
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
    )


def _gpu() -> Hardware:
    properties = torch.cuda.get_device_properties()
    large = properties.total_memory >= LARGE_GPU_BYTES
    native_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return Hardware(
        device="cuda",
        description=f"{properties.name}, {properties.total_memory / 2**30:.0f} GiB",
        precision="bfloat16" if native_bfloat16 else "float32",
        model="Qwen/Qwen3-4B-Instruct-2507" if large else "Qwen/Qwen2.5-0.5B-Instruct",
        gpu_bytes=properties.total_memory,
    )


def _cached_values(config: PreTrainedConfig) -> int:
    """The numbers in one token's keys and values."""
    text = config.get_text_config()
    width = text.hidden_size
    if heads := getattr(text, "num_key_value_heads", None):
        width = heads * (getattr(text, "head_dim", None) or width // text.num_attention_heads)
    return int(2 * text.num_hidden_layers * width)
