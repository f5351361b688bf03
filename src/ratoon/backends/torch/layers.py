"""Faster replacements for linear, LoRA and norm layers, with the same weights and files.

On a CPU, `torch.nn.Linear` calls MKL in float32, which leaves a quarter of an AMD core idle. In
either precision it also repacks the weights for each matmul, which doubles the time of one in a
decoding step. The layers here call oneDNN on weights that are packed once.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, cast

import torch
from peft import LoraConfig
from peft.tuners import lora
from torch import Tensor

from ratoon.backends.torch.hardware import memory_bytes

USUAL_ROWS = 64
MEMORY_SHARE = 1 / 8
"""Weights are packed only up to this share of memory, since packing and folding each copy them."""


def lay_out(weight: Tensor) -> Tensor:
    """A copy of the weights in the order in which oneDNN reads them."""
    return cast(Tensor, torch.ops.mkldnn._reorder_linear_weight(weight.detach(), USUAL_ROWS))


def product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, with no gradient. The weights may be laid out."""
    return cast(Tensor, torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], ""))


class _Layout:
    """A weight's packed copy, made on first use and shared by deep copies of the model."""

    def __init__(self, source: Tensor) -> None:
        self.source = source

    @cached_property
    def weight(self) -> Tensor:
        return lay_out(self.source)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, layout: _Layout, bias: Tensor | None) -> Tensor:
        ctx.weight = layout.source.detach()
        return product(rows, layout.weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return product(gradient, ctx.weight.mT), None, None


class PackedLinear(torch.nn.Linear):
    """A linear layer that keeps its frozen weights in oneDNN's layout too."""

    def __init__(self, layer: torch.nn.Linear) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight, self.bias = layer.weight, layer.bias
        self._layout = _Layout(layer.weight)

    @property
    def frozen(self) -> bool:
        """False if an adapter trains this layer's weights or bias, or has brought its own."""
        trains_bias = self.bias is not None and self.bias.requires_grad
        own = self.weight is self._layout.source
        return own and not (self.weight.requires_grad or trains_bias)

    @property
    def laid_out(self) -> Tensor:
        return self._layout.weight

    def forward(self, input: Tensor) -> Tensor:
        if not self.frozen:
            return super().forward(input)
        if input.requires_grad:
            return cast(Tensor, _Frozen.apply(input, self._layout, self.bias))
        return product(input, self.laid_out, self.bias)


def pack(model: torch.nn.Module) -> None:
    """Put a `PackedLinear` in the place of each linear layer, if the machine suits that."""
    if _suits(list(model.parameters())):
        for name, layer in list(model.named_modules()):
            if type(layer) is torch.nn.Linear:
                model.set_submodule(name, PackedLinear(layer).eval())


def _suits(weights: list[torch.nn.Parameter]) -> bool:
    return (
        torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and (weights[0].dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
        and sum(w.nbytes for w in weights) <= MEMORY_SHARE * memory_bytes()
    )


@dataclass(frozen=True)
class _Fold:
    """The sum of a layer's weights and of the adapter ``up @ down``, laid out for oneDNN."""

    down: Tensor
    up: Tensor
    weight: Tensor


class FusedLora(lora.Linear):
    """Adds the adapter's product into the base layer's output, in the model's precision.

    PEFT's own layer makes three more tensors as large as that output. This one serves a single
    adapter that is never switched off, and has no dropout.
    """

    _fold: _Fold | None = None
    _merged: Tensor | None = None
    """The base weights with the current adapter merged in and packed, if available."""

    def prepare(self, *, fold: bool) -> None:
        """Refresh the merged weights. After the first call, call it whenever the adapter changes.

        With ``fold``, the adapter is added to the weights, which repays its cost in the many small
        passes of sampling. Only in float32 on a CPU: in bfloat16 the adapter would round away.
        """
        base, (down, up, scale) = self.base_layer, self._adapter()
        self._merged = None
        packed = isinstance(base, PackedLinear) and base.frozen
        if not (packed and self._is_plain() and base.weight.dtype == torch.float32):
            return
        if self._fold and self._fold.up.equal(up) and self._fold.down.equal(down):
            self._merged = self._fold.weight
        elif not up.any():
            self._merged = cast(PackedLinear, base).laid_out
        elif fold:
            down, up = down.detach().clone(), up.detach().clone()
            self._merged = lay_out(torch.addmm(cast(Tensor, base.weight), up, down, alpha=scale))
            self._fold = _Fold(down, up, self._merged)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self._merged is not None and not torch.is_grad_enabled():
            return product(x, self._merged, cast(Tensor | None, self.base_layer.bias))
        if not self._is_plain():
            return super().forward(x, *args, **kwargs)
        down, up, scale = self._adapter()
        rows = x.flatten(0, -2)
        output: Tensor
        if self._merged is not None:
            output = cast(
                Tensor, _Folded.apply(rows, down, up, scale, self.base_layer, self._merged)
            )
        else:
            output = self.base_layer(rows)
            output.addmm_(rows @ down.to(x.dtype).mT, up.to(x.dtype).mT, alpha=scale)
        return output.view(*x.shape[:-1], -1)

    def _adapter(self) -> tuple[Tensor, Tensor, float]:
        ((name, scale),) = self.scaling.items()
        down, up = (cast(Tensor, m[name].weight) for m in (self.lora_A, self.lora_B))
        return down, up, scale

    def _is_plain(self) -> bool:
        return not (self.lora_variant or any(self.lora_bias.values()))


class _Folded(torch.autograd.Function):
    """A single matmul with the merged weights, whose backward gives the adapter's gradients."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, down: Tensor, up: Tensor, scale: float, base: Any, folded: Tensor
    ) -> Tensor:
        ctx.save_for_backward(rows, down, up, rows @ down.mT)
        ctx.scale, ctx.weight = scale, base.weight
        return product(rows, folded, base.bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, down, up, middle = ctx.saved_tensors
        at_middle = (gradient @ up).mul_(ctx.scale)
        at_rows = None
        if ctx.needs_input_grad[0]:
            at_rows = product(gradient, ctx.weight.mT).addmm_(at_middle, down)
        at_up = gradient.mT @ (ctx.scale * middle)
        return at_rows, at_middle.mT @ rows, at_up, None, None, None


def fuse_adapter(config: LoraConfig) -> None:
    """Have PEFT build `FusedLora` layers from this config."""
    config._register_custom_module({torch.nn.Linear: FusedLora})


def fuse_norms(model: torch.nn.Module) -> None:
    """Use torch's `RMSNorm`, one GPU kernel, where `transformers` spells it out in eight."""
    known = {f"{family}RMSNorm" for family in ("Llama", "Mistral", "Qwen2", "Qwen3")}
    modules: dict[str, Any] = dict(model.named_modules())
    for name, module in modules.items():
        if type(module).__name__ in known:
            norm = torch.nn.RMSNorm(module.weight.shape, module.variance_epsilon)
            norm.weight = module.weight
            model.set_submodule(name, norm)
