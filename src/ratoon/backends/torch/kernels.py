"""Ratoon's own CPU kernels, as functions of tensors. Their C source is in `kernels/`.

Each call passes the fields of a C struct, in that struct's order. No result depends on the number
of threads.
"""

import ctypes
import math
import os
import struct
from functools import cache
from importlib import resources, util
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ratoon.backends.torch.sight import Sight

PACKAGE = "ratoon_kernels"
"""Where the wheel keeps them, which it does on Linux for x86-64."""
LANES = 32
"""The most queries that attention takes at once."""
MOST_PARTS = 8
"""Attention's backward pass gives each thread its own copy of the keys' gradient, up to this."""


def build_for(dtype: torch.dtype) -> str | None:
    """The build of the kernels that this processor runs at a precision, if it has one."""
    has = torch.cpu.get_capabilities().get
    if not (util.find_spec(PACKAGE) and torch.backends.openmp.is_available() and has("avx2")):
        return None
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    if dtype == torch.bfloat16:
        return "bfloat16" if wide and has("avx512_bf16") else None
    return ("avx512" if wide else "avx2") if dtype == torch.float32 else None


@cache
def library(dtype: torch.dtype) -> ctypes.CDLL | None:
    build = build_for(dtype)
    return ctypes.CDLL(str(resources.files(PACKAGE) / f"lib{build}.so")) if build else None


def serve(*tensors: Tensor) -> bool:
    """Whether the kernels can read these. They take bfloat16 in pairs, so rows must be even."""
    dtype = tensors[0].dtype
    for tensor in tensors:
        if not (tensor.is_cpu and tensor.dtype == dtype and tensor.numel()) or tensor.size(-1) % 2:
            return False
    return library(dtype) is not None


@cache
def _torch_threads() -> int:
    return cast(
        int, ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value
    )


def _run(kernel: str, dtype: torch.dtype, *fields: Tensor | int | float | None) -> None:
    """Tensors must be contiguous."""
    layout, values = "qq", [_torch_threads(), torch.get_num_threads()]
    for field in cast(Any, fields):
        layout += "d" if type(field) is float else "q"
        values.append(field.data_ptr() if isinstance(field, Tensor) else field or 0)
    if not getattr(library(dtype), kernel)(struct.pack(layout, *values)):
        raise MemoryError


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    adapter: tuple[Tensor, Tensor] | None = None,
    middle: Tensor | None = None,
) -> Tensor:
    """``x @ weight.T + bias + x @ down.T @ up.T``. ``middle`` receives ``x @ down.T``."""
    (outputs, inputs), (down, up) = weight.shape, adapter or (None, None)
    assert x.shape[-1] == inputs
    y = x.new_empty(*x.shape[:-1], outputs)
    sizes = x.numel() // inputs, inputs, outputs, 0 if down is None else down.shape[0]
    _run("linear", y.dtype, y, middle, x.contiguous(), weight.contiguous(), bias, down, up, *sizes)
    return y


def product(left: Tensor, right: Tensor, plus: tuple[Tensor, Tensor] | None = None) -> Tensor:
    """``left @ right``, with the product of two more matrices added."""
    y = left.new_empty(left.shape[0], right.shape[1])
    _run("product", y.dtype, y, *y.shape, *_term(left, right), *(_term(*plus) if plus else (None, None, 0)))
    return y


def _term(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor, int]:
    depth = right.shape[0]
    return (pad(left, (0, 1)) if depth % 2 else left).contiguous(), right.contiguous(), depth


class Norm(torch.autograd.Function):
    """RMS norm with a frozen weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(x := x.contiguous(), weight)
        ctx.epsilon = epsilon
        return _by_row("norm", x, x, weight, None, epsilon)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        x, weight = ctx.saved_tensors
        return _by_row("norm", x, x, weight, gradient.contiguous(), ctx.epsilon), None, None


class Rotation(torch.autograd.Function):
    """Rotary positions on (tokens, heads, size), which pair the two halves of each head."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.angles = cos.contiguous(), sin.contiguous()
        return _by_row("rotate", x, x.contiguous(), *ctx.angles, x.shape[1], 1)

    @staticmethod
    def backward(ctx: Any, x: Tensor) -> tuple[Tensor, None, None]:
        return _by_row("rotate", x, x.contiguous(), *ctx.angles, x.shape[1], -1), None, None


class Gate(torch.autograd.Function):
    """``silu(gate) * up``."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate := gate.contiguous(), up := up.contiguous())
        return _by_row("gate", up, None, gate, up, None)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        at_gate = torch.empty_like(gate)
        return at_gate, _by_row("gate", up, at_gate, gate, up, gradient.contiguous())


class Logprobs(torch.autograd.Function):
    """``(scale * logits).log_softmax(-1)[rows, columns]`` in float32, without the other entries."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Tensor, columns: Tensor, scale: float) -> Tensor:
        logits, log_sums = logits.contiguous(), torch.empty(len(logits), dtype=torch.float32)
        _run("softmax", logits.dtype, None, *logits.shape, log_sums, logits, None, scale)
        logprobs = logits[rows, columns].float() * scale - log_sums[rows]
        ctx.save_for_backward(logits, rows, columns, log_sums, logprobs)
        ctx.scale = scale
        return logprobs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        logits, rows, columns, log_sums, logprobs = ctx.saved_tensors
        gradient, at_logits = gradient * ctx.scale, torch.empty_like(logits)
        factors = torch.zeros_like(log_sums).index_add_(0, rows, -gradient)
        _run("softmax", logits.dtype, at_logits, *logits.shape, log_sums, logits, factors, ctx.scale)
        # A likely token's two terms nearly cancel, so they are added before they are rounded.
        _, twins = (rows * logits.shape[1] + columns).unique(return_inverse=True)
        own = torch.zeros_like(gradient).index_add_(0, twins, gradient)[twins]
        at_logits[rows, columns] = (own + factors[rows] * logprobs.exp()).to(logits.dtype)
        return at_logits, None, None, None


def _by_row(kernel: str, like: Tensor, *fields: Tensor | int | float | None) -> Tensor:
    if not serve(like, *(field for field in fields if isinstance(field, Tensor))):
        raise TypeError("they mix precisions, or have an odd width")
    result = like.new_empty(like.shape)
    _run(kernel, like.dtype, result, like.numel() // like.shape[-1], like.shape[-1], *fields)
    return result


class Attention(torch.autograd.Function):
    """Queries (Q, H * G, D) attend to the keys and values (K, 2, H, D) that a sight shows them."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, kv: Tensor, sight: Sight, scale: float, window: int
    ) -> Tensor:
        query, kv = query.contiguous(), kv.contiguous()
        (count, width, size), heads = query.shape, kv.shape[2]
        assert (len(sight.positions), size) == (count, kv.shape[3])
        assert sight.slots.max() < len(kv)
        assert query.dtype == kv.dtype
        facts = sight.positions, sight.slots, sight.key_positions, sight.first, sight.stop
        ctx.facts = [np.ascontiguousarray(each, np.int64) for each in facts]
        ctx.fields = [each.ctypes.data for each in ctx.facts]
        ctx.fields += count, len(sight.slots), heads, width // heads, size, window, float(scale)
        output = torch.empty_like(query)
        log_sums = torch.empty(count * width + heads * LANES, dtype=torch.float32)
        ctx.save_for_backward(output, log_sums, query, kv)
        _run("attend", kv.dtype, output, log_sums, query, kv, *ctx.fields, None, None, None, 0, 0)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
        *_, query, kv = saved = ctx.saved_tensors
        cores = os.cpu_count() or 1  # unlike the number of threads, it stays the same
        parts = min(cores // math.gcd(cores, kv.shape[2]), MOST_PARTS)
        at_query, at_kv = torch.empty_like(query), torch.zeros(parts, *kv.shape)
        results = gradient.contiguous(), at_query, at_kv, parts, len(kv)
        _run("attend_backward", kv.dtype, *saved, *ctx.fields, *results)
        return at_query, at_kv.sum(0).to(kv.dtype), None, None, None
