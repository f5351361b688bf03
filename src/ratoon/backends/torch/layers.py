"""Faster replacements for linear and LoRA layers, with the same weights and files.

On a CPU, `torch.nn.Linear` calls MKL in float32, which leaves a quarter of an AMD core idle. The
layers here call Ratoon's kernels, which read the weights where they lie, or else oneDNN.
"""

from typing import Any, cast

import torch
from peft import LoraConfig
from peft.tuners import lora
from torch import Tensor
from torch.nn.functional import linear

from ratoon.backends.torch import kernels

MATRIX_UNITS = torch.cpu.get_capabilities().get("amx_bf16")
FEW_ROWS = 16
"""Intel's matrix units, which only oneDNN uses, get the products with more rows than this."""


def onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear` by oneDNN, with no gradient."""
    return cast(Tensor, torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], ""))


class FrozenLinear(torch.nn.Linear):
    """A linear layer on a CPU, which is quicker as long as its own weights are not trained."""

    def __init__(self, layer: torch.nn.Linear) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight, self.bias = layer.weight, layer.bias

    @property
    def frozen(self) -> bool:
        """False if an adapter trains this layer's weights or bias."""
        return not (
            self.weight.requires_grad or (self.bias is not None and self.bias.requires_grad)
        )

    def forward(self, input: Tensor) -> Tensor:
        if not self.frozen:
            return super().forward(input)
        return _frozen_linear(input, self.weight, self.bias)


def some_outputs(layer: torch.nn.Linear, x: Tensor, outputs: Tensor) -> Tensor:
    """``layer(x)[:, outputs]``, without computing the others."""
    weight, bias = layer.weight[outputs], None if layer.bias is None else layer.bias[outputs]
    quick = isinstance(layer, FrozenLinear) and layer.frozen
    return _frozen_linear(x, weight, bias) if quick else linear(x, weight, bias)


def _frozen_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if suits_kernels(x, weight):
        return cast(Tensor, kernels.Linear.apply(x, kernels.Matrices(weight, bias), None, None, 1))
    return cast(Tensor, _OneDnn.apply(x, weight, bias))


class _OneDnn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return onednn_linear(gradient, ctx.weight.mT), None, None


def suits_kernels(x: Tensor, weight: Tensor) -> bool:
    units = MATRIX_UNITS and x.dtype == torch.bfloat16 and x.shape[:-1].numel() > FEW_ROWS
    return not units and kernels.serve(x, weight)


def freeze_linears(model: torch.nn.Module) -> None:
    """Put a `FrozenLinear` in the place of each linear layer, if the processor suits that."""
    exact = next(model.parameters()).dtype == torch.float32
    if (
        torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and (exact or torch.ops.mkldnn._is_mkldnn_bf16_supported())
    ):
        for name, layer in list(model.named_modules()):
            if type(layer) is torch.nn.Linear:
                model.set_submodule(name, FrozenLinear(layer).eval())


class FusedLora(lora.Linear):
    """Adds the adapter's product into the base layer's output, in the model's precision.

    PEFT's own layer makes three more tensors as large as that output. This one serves a single
    adapter that is never switched off, and has no dropout. The adapter is never merged into the
    weights, since in bfloat16 it would round away.
    """

    matrices: kernels.Matrices | None = None
    """The layer as the kernels read it, with ``down`` and ``scale * up`` in its own precision."""

    def prepare(self) -> None:
        """Copy the adapter for the kernels. After the first call, call it whenever that changes."""
        base, self.matrices = self.base_layer, None
        if not (isinstance(base, FrozenLinear) and base.frozen and self._is_plain()):
            return
        down, up, scale = self._adapter()
        if not kernels.serve(base.weight) or len(down) % 2:
            return
        down, up = (m.detach().to(base.weight.dtype).contiguous() for m in (down, scale * up))
        adds = torch.is_grad_enabled() or up.any()  # the reference's adapter is zero
        self.matrices = kernels.Matrices(base.weight, base.bias, (down, up) if adds else None)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        layer = self.matrices
        if layer and suits_kernels(x, layer.weight) and (layer.rank or not torch.is_grad_enabled()):
            return cast(Tensor, kernels.Linear.apply(x, layer, *self._adapter()))
        if not self._is_plain():
            return super().forward(x, *args, **kwargs)
        down, up, scale = self._adapter()
        rows = x.flatten(0, -2)
        output: Tensor = self.base_layer(rows)
        output.addmm_(rows @ down.to(x.dtype).mT, up.to(x.dtype).mT, alpha=scale)
        return output.view(*x.shape[:-1], -1)

    def _adapter(self) -> tuple[Tensor, Tensor, float]:
        ((name, scale),) = self.scaling.items()
        down, up = (cast(Tensor, m[name].weight) for m in (self.lora_A, self.lora_B))
        return down, up, scale

    def _is_plain(self) -> bool:
        return not (self.lora_variant or any(self.lora_bias.values()))


def fuse_adapter(config: LoraConfig) -> None:
    """Have PEFT build `FusedLora` layers from this config."""
    config._register_custom_module({torch.nn.Linear: FusedLora})
