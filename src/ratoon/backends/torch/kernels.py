"""Ratoon's own CPU kernels, as functions of tensors. Their C source is in `kernels/`.

Each call passes the fields of a C struct, in that struct's order. No result depends on the number
of threads.
"""

import ctypes
import math
import struct
from collections.abc import Callable, Iterable, Sequence
from functools import cache, reduce
from importlib import resources, util
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ratoon.backends.torch.sight import Sight
from ratoon.backends.torch.threads import torch_library

PACKAGE = "ratoon_kernels"
"""Where the wheel keeps them, which it does on Linux for x86-64."""
LANES = 32
"""The most queries that attention takes at once."""
BACKWARD_TASKS = 8
"""The fewest tasks of attention's backward pass. Each has one head, and its own keys' gradient."""

Field = Tensor | bytes | int | float | None
_PACKERS: dict[type, Callable[[Any], bytes]] = {
    int: struct.Struct("q").pack,
    float: struct.Struct("d").pack,
    bytes: bytes,
}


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
    return ctypes.CDLL(str(resources.files(PACKAGE) / f"{build}.so")) if build else None


def serve(*tensors: Tensor) -> bool:
    """Whether the kernels can read these. They take bfloat16 in pairs, so rows must be even."""
    dtype = tensors[0].dtype
    for tensor in tensors:
        if not (tensor.is_cpu and tensor.dtype == dtype and tensor.numel()) or tensor.size(-1) % 2:
            return False
    return library(dtype) is not None


@cache
def _torch_threads() -> int:
    return cast(int, ctypes.cast(torch_library().GOMP_parallel, ctypes.c_void_p).value)


def _struct(fields: Iterable[Field]) -> bytes:
    """A C struct of 64-bit fields. A tensor must be contiguous, and bytes are an inner struct."""
    return b"".join([_PACKERS.get(type(field), _address)(field) for field in fields])


def _address(tensor: Any) -> bytes:
    return _PACKERS[int](0 if tensor is None else tensor.data_ptr())


def _run(kernel: str, dtype: torch.dtype, *fields: Field) -> None:
    arguments = _struct((_torch_threads(), torch.get_num_threads(), *fields))
    if not getattr(library(dtype), kernel)(arguments):
        raise MemoryError


class Matrices:
    """A linear layer, with the adapter ``up @ down`` if it has one."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, adapter: tuple[Tensor, Tensor] | None = None
    ) -> None:
        self.weight = weight.contiguous()
        self.outputs, self.inputs = weight.shape
        self.rank = adapter[0].size(0) if adapter else 0
        self._tensors = self.weight, bias, *(adapter or (None, None))
        self.struct = _struct((*self._tensors, self.outputs, self.inputs, self.rank))

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """A copy of a model has other weights, so it must be prepared anew."""


class Linear(torch.autograd.Function):
    """A frozen layer, or with ``down`` and ``up`` one whose adapter is a scaled copy of those."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, layer: Matrices, down: Tensor | None, up: Tensor | None, scale: float
    ) -> Tensor:
        assert x.size(-1) == layer.inputs
        x, tokens = x.contiguous(), x.numel() // layer.inputs
        y, middle = x.new_empty(*x.shape[:-1], layer.outputs), x.new_empty(tokens, layer.rank)
        ctx.save_for_backward(x if layer.rank else None, middle)
        ctx.layer, ctx.scale = layer, float(scale)
        _run("linear", x.dtype, y, middle, x, tokens, layer.struct)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, middle), layer = ctx.saved_tensors, ctx.layer
        at_x = at_down = at_up = None
        if ctx.needs_input_grad[0]:
            at_x = gradient.new_empty(*gradient.shape[:-1], layer.inputs)
        if layer.rank:
            at_down = torch.empty(layer.rank, layer.inputs, dtype=torch.float32)
            at_up = torch.empty(layer.outputs, layer.rank, dtype=torch.float32)
        gradient = pad(gradient, (0, 1)) if layer.outputs % 2 else gradient
        tokens = middle.size(0)
        work = middle.new_empty(2 * tokens + 1, layer.rank)
        frozen = at_x, gradient.contiguous(), tokens, layer.struct
        _run("linear_backward", middle.dtype, *frozen, at_down, at_up, x, middle, work, ctx.scale)
        return at_x, None, at_down, at_up, None


class Layer:
    """A whole decoder layer, with no gradient. Its parts are those of `Layer` in `layer.c`."""

    def __init__(
        self, matrices: Sequence[Matrices], norms: Sequence[tuple[Tensor | None, float]]
    ) -> None:
        self._matrices, self._norms = matrices, norms
        fields = [*(m.struct for m in matrices), *(field for norm in norms for field in norm)]
        self._struct = torch.frombuffer(bytearray(_struct(fields)), dtype=torch.int64)

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """As for `Matrices`."""

    def __call__(
        self, x: Tensor, cos: Tensor, sin: Tensor, attend: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        """Map (1, tokens, width) to the same. ``attend`` takes the queries and their own kv."""
        of_query, of_key, *_, down = self._matrices
        x, cos, sin = x.contiguous(), cos.contiguous(), sin.contiguous()
        (_, tokens, width), size = x.shape, cos.size(-1)
        assert (width, cos.size(-2), cos.dtype) == (down.outputs, tokens, x.dtype)
        query = x.new_empty(tokens, of_query.outputs // size, size)
        kv = x.new_empty(tokens, 2, of_key.outputs // size, size)
        work = x.new_empty(tokens, width + 2 * max(of_key.outputs, down.inputs))
        given, y = _struct((self._struct, tokens, x)), torch.empty_like(x)
        _run("before_attention", x.dtype, given, query, kv, work, cos, sin, size)
        _run("after_attention", x.dtype, given, y, work, attend(query, kv).contiguous())
        return y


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
        scale, at_logits = ctx.scale, torch.empty_like(logits)
        gradient = gradient * scale
        factors = torch.zeros_like(log_sums).index_add_(0, rows, -gradient)
        _run("softmax", logits.dtype, at_logits, *logits.shape, log_sums, logits, factors, scale)
        # A likely token's two terms nearly cancel, so they are added before they are rounded.
        _, twins = (rows * logits.shape[1] + columns).unique(return_inverse=True)
        own = torch.zeros_like(gradient).index_add_(0, twins, gradient)[twins]
        at_logits[rows, columns] = (own + factors[rows] * logprobs.exp()).to(logits.dtype)
        return at_logits, None, None, None


def _by_row(kernel: str, like: Tensor, *fields: Field) -> Tensor:
    if not serve(like, *(field for field in fields if isinstance(field, Tensor))):
        raise TypeError("they mix precisions, or have an odd width")
    result = like.new_empty(like.shape)
    _run(kernel, like.dtype, result, like.numel() // like.shape[-1], like.shape[-1], *fields)
    return result


class Seen:
    """A `Sight` as the attention kernel reads it, which serves every layer of a pass."""

    def __init__(self, sight: Sight) -> None:
        facts = sight.positions, sight.slots, sight.key_positions, sight.first, sight.stop
        self._facts = [np.ascontiguousarray(each, np.int64) for each in facts]
        self.queries, self.last_slot = len(sight.positions), int(sight.slots.max())
        addresses = (each.ctypes.data for each in self._facts)
        self.struct = _struct((*addresses, self.queries, len(sight.slots)))


class Attention(torch.autograd.Function):
    """Queries (Q, H * G, D) attend to those of the keys and values (K, 2, H, D) that they see."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, kv: Tensor, seen: Seen, scale: float, window: int
    ) -> Tensor:
        query, kv = query.contiguous(), kv.contiguous()
        (count, width, size), (slots, _, heads, own_size) = query.shape, kv.shape
        assert (seen.queries, size, query.dtype) == (count, own_size, kv.dtype)
        assert seen.last_slot < slots
        ctx.seen, ctx.shape = seen, (heads, width // heads, size, window, float(scale))
        output = torch.empty_like(query)
        log_sums = torch.empty(count * width + heads * LANES, dtype=torch.float32)
        ctx.save_for_backward(output, log_sums, query, kv)
        _run("attend", kv.dtype, output, log_sums, query, kv, seen.struct, *ctx.shape, *[None] * 5)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
        *_, query, kv = saved = ctx.saved_tensors
        parts = 2 * math.ceil(BACKWARD_TASKS / 2 / kv.shape[2])
        at_query = torch.empty_like(query)
        at_kv = torch.zeros(parts, *kv.shape, dtype=torch.float32)
        results = gradient.contiguous(), at_query, at_kv, parts, len(kv)
        _run("attend_backward", kv.dtype, *saved, ctx.seen.struct, *ctx.shape, *results)
        return at_query, reduce(Tensor.add_, at_kv).to(kv.dtype), None, None, None
