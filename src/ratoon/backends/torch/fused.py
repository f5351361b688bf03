"""The norms, gates and rotary positions of Llama's kin, each as one kernel in place of many.

Each layer here takes over the parts of a stock one under their own names.
"""

from typing import Any, cast

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ratoon.backends.torch import kernels
from ratoon.backends.torch.attention import Attention

FAMILIES = "Llama", "Mistral", "Qwen2", "Qwen3"


class Norm(torch.nn.RMSNorm):
    """Without Ratoon's kernels it is torch's, one GPU kernel where `transformers` has eight."""

    def __init__(self, stock: Any) -> None:
        super().__init__(stock.weight.shape, stock.variance_epsilon, device="meta")
        self.weight = stock.weight

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        if weight.requires_grad or not kernels.serve(x, weight):
            return super().forward(x)
        return cast(Tensor, kernels.Norm.apply(x, weight, self.eps))


class GatedMlp(torch.nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = stock.gate_proj, stock.up_proj
        self.down_proj = stock.down_proj

    def forward(self, x: Tensor) -> Tensor:
        return cast(Tensor, self.down_proj(kernels.Gate.apply(self.gate_proj(x), self.up_proj(x))))


class SelfAttention(torch.nn.Module):
    """Serves the tree engine alone, whose passes bring their own `Attention`."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = stock.q_proj, stock.k_proj, stock.v_proj
        self.o_proj = stock.o_proj
        self.q_norm, self.k_norm = getattr(stock, "q_norm", None), getattr(stock, "k_norm", None)
        self._layer, self._size, self._scale = stock.layer_idx, stock.head_dim, stock.scaling
        window = getattr(stock, "sliding_window", getattr(stock.config, "sliding_window", None))
        self._window = window or 0

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        *,
        ratoon: Attention,
        **_: Any,
    ) -> tuple[Tensor, None]:
        shape = hidden_states.shape[1], -1, self._size
        projections = self.q_proj, self.k_proj, self.v_proj
        query, key, value = (layer(hidden_states).view(shape) for layer in projections)
        if self.q_norm and self.k_norm:
            query, key = self.q_norm(query), self.k_norm(key)
        query, key = (kernels.Rotation.apply(x, *position_embeddings) for x in (query, key))
        kv = torch.stack([key, value], dim=1)
        output = ratoon(self._layer, query, kv, self._scale, self._window)
        return self.o_proj(output.reshape(1, shape[0], -1)), None


def fuse_layers(model: PreTrainedModel) -> None:
    """Put these layers in the place of the stock ones, as far as the device has their kernels."""
    kinds: dict[str, Any] = {"RMSNorm": Norm}
    if kernels.serve(next(model.parameters())):
        kinds["Attention"] = SelfAttention
        if getattr(model.config.get_text_config(), "hidden_act", None) == "silu":
            kinds["MLP"] = GatedMlp
    fused = {family + name: kind for family in FAMILIES for name, kind in kinds.items()}
    for name, stock in reversed(list(model.named_modules())):  # each after its own parts
        if kind := fused.get(type(stock).__name__):
            model.set_submodule(name, kind(stock).eval())
