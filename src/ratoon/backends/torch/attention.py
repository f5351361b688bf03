"""Attention over a prefix tree, plugged into the stock model through `AttentionInterface`.

Shapes: H key-value heads, G query heads for each of them, D head size, Q queries, K keys.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, cast

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from transformers import AttentionInterface, PreTrainedModel

from ratoon.backends.torch import kernels
from ratoon.backends.torch.flash import FlashChains, has_flash
from ratoon.backends.torch.grid import Grid
from ratoon.backends.torch.masked import KERNELS, MaskedBlocks
from ratoon.backends.torch.sight import Sight
from ratoon.backends.torch.states import Scan

IMPLEMENTATION = "ratoon_tree"


class Attention(Protocol):
    """Decides what the tokens of one forward pass can see."""

    def __call__(self, layer: int, query: Tensor, kv: Tensor, scale: float, window: int) -> Tensor:
        """Map queries (Q, H * G, D) and their tokens' own kv (Q, 2, H, D) to (Q, H * G, D).

        A ``window`` other than 0 hides keys that many positions back, or further.
        """


def hidden_states(
    model: PreTrainedModel, tokens: Tensor, positions: Tensor, attention: Attention, scan: Scan
) -> Tensor:
    """Run the model without its head on a flat list of tokens."""
    with sdpa_kernel(KERNELS):
        output = model.base_model(
            input_ids=tokens[None],
            position_ids=positions[None],
            use_cache=False,
            ratoon=attention,
            ratoon_scan=scan,
        )
    hidden: Tensor = output.last_hidden_state.squeeze(0)
    return hidden


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    ratoon: Attention,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    for name, feature in {"s_aux": "attention sinks", "softcap": "capped attention scores"}.items():
        if kwargs.get(name) is not None:
            raise TypeError(f"they have {feature}")
    # Some models with a sliding window leave it to the mask, and do not pass it here.
    window = kwargs.get("sliding_window", getattr(module.config, "sliding_window", None))
    query, key, value = (x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value))
    kv = torch.stack([key, value], dim=1)
    output = ratoon(module.layer_idx, query, kv, scaling or key.shape[-1] ** -0.5, window or 0)
    return output[None].contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _attend)


@dataclass
class TreeAttention:
    """Attention in which each query sees what a `Sight` says, by the best kernel at hand."""

    sight: Sight
    join: Callable[[int, Tensor], Tensor]
    """Takes a layer and the queries' own keys and values, and returns all that the slots index."""
    grid: Grid | None = None
    """The same keys as evenly spaced pieces, from a decoder that has laid them out so."""
    _plans: dict[tuple[int, ...], FlashChains | MaskedBlocks] = field(
        default_factory=dict, init=False
    )

    def __call__(self, layer: int, query: Tensor, kv: Tensor, scale: float, window: int) -> Tensor:
        kv = self.join(layer, kv)
        if kernels.serve(query, kv):
            return cast(Tensor, kernels.Attention.apply(query, kv, self._seen, scale, window))
        if self.grid and kv.is_cpu:
            return self.grid(query, kv, scale, window)
        if window > self.sight.positions.max():
            window = 0
        kind = window, *query.shape, *kv.shape[2:]  # some models' layers differ in their heads
        if kind not in self._plans:
            self._plans[kind] = (
                FlashChains(self.sight, kv.device)
                if has_flash(kv) and not window
                else MaskedBlocks(self.sight, window, query, kv)
            )
        return self._plans[kind](query, kv, scale)

    @cached_property
    def _seen(self) -> kernels.Seen:
        return kernels.Seen(self.sight)
