"""Attention over a prefix tree, plugged into the stock model through `AttentionInterface`.

Shapes: H key-value heads, G query heads for each of them, D head size, Q queries, K keys.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Protocol, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

from ratoon.backends.torch import kernels
from ratoon.backends.torch.sight import Sight
from ratoon.backends.torch.states import Scan

IMPLEMENTATION = "ratoon_tree"
BLOCK = {"cpu": 128, "cuda": 1024}
"""Queries that attend together, by device. Masked pairs are computed only within a block."""
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""Every attention kernel but cuDNN's, which is recompiled for each shape."""

KeysValues = Mapping[int, Tensor]
"""For each layer, its keys and values stacked as (K, 2, H, D)."""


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
    """Attention in which each query sees what a `Sight` says."""

    sight: Sight
    join: Callable[[int, Tensor], Tensor]
    """Takes a layer and the queries' own keys and values, and returns all that the slots index."""
    sizes: Sequence[int] = ()
    """How many queries each block has. By default all but the last are full."""
    _plans: dict[int, tuple[Tensor, list[Tensor]]] = field(default_factory=dict, init=False)

    def __call__(self, layer: int, query: Tensor, kv: Tensor, scale: float, window: int) -> Tensor:
        if kernels.serve(query, kv):
            joined = self.join(layer, kv)
            return cast(Tensor, kernels.Attention.apply(query, joined, self.sight, scale, window))
        grouped = query.unflatten(1, (kv.shape[2], -1)).permute(1, 2, 0, 3)
        if window not in self._plans:
            self._plans[window] = self._plan(window, grouped)
        index, masks = self._plans[window]

        # One gather and one split for all blocks keep the backward pass linear too.
        gathered = self.join(layer, kv).index_select(0, index).movedim(0, 2)
        visible = gathered.split([mask.shape[1] for mask in masks], dim=2)
        outputs = []
        by_block = grouped.split([len(mask) // grouped.shape[1] for mask in masks], dim=2)
        for queries, block, mask in zip(by_block, visible, masks, strict=True):
            keys, values = block.split(1)
            output = scaled_dot_product_attention(
                queries.flatten(1, 2)[None], keys, values, attn_mask=mask, scale=scale
            )
            outputs.append(output.squeeze(0).unflatten(1, queries.shape[1:3]).movedim(2, 0))
        return torch.cat(outputs).flatten(1, 2)

    def _plan(self, window: int, grouped: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Where the keys of all blocks are, and each block's (G * Q, K) additive mask."""
        sight, count = self.sight, len(self.sight.positions)
        # Each block has a copy of its keys, so blocks grow with the context to bound the copies.
        size = max(BLOCK[grouped.device.type], sight.positions[0] // 4)
        needed, masks = [], []
        starts = [*accumulate(self.sizes[:-1])] if self.sizes else range(size, count, size)
        for block in np.split(np.arange(count), starts):
            keys = np.flatnonzero((sight.first <= block[-1]) & (block[0] < sight.stop))
            sees = (sight.first[keys] <= block[:, None]) & (block[:, None] < sight.stop[keys])
            if window:
                sees &= sight.positions[block, None] - sight.key_positions[keys] < window
                keys, sees = keys[sees.any(axis=0)], sees[:, sees.any(axis=0)]
            needed.append(sight.slots[keys])
            mask = torch.from_numpy(np.ascontiguousarray(sees)).to(grouped.device)
            masks.append(torch.where(mask, 0.0, -torch.inf).to(grouped).repeat(grouped.shape[1], 1))
        return torch.from_numpy(np.concatenate(needed)).to(grouped.device), masks
