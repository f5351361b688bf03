"""Attention over a prefix tree, plugged into the stock model through `AttentionInterface`.

Shapes: H key-value heads, G query heads for each of them, D head size, Q queries, K keys.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

from ratoon.backends.torch.states import Scan
from ratoon.backends.torch.tree import Nodes, PrefixTree

IMPLEMENTATION = "ratoon_tree"
BLOCK = {"cpu": 128, "cuda": 1024}
"""Queries that attend together, by device. Masked pairs are computed only within a block."""
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""Every attention kernel but cuDNN's, which is recompiled for each shape."""

KeysValues = Mapping[int, Tensor]
"""For each layer, its keys and values stacked as (2, H, K, D)."""


class Attention(Protocol):
    """Decides what the tokens of one forward pass can see."""

    def __call__(self, layer: int, query: Tensor, kv: Tensor, scale: float, window: int) -> Tensor:
        """Map queries (H, G, Q, D) and their tokens' own kv (2, H, Q, D) to (H, G, Q, D).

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
    grouped = query.squeeze(0).unflatten(0, (key.shape[1], -1)).to(value.dtype)
    kv = torch.cat([key.to(value.dtype), value])
    output = ratoon(module.layer_idx, grouped, kv, scaling or key.shape[-1] ** -0.5, window or 0)
    return output.permute(2, 0, 1, 3).flatten(1, 2)[None].contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _attend)


@dataclass
class TreeAttention:
    """Attention in which each of the given tree nodes sees only itself and its ancestors."""

    tree: PrefixTree
    nodes: Nodes
    """The nodes that this forward pass computes, in ascending order."""
    join: Callable[[int, Tensor], Tensor]
    """Takes a layer and the nodes' keys and values, and returns them with their ancestors'."""
    places: Nodes
    """For each node of the tree, its index in the tensor that ``join`` returns."""
    sizes: Sequence[int] = ()
    """How many nodes each block has. By default all but the last are full."""
    _plans: dict[int, tuple[Tensor, list[Tensor]]] = field(default_factory=dict, init=False)

    def __call__(self, layer: int, query: Tensor, kv: Tensor, scale: float, window: int) -> Tensor:
        if window not in self._plans:
            self._plans[window] = self._plan(window, query)
        index, masks = self._plans[window]

        # One gather and one split for all blocks keep the backward pass linear too.
        gathered = self.join(layer, kv).index_select(2, index)
        visible = gathered.split([mask.shape[1] for mask in masks], dim=2)
        outputs = []
        by_block = query.split([len(mask) // query.shape[1] for mask in masks], dim=2)
        for queries, block, mask in zip(by_block, visible, masks, strict=True):
            keys, values = block.split(1)
            output = scaled_dot_product_attention(
                queries.flatten(1, 2)[None], keys, values, attn_mask=mask, scale=scale
            )
            outputs.append(output.squeeze(0).unflatten(1, queries.shape[1:3]))
        return torch.cat(outputs, dim=2)

    def _plan(self, window: int, query: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Where the keys of all blocks are, and each block's (G * Q, K) additive mask."""
        tree = self.tree
        # Each block has a copy of its keys, so blocks grow with the context to bound the copies.
        size = max(BLOCK[query.device.type], tree.positions[self.nodes[0]] // 4)
        needed, masks = [], []
        starts = (
            [*accumulate(self.sizes[:-1])] if self.sizes else range(size, len(self.nodes), size)
        )
        for block in np.split(self.nodes, starts):
            keys = tree.lineage(block)
            if window:
                # A key is needed if the shallowest query of its subtree still reaches it.
                last = np.searchsorted(block, tree.ends[keys]) - 1
                shallowest = np.minimum.accumulate(tree.positions[block])[last]
                keys = keys[shallowest - tree.positions[keys] < window]
            needed.append(keys)
            facts = np.stack([keys, tree.ends[keys], tree.positions[keys]])
            nodes, ends, positions = torch.from_numpy(facts).to(query.device, non_blocking=True)
            own = torch.from_numpy(np.searchsorted(keys, block)).to(query.device, non_blocking=True)
            sees = (nodes <= nodes[own, None]) & (nodes[own, None] < ends)
            if window:
                sees &= positions[own, None] - positions < window
            masks.append(torch.where(sees, 0.0, -torch.inf).to(query).repeat(query.shape[1], 1))
        return torch.from_numpy(self.places[np.concatenate(needed)]).to(query.device), masks
