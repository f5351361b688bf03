"""One step of a server on the tree: a single pass over the tokens that its cache lacks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from ratoon.backends.torch.attention import BLOCK, TreeAttention, hidden_states
from ratoon.backends.torch.prefix_cache import PrefixCache
from ratoon.backends.torch.tree import Nodes, PrefixTree
from ratoon.core.backend import Tokens
from ratoon.core.errors import RunError

KEY_COST = 10
"""Fetching a key for a block costs about as much as this many queries looking at it."""

BLOCK_COST = {"cpu": 2_000, "cuda": 500_000}
"""What one more block costs, by device, in pairs of a query and a key."""


@dataclass(frozen=True)
class CachedEngine:
    """Runs a model whose attention implementation is the tree's, on its own part of a cache."""

    model: PreTrainedModel
    cache: PrefixCache
    root: int

    def next_logits(self, sequences: Sequence[Tokens]) -> Tensor:
        """The logits after each of these sequences, which fit the cache together."""
        tree = PrefixTree(sequences)
        last = [path[-1] for path in tree.paths]
        with self.cache.place(self.root, tree) as (slots, new):
            nodes = np.union1d(new, last)
            own, unwritten = self._tensor(slots[new]), self._tensor(np.searchsorted(nodes, new))

            def join(layer: int, kv: Tensor) -> Tensor:
                return self.cache.write(own, layer, kv.index_select(2, unwritten))

            sizes = list(block_sizes(tree, nodes, self.model.device.type))
            attention = TreeAttention(tree, nodes, join, slots, sizes)
            tokens, positions = map(self._tensor, (tree.tokens[nodes], tree.positions[nodes]))
            hidden = hidden_states(self.model, tokens, positions, attention)
            # No mask stops a NaN, so it spoils the other sequences too, and none may be kept.
            if not hidden.isfinite().all():
                raise RunError("The model's outputs are not numbers. Try --precision float32.")
        rows = self._tensor(np.searchsorted(nodes, last))
        logits: Tensor = self.model.get_output_embeddings()(hidden[rows])
        return logits

    def _tensor(self, values: Nodes) -> Tensor:
        return torch.as_tensor(values).to(self.model.device, non_blocking=True)


def block_sizes(tree: PrefixTree, nodes: Nodes, device: str) -> Iterator[int]:
    """Cut ascending nodes into the blocks that attend together.

    Sequences with much in common are cheaper in one block, which fetches their keys once. Others
    are cheaper apart, since a block computes the pairs that it masks.
    """

    def cost(queries: int, keys: int) -> int:
        return BLOCK_COST[device] + keys * (KEY_COST + queries)

    most = BLOCK[device]
    breaks = (np.diff(nodes) != 1) | (np.diff(tree.positions[nodes]) != 1)
    queries = keys = after = 0
    for chain in np.split(nodes, np.flatnonzero(breaks) + 1):
        for part in np.split(chain, range(most, len(chain), most)):
            seen = int(tree.positions[part[-1]]) + 1
            shared = int(tree.positions[after : part[0] + 1].min())
            joined = queries + len(part), keys + seen - shared
            if joined[0] > most or cost(*joined) > cost(queries, keys) + cost(len(part), seen):
                yield queries
                joined = len(part), seen
            (queries, keys), after = joined, part[-1] + 1
    yield queries
