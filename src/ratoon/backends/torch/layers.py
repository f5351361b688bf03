"""Faster replacements for linear and LoRA layers, with the same weights and files.

On a CPU, `torch.nn.Linear` calls MKL in float32, which leaves a quarter of an AMD core idle. The
layers here call Ratoon's kernels, which read the weights where they lie, or else oneDNN.
"""

from typing import Any, NamedTuple, cast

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
        return cast(Tensor, _Frozen.apply(input, self.weight, self.bias))


def some_outputs(layer: torch.nn.Linear, x: Tensor, outputs: Tensor) -> Tensor:
    """``layer(x)[:, outputs]``, without computing the others."""
    weight, bias = layer.weight[outputs], None if layer.bias is None else layer.bias[outputs]
    quick = isinstance(layer, FrozenLinear) and layer.frozen
    return cast(Tensor, (_Frozen.apply if quick else linear)(x, weight, bias))


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight, ctx.own = weight, _suits_kernels(x, weight)
        return (kernels.linear if ctx.own else onednn_linear)(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        rows, weight = gradient.reshape(-1, gradient.shape[-1]), ctx.weight
        at_x = kernels.product(rows, weight) if ctx.own else onednn_linear(rows, weight.mT)
        return at_x.view(*gradient.shape[:-1], weight.shape[1]), None, None


def _suits_kernels(x: Tensor, weight: Tensor) -> bool:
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


class _Prepared(NamedTuple):
    """A frozen layer and its adapter, as the kernels read them."""

    weight: Tensor
    bias: Tensor | None
    factors: tuple[Tensor, Tensor]
    """The adapter's ``down`` and ``scale * up``, in the layer's precision."""
    adds: bool
    """False for an adapter of zeros, such as the reference's."""


class FusedLora(lora.Linear):
    """Adds the adapter's product into the base layer's output, in the model's precision.

    PEFT's own layer makes three more tensors as large as that output. This one serves a single
    adapter that is never switched off, and has no dropout. The adapter is never merged into the
    weights, since in bfloat16 it would round away.
    """

    _prepared: _Prepared | None = None

    def prepare(self) -> None:
        """Copy the adapter for the kernels. After the first call, call it whenever that changes."""
        base, (down, up, scale) = self.base_layer, self._adapter()
        self._prepared = None
        if isinstance(base, FrozenLinear) and base.frozen and self._is_plain():
            down, up = (m.detach().to(base.weight.dtype).contiguous() for m in (down, scale * up))
            if kernels.serve(down, up):
                self._prepared = _Prepared(base.weight, base.bias, (down, up), bool(up.any()))

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if (ready := self._prepared) and _suits_kernels(x, ready.weight):
            if torch.is_grad_enabled():
                return cast(Tensor, _Adapted.apply(x, *self._adapter(), ready))
            return kernels.linear(
                x, ready.weight, ready.bias, ready.factors if ready.adds else None
            )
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


class _Adapted(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, down: Tensor, up: Tensor, scale: float, ready: _Prepared
    ) -> Tensor:
        middle = x.new_empty(x.shape[:-1].numel(), len(down))
        ctx.save_for_backward(x, middle, ready.weight, *ready.factors)
        ctx.scale = scale
        return kernels.linear(x, ready.weight, ready.bias, ready.factors, middle)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, middle, weight, down, up = ctx.saved_tensors
        gradient, at_x = gradient.contiguous().flatten(0, -2), None
        at_middle = kernels.product(gradient, up)
        if ctx.needs_input_grad[0]:
            at_x = kernels.product(gradient, weight, plus=(at_middle, down)).view(x.shape)
        at_down = kernels.product(at_middle.mT, x.flatten(0, -2))
        at_up = kernels.product(middle.mT, gradient).float().mul_(ctx.scale).mT
        return at_x, at_down, at_up, None, None


def fuse_adapter(config: LoraConfig) -> None:
    """Have PEFT build `FusedLora` layers from this config."""
    config._register_custom_module({torch.nn.Linear: FusedLora})


def prepare_adapter(model: torch.nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, FusedLora):
            layer.prepare()
