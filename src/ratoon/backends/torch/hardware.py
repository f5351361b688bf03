"""Detecting the hardware, choosing defaults for it, and tuning the process's memory use."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

import psutil
import torch
from transformers import PreTrainedConfig, PreTrainedModel

from ratoon.backends.torch import kernels
from ratoon.core.errors import ConfigError, ModelError

LARGE_GPU_BYTES = 30 * 2**30

FULL_TUNING_BYTES = 16
"""For each weight: itself, its gradient and two moments."""
FULL_TUNING_COPIES = 6
"""Further bytes per weight in full tuning: the KL reference's copy, and a bfloat16 copy."""
QLORA_BYTES = 0.5 + 4 / 64
"""Four bits, and a scale for each block of 64 weights."""

GPU_TOKEN_BUDGETS = 512, 8192
"""The range within which the default token budget is chosen."""
CORE_WORK, MOST_CORES = 4e13, 8
"""`Hardware.work` per CPU core in bfloat16, and the most cores that a small model keeps busy."""
GPU_WORK = 2e16

CONTAINER_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)
"""The files with a container's memory limit, under cgroups v2 and v1."""

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
TRIM_THRESHOLD_BYTES = 2**30
MMAP_THRESHOLD_BYTES = 2**25
"""Values for those two ``mallopt`` parameters. The second is the most that glibc allows."""

KERNELS_KEPT = 64
"""The size of oneDNN's kernel cache. A forward pass needs about ten, shared by all layers."""


@dataclass(frozen=True)
class Footprint:
    """How a model is held in memory."""

    skeleton: PreTrainedModel
    """The model on the meta device, where weights have only their shapes."""
    precision: str
    full: bool = False
    """All weights are trained."""
    qlora: bool = False

    @property
    def bytes(self) -> int:
        """The memory for weights and optimizer state, without activations or KV cache."""
        model = self.skeleton
        count = _count(model.parameters())
        if self.full:
            return count * FULL_TUNING_BYTES
        size: int = getattr(torch, self.precision).itemsize
        if not self.qlora:
            return count * size
        head = model.get_output_embeddings()
        layers = (m for m in model.modules() if isinstance(m, torch.nn.Linear) and m is not head)
        small = _count(layer.weight for layer in layers)
        return (count - small) * size + int(small * QLORA_BYTES)


@dataclass(frozen=True)
class Hardware:
    """A device, and the defaults that follow from it."""

    device: Literal["cpu", "cuda"]
    description: str
    precision: Literal["float32", "bfloat16"]
    model: str
    token_budget: int = 1024
    cache_tokens: int = 16384
    work: float = GPU_WORK
    """The compute of about twenty minutes of training, as parameters times tokens."""
    gpu_bytes: int = 0
    """The GPU memory that other programs leave free, or 0 on a CPU."""

    def check_fits(self, name: str, footprint: Footprint) -> None:
        """Refuse a model whose weights alone take more than the device's memory."""
        needed, room = footprint.bytes, self.gpu_bytes or memory_bytes()
        if needed <= room:
            return
        lighter = {
            "--lora": replace(footprint, full=False),
            "--precision bfloat16": replace(footprint, precision="bfloat16"),
            "--qlora": replace(footprint, full=False, qlora=True),
        }
        ways = [
            f"{flag} ({_gib(each.bytes)}), " for flag, each in lighter.items() if each.bytes < room
        ]
        has = f"GPU has {_gib(room)} free" if self.gpu_bytes else f"process may use {_gib(room)}"
        raise ModelError(
            f"{name} needs at least {_gib(needed)} of memory, and this {has}. "
            f"Use {''.join(ways)}a smaller model or --backend tinker."
        )

    def fitted(self, footprint: Footprint) -> Self:
        """A copy whose two budgets each take about a quarter of the memory the model leaves."""
        if not self.gpu_bytes:
            return self
        weights = list(footprint.skeleton.parameters())
        size = getattr(torch, footprint.precision).itemsize
        held = footprint.bytes + footprint.full * FULL_TUNING_COPIES * _count(weights)
        # The other half is for ancestors' keys and values, and for prefilling the prompts.
        share = (self.gpu_bytes - held) // 4
        # The backward pass needs about the input and the output of each matrix.
        activations = sum(sum(weight.shape) for weight in weights if weight.ndim > 1)
        least, most = GPU_TOKEN_BUDGETS
        return replace(
            self,
            token_budget=min(max(share // (size * activations), least), most),
            cache_tokens=max(share // (size * _cached_values(footprint.skeleton.config)), least),
        )


def detect(device: Literal["cpu", "cuda"] | None = None) -> Hardware:
    """Describe the given device, or the best one present."""
    if device == "cuda" and not torch.cuda.is_available():
        raise ConfigError(
            f"--backend cuda was asked for, but torch {torch.__version__} finds no CUDA device. "
            "Use --backend cpu, or see `ratoon doctor`."
        )
    return _gpu() if device != "cpu" and torch.cuda.is_available() else _cpu()


def memory_bytes() -> int:
    """The machine's memory or, in a container, its limit if that is less."""
    limits = (path.read_text().strip() for path in CONTAINER_LIMITS if path.exists())
    return min([psutil.virtual_memory().total, *(int(text) for text in limits if text != "max")])


def _cpu() -> Hardware:
    # Without these instructions bfloat16 is emulated, and several times slower than float32.
    capabilities = torch.cpu.get_capabilities()
    native_bfloat16 = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    precision: Literal["float32", "bfloat16"] = "bfloat16" if native_bfloat16 else "float32"
    own = "with" if kernels.build_for(getattr(torch, precision)) else "without"
    instructions = torch.backends.cpu.get_cpu_capability()
    return Hardware(
        device="cpu",
        description=f"{torch.get_num_threads()} threads, {instructions}, {own} Ratoon's kernels",
        precision=precision,
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        work=CORE_WORK * min(torch.get_num_threads(), MOST_CORES),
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
        gpu_bytes=torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved(),
    )


def _count(weights: Iterable[torch.Tensor]) -> int:
    return sum(weight.numel() for weight in weights)


def _gib(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB"


def _cached_values(config: PreTrainedConfig) -> int:
    """The numbers in one token's keys and values."""
    text = config.get_text_config()
    width, usual = text.hidden_size, text.to_dict()  # Gemma 4's attributes vary by layer, and raise
    if heads := usual.get("num_key_value_heads"):
        width = heads * (usual.get("head_dim") or width // text.num_attention_heads)
    return int(2 * text.num_hidden_layers * width)


def keep_freed_memory() -> None:
    """Stop glibc from returning freed memory, which every pass would page-fault in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES)
        libc.mallopt(M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES)


def release_memory() -> None:
    """Return the memory of a discarded model or adapter to the operating system.

    A model holds reference cycles, which Python may not collect for days. The freed memory then
    lies in gaps of the heap, which glibc returns only on ``malloc_trim``.
    """
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_few_kernels() -> None:
    """Shrink oneDNN's kernel cache, whose default of 1,024 entries takes hundreds of MB.

    It compiles a kernel for each batch size, so this costs some speed. Call it before any matmul.
    """
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # its own, and torch's
        os.environ.setdefault(cache, str(KERNELS_KEPT))
