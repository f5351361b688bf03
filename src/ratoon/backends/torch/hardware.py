"""What this machine has, what suits it, and what memory a process keeps between passes."""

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

from ratoon.core.errors import ConfigError, ModelError

LARGE_GPU_BYTES = 30 * 2**30

FULL_TUNING_BYTES = 16
"""For each weight: itself, its gradient and two moments."""

FULL_TUNING_COPIES = 6
"""The bytes that may come on top: the reference's weight, and one in bfloat16."""

QLORA_BYTES = 0.5 + 4 / 64
"""Four bits, and a scale for each block of 64 weights."""

GPU_TOKEN_BUDGETS = 512, 8192
"""The least and the most that are chosen."""

CORE_WORK, MOST_CORES = 4e13, 8
"""For `Hardware.work`, in bfloat16. A small model keeps no more cores than this busy."""

GPU_WORK = 2e16

CONTAINER_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)
"""Where a container finds its own, in the two versions of Linux's control groups."""

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3

MOST_KEPT = 2**30

LARGEST_REUSED = 2**25
"""The most that glibc allows."""

KERNELS_KEPT = 64
"""A pass needs about ten, and all its layers share them."""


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
        """The least that it takes, before any token is computed."""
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
    """A model's weights times the tokens that it is trained on in about twenty minutes."""
    gpu_bytes: int = 0
    """What other programs leave of its memory."""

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
        """With budgets that suit the GPU memory which a model leaves."""
        if not self.gpu_bytes:
            return self
        weights = list(footprint.skeleton.parameters())
        size = getattr(torch, footprint.precision).itemsize
        held = footprint.bytes + footprint.full * FULL_TUNING_COPIES * _count(weights)
        # The rest is for the trunks above a pack, and for the prompts as they enter the cache.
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
    return Hardware(
        device="cpu",
        description=f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}",
        precision="bfloat16" if native_bfloat16 else "float32",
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
    width = text.hidden_size
    if heads := getattr(text, "num_key_value_heads", None):
        width = heads * (getattr(text, "head_dim", None) or width // text.num_attention_heads)
    return int(2 * text.num_hidden_layers * width)


def keep_freed_memory() -> None:
    """By default glibc hands it back after each pass, and the next faults every page in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, MOST_KEPT)
        libc.mallopt(M_MMAP_THRESHOLD, LARGEST_REUSED)


def release_memory() -> None:
    """Once a model or an adapter is done with, hand back what it took.

    Its parts refer to each other, and Python may not look for such old cycles for days. What is
    then free lies in gaps of the heap, which glibc hands back only when it is asked.
    """
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_few_kernels() -> None:
    """oneDNN compiles one for each number of rows, and by default keeps 1,024: hundreds of MB.

    Keeping fewer costs some speed. It takes effect only before the first product.
    """
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # its own, and torch's
        os.environ.setdefault(cache, str(KERNELS_KEPT))
