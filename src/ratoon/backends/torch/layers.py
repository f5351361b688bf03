"""Quicker layers, with the weights and files of the stock ones."""

from dataclasses import dataclass
from typing import Any, Self, cast

import torch
from peft import LoraConfig
from peft.tuners import lora
from torch import Tensor

STRIPES = 8
FEW_ROWS = 64


class FusedLora(lora.Linear):
    """Adds the adapter's product into the base layer's output, in the model's precision.

    PEFT's own layer makes three more tensors as large as that output. This one serves a single
    adapter that is never switched off, and has no dropout.
    """

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        (name,) = self.scaling
        if name in self.lora_variant or self.lora_bias[name]:
            return super().forward(x, *args, **kwargs)
        down, up = (cast(Tensor, m[name].weight).to(x.dtype) for m in (self.lora_A, self.lora_B))
        rows = x.flatten(0, -2)
        output: Tensor = self.base_layer(rows)
        output.addmm_(rows @ down.mT, up.mT, alpha=self.scaling[name])
        return output.view(*x.shape[:-1], -1)


def fused(config: LoraConfig) -> LoraConfig:
    """Have PEFT build `FusedLora` layers from this config."""
    config._register_custom_module({torch.nn.Linear: FusedLora})
    return config


class StripedLinear(torch.nn.Linear):
    """Multiplies a few rows by stripes of the weights, as a batch that the cores share out.

    MKL makes poor use of several cores on one product with few rows, as in a decoding step.
    """

    def forward(self, input: Tensor) -> Tensor:
        rows = input.flatten(0, -2)
        if len(rows) > FEW_ROWS or torch.is_grad_enabled():
            return super().forward(input)
        stripes = self.weight.view(STRIPES, -1, self.in_features)
        output = torch.bmm(rows.expand(STRIPES, -1, -1), stripes.mT).transpose(0, 1)
        output = output.reshape(*input.shape[:-1], -1)
        return output if self.bias is None else output + self.bias


def stripe(model: torch.nn.Module) -> None:
    """Put a `StripedLinear` in the place of each linear layer that divides evenly."""
    for name, layer in list(model.named_modules()):
        if type(layer) is torch.nn.Linear and layer.out_features % STRIPES == 0:
            striped = StripedLinear(layer.in_features, layer.out_features, device="meta")
            striped.weight, striped.bias = layer.weight, layer.bias
            model.set_submodule(name, striped.eval())


@dataclass(frozen=True)
class _Packing:
    """Weights in oneDNN's layout. Copies of a model share it."""

    source: Tensor
    packed: Tensor

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class PackedLinear(torch.nn.Linear):
    """Keeps frozen weights in oneDNN's layout too, which the stock layer makes for each product.

    With few rows, as in a decoding step, that takes about as long as the product itself.
    """

    def __init__(self, layer: torch.nn.Linear) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight, self.bias = layer.weight, layer.bias
        packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight, FEW_ROWS)
        self._packing = _Packing(layer.weight, packed)

    def forward(self, input: Tensor) -> Tensor:
        if self.weight is not self._packing.source:  # an adapter has brought its own
            return super().forward(input)
        product = torch.ops.mkldnn._linear_pointwise
        return cast(Tensor, product(input, self._packing.packed, self.bias, "none", [], ""))


def pack(model: torch.nn.Module) -> None:
    """Put a `PackedLinear` in the place of each bfloat16 linear layer, on a CPU that suits it."""
    if torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported():
        for name, layer in list(model.named_modules()):
            if type(layer) is torch.nn.Linear and layer.weight.dtype == torch.bfloat16:
                model.set_submodule(name, PackedLinear(layer).eval())


def fuse_norms(model: torch.nn.Module) -> None:
    """Use torch's `RMSNorm`, one GPU kernel, where `transformers` spells it out in eight."""
    known = {f"{family}RMSNorm" for family in ("Llama", "Mistral", "Qwen2", "Qwen3")}
    modules: dict[str, Any] = dict(model.named_modules())
    for name, module in modules.items():
        if type(module).__name__ in known:
            norm = torch.nn.RMSNorm(module.weight.shape, module.variance_epsilon)
            norm.weight = module.weight
            model.set_submodule(name, norm)
