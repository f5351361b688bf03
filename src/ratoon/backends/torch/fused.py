"""The norms, gates and rotary positions of Llama's kin, each as one kernel in place of many.

Each layer here takes over the parts of a stock one under their own names.
"""

from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ratoon.backends.torch import kernels
from ratoon.backends.torch.attention import Attention
from ratoon.backends.torch.layers import FrozenLinear, FusedLora, suits_kernels

FAMILIES = "Llama", "Mistral", "Qwen2", "Qwen3"


class Norm(torch.nn.RMSNorm):
    """Without Ratoon's kernels it is torch's, one GPU kernel where `transformers` has eight."""

    def __init__(self, stock: Any) -> None:
        super().__init__(stock.weight.shape, float(stock.variance_epsilon), device="meta")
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
        self.layer_idx, self._size, self._scale = stock.layer_idx, stock.head_dim, stock.scaling
        window = getattr(stock, "sliding_window", getattr(stock.config, "sliding_window", None))
        self._window = window or 0

    def attend(self, attention: Attention, query: Tensor, kv: Tensor) -> Tensor:
        return attention(self.layer_idx, query, kv, self._scale, self._window)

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
        output = self.attend(ratoon, query, torch.stack([key, value], dim=1))
        return self.o_proj(output.reshape(1, shape[0], -1)), None


class DecoderLayer(torch.nn.Module):
    """Where no gradient is needed, it runs all its parts in two calls of the kernels."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.self_attn, self.mlp = stock.self_attn, stock.mlp
        self.input_layernorm = stock.input_layernorm
        self.post_attention_layernorm = stock.post_attention_layernorm
        self._whole: kernels.Layer | None = None

    def prepare(self) -> None:
        """Gather the parts, unless an adapter has put other kinds in their places."""
        attention, mlp, self._whole = self.self_attn, self.mlp, None
        if not (isinstance(attention, SelfAttention) and isinstance(mlp, GatedMlp)):
            return
        linears = [getattr(attention, f"{name}_proj") for name in "qkvo"]
        matrices = [m for part in (*linears, *mlp.children()) if (m := _matrices(part))]
        norms = (
            self.input_layernorm,
            self.post_attention_layernorm,
            attention.q_norm,
            attention.k_norm,
        )
        if len(matrices) == 7 and all(isinstance(norm, Norm | None) for norm in norms):
            scales = [(norm.weight, norm.eps) if norm else (None, 0.0) for norm in norms]
            weights = [*(m.weight for m in matrices), *(w for w, _ in scales if w is not None)]
            if kernels.serve(*weights):
                self._whole = kernels.Layer(matrices, scales)

    def forward(
        self, x: Tensor, *, position_embeddings: tuple[Tensor, Tensor], ratoon: Attention, **_: Any
    ) -> Tensor:
        norm = self.input_layernorm
        if self._whole and not torch.is_grad_enabled() and suits_kernels(x, norm.weight):
            return self._whole(x, *position_embeddings, partial(self.self_attn.attend, ratoon))
        x = x + self.self_attn(norm(x), position_embeddings, ratoon=ratoon)[0]
        return cast(Tensor, x + self.mlp(self.post_attention_layernorm(x)))


def _matrices(layer: torch.nn.Module) -> kernels.Matrices | None:
    if isinstance(layer, FrozenLinear):
        return kernels.Matrices(layer.weight, layer.bias) if layer.frozen else None
    return layer.matrices if isinstance(layer, FusedLora) else None


def prepare(model: torch.nn.Module) -> None:
    """Show the kernels the present weights. After the first call, call it whenever they change."""
    for layer in reversed(list(model.modules())):  # each after its own parts
        if isinstance(layer, FusedLora | DecoderLayer):
            layer.prepare()


def fuse_layers(model: PreTrainedModel) -> None:
    """Put these layers in the place of the stock ones, as far as the device has their kernels."""
    kinds: dict[str, Any] = {"RMSNorm": Norm}
    if kernels.serve(next(model.parameters())):
        kinds |= {"Attention": SelfAttention, "DecoderLayer": DecoderLayer}
        if getattr(model.config.get_text_config(), "hidden_act", None) == "silu":
            kinds["MLP"] = GatedMlp
    fused = {family + name: kind for family in FAMILIES for name, kind in kinds.items()}
    for name, stock in reversed(list(model.named_modules())):  # each after its own parts
        kind = fused.get(type(stock).__name__)
        if kind and not (kind is GatedMlp and stock.intermediate_size % 2):
            model.set_submodule(name, kind(stock).eval())
