"""What this machine has, and what suits it."""

from dataclasses import dataclass
from typing import Literal

import torch

from ratoon.core.errors import ConfigError

LARGE_GPU_BYTES = 30 * 2**30


@dataclass(frozen=True)
class Hardware:
    """A device, and the defaults that follow from it."""

    device: Literal["cpu", "cuda"]
    description: str
    precision: Literal["float32", "bfloat16"]
    model: str
    token_budget: int
    cache_tokens: int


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
        token_budget=1024,
        cache_tokens=16384,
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
        token_budget=1024,
        cache_tokens=32768,
    )
