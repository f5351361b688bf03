"""Faster replacements for linear and LoRA layers, with the same weights and files.

On a CPU, `torch.nn.Linear` calls MKL in float32, which leaves a quarter of an AMD core idle. The
layers here call oneDNN, or Ratoon's own kernel where there are too few rows to repay oneDNN's
rearranging of the weights.
"""

from typing import Any, cast

import torch
from peft import LoraConfig
from peft.tuners import lora
from torch import Tensor

from ratoon.backends.torch import kernels

FEW_ROWS = 16 if torch.cpu.get_capabilities().get("amx_bf16") else 128
"""Up to this many rows go to the own kernel, which cannot use Intel's matrix units."""

Factors = tuple[Tensor, Tensor]
"""An adapter's matrices ``down`` and ``up``. The layer's weights gain ``up @ down``."""


def product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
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
        if input.requires_grad:
            return cast(Tensor, _Frozen.apply(input, self))
        return self.apply_to(input)

    def apply_to(
        self, x: Tensor, adapter: Factors | None = None, middle: Tensor | None = None
    ) -> Tensor:
        """The output, with no gradient. An adapter needs the kernels, which fill ``middle``."""
        x, weight = x.contiguous(), self.weight
        few = x.numel() <= FEW_ROWS * self.in_features
        if few and weight.is_contiguous() and kernels.serve(x, weight):
            output = x.new_empty(*x.shape[:-1], weight.shape[0])
            return kernels.linear(x, weight, self.bias, adapter, into=output, middle=middle)
        output = product(x, weight, self.bias)
        if adapter:
            kernels.linear(x, None, None, adapter, into=output, middle=middle)
        return output


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: FrozenLinear) -> Tensor:
        ctx.weight = layer.weight
        return layer.apply_to(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return product(gradient, ctx.weight.mT), None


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

    _prepared: tuple[FrozenLinear, Factors] | None = None
    _is_zero = False
    """The adapter adds nothing, as in the reference's pass."""

    def prepare(self) -> None:
        """Copy the adapter for the kernels. After the first call, call it whenever that changes."""
        base, (down, up, scale) = self.base_layer, self._adapter()
        self._prepared = None
        if isinstance(base, FrozenLinear) and base.frozen and self._is_plain():
            down, up = (m.detach().to(base.weight.dtype).contiguous() for m in (down, scale * up))
            if kernels.serve(down, up, up.mT):
                self._prepared, self._is_zero = (base, (down, up)), not up.any()

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self._prepared and x.dtype == self._prepared[1][0].dtype:
            base, factors = self._prepared
            if not torch.is_grad_enabled():
                return base.apply_to(x, None if self._is_zero else factors)
            return cast(Tensor, _Adapted.apply(x, *self._adapter(), base, factors))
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
    """A frozen layer and its adapter, computed from ``factors``: ``down`` and ``scale * up``."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, down: Tensor, up: Tensor, scale: float, base: Any, factors: Factors
    ) -> Tensor:
        middle = x.new_empty(x.shape[:-1].numel(), len(down))
        ctx.save_for_backward(x, middle, base.weight, *factors)
        ctx.scale = scale
        return cast(Tensor, base.apply_to(x, factors, middle))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, middle, weight, down, up = ctx.saved_tensors
        gradient, at_x = gradient.contiguous().flatten(0, -2), None
        if ctx.needs_input_grad[0]:
            at_x, at_middle = product(gradient, weight.mT).view(x.shape), torch.empty_like(middle)
            backwards = up.mT.contiguous(), down.mT.contiguous()
            kernels.linear(gradient, None, None, backwards, into=at_x, middle=at_middle)
        else:
            at_middle = gradient @ up
        at_down, at_up = at_middle.mT @ x.flatten(0, -2), (middle.mT @ gradient).mT
        return at_x, at_down, at_up * ctx.scale, None, None, None


def fuse_adapter(config: LoraConfig) -> None:
    """Have PEFT build `FusedLora` layers from this config."""
    config._register_custom_module({torch.nn.Linear: FusedLora})


def prepare_adapter(model: torch.nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, FusedLora):
            layer.prepare()
