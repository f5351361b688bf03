"""Attention in blocks of queries, each with a mask over the keys that any of them sees.

It serves every device, precision and sliding window. A pair that a block masks is computed all
the same, so blocks are kept small.

Shapes: H key-value heads, G query heads for each of them, D head size, Q queries, K keys.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from ratoon.backends.torch.sight import Sight, on_device
from ratoon.backends.torch.tree import Nodes

KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""Every attention kernel but cuDNN's, which is recompiled for each shape."""
KEY_COST = 10
"""Fetching a key for a block costs about as much as this many queries looking at it."""
ALIGNMENT = 16
"""Unless a mask's rows are a multiple of this apart, torch copies it for each call on a GPU."""


class Blocking(NamedTuple):
    """How blocks are formed on a kind of device."""

    size: int
    """The queries in a full block."""
    cost: int
    """The fixed cost of a block, in query-key pairs."""
    folded: float
    """Up to this many queries, the G heads are rows of one product, and the mask is repeated."""
    recomputed: bool
    """The backward pass copies the blocks' keys again, so that no layer keeps its copy."""


BLOCKING = {
    "cpu": Blocking(size=128, cost=2_000, folded=torch.inf, recomputed=False),
    "cuda": Blocking(size=1024, cost=500_000, folded=128, recomputed=True),
}


class MaskedBlocks:
    """The blocks of one forward pass, which all its layers with the same window share."""

    def __init__(self, sight: Sight, window: int, query: Tensor, kv: Tensor) -> None:
        blocking, count = BLOCKING[query.device.type], len(query)
        if torch.is_grad_enabled():
            # Each block has a copy of its keys, so blocks grow with the context to bound them.
            starts = [*range(0, count, max(blocking.size, sight.positions[0] // 4))]
        else:
            starts = [*_cheapest_starts(sight, blocking)]
        self._sizes, self._masks, needed = np.diff([*starts, count]).tolist(), [], []
        for block in np.split(np.arange(count), starts[1:]):
            copies = query.shape[1] // kv.shape[2] if len(block) <= blocking.folded else 1
            slots, mask = _mask(sight, block, window, query, copies)
            needed.append(slots)
            self._masks.append(mask)
        self._slots = torch.cat(needed)
        self._recomputed = blocking.recomputed and torch.is_grad_enabled()

    def __call__(self, query: Tensor, kv: Tensor, scale: float) -> Tensor:
        """Map queries (Q, H * G, D) and all the keys and values (K, 2, H, D) to (Q, H * G, D)."""
        if not self._recomputed:
            return self._attend(query, kv, scale)
        output: Tensor = checkpoint(
            self._attend,
            *(query, kv, scale),
            use_reentrant=False,
            preserve_rng_state=False,
            context_fn=lambda: (nullcontext(), sdpa_kernel(KERNELS)),
        )
        return output

    def _attend(self, query: Tensor, kv: Tensor, scale: float) -> Tensor:
        # One gather and one split for all blocks keep the backward pass linear too.
        gathered = kv.index_select(0, self._slots).movedim(0, 2)[:, :, None]
        visible = gathered.split([mask.shape[1] for mask in self._masks], dim=3)
        by_block = query.unflatten(1, (kv.shape[2], -1)).movedim(0, 2).split(self._sizes, dim=2)
        outputs = []
        for queries, block, mask in zip(by_block, visible, self._masks, strict=True):
            rows = queries.reshape(len(queries), -1, len(mask), queries.shape[3])
            keys, values = block.expand(-1, -1, rows.shape[1], -1, -1)
            output = scaled_dot_product_attention(rows, keys, values, attn_mask=mask, scale=scale)
            outputs.append(output.view_as(queries).movedim(2, 0))
        return torch.cat(outputs).flatten(1, 2)


def _mask(
    sight: Sight, block: Nodes, window: int, like: Tensor, copies: int
) -> tuple[Tensor, Tensor]:
    """The slots of the keys that a block of queries sees, and its additive mask over them."""
    positions = sight.positions[block]
    keys = np.flatnonzero((sight.first <= block[-1]) & (block[0] < sight.stop))
    if window:
        keys = keys[positions.min() - sight.key_positions[keys] < window]
    by_key = sight.slots, sight.first, sight.stop, sight.key_positions
    slots, first, stop, at = on_device(np.stack([each[keys] for each in by_key]), like.device)
    rows = np.tile([block, positions], copies)
    queries, query_at = on_device(rows[..., None], like.device)
    sees = (first <= queries) & (queries < stop)
    if window:
        sees &= query_at - window < at
    mask = like.new_full((len(sees), len(keys) + -len(keys) % ALIGNMENT), -torch.inf)
    return slots, mask[:, : len(keys)].masked_fill_(sees, 0)


def _cheapest_starts(sight: Sight, blocking: Blocking) -> Iterator[int]:
    """Where the blocks begin if no copy of their keys is kept.

    Sequences with much in common are cheaper in one block, which fetches their keys once. Others
    are cheaper apart, since a block computes the pairs that it masks.
    """
    count = len(sight.positions)
    begun, ended = (
        np.bincount(bounds, minlength=count + 1).cumsum().tolist()
        for bounds in (sight.first + 1, sight.stop)
    )

    def cost(start: int, stop: int) -> int:
        return int(blocking.cost + (begun[stop] - ended[start]) * (KEY_COST + stop - start))

    runs = pairwise(sight.runs.tolist())
    cuts = [cut for run in runs for cut in range(*run, blocking.size)]
    start = 0
    for cut, stop in pairwise([*cuts[1:], count]):
        if stop - start > blocking.size or cost(start, stop) > cost(start, cut) + cost(cut, stop):
            yield start
            start = cut
    yield start
