"""The keys and values of what sampling has read, for longer sequences to build on."""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

from ratoon.backends.torch.tree import Nodes, PrefixTree

ROOT = -1
"""The slot before a sequence's first token."""


class PrefixStore:
    """Gives each distinct prefix a slot, which holds the keys and values of its last token.

    Attributes:
        layers: For each layer, the keys and values of the slots, as (2, H, capacity, D).
    """

    def __init__(self, budget: int) -> None:
        """It holds ``budget`` tokens at most, unless a single tree has more."""
        self.layers: dict[int, Tensor] = {}
        self._budget = budget
        self._slots: dict[tuple[int, int], int] = {}
        """By the slot before and the token."""

    def clear(self) -> None:
        self.layers, self._slots = {}, {}

    def place(self, tree: PrefixTree) -> tuple[Nodes, Nodes]:
        """The slot of each node, and the nodes whose slots are new and must be written.

        If they do not fit, all that is not in the tree is dropped.
        """
        held = len(self._slots)
        slots = self._assign(tree)
        known = slots < held
        if len(self._slots) > self._budget:
            before = slots
            self._slots = {}
            slots = self._assign(tree)
            for layer, kv in self.layers.items():
                self.layers[layer] = self._blank(kv)
                self.layers[layer][:, :, slots[known]] = kv[:, :, before[known]]
        return slots, np.flatnonzero(~known)

    def append(self, slot: int, tokens: Iterable[int]) -> dict[int, int]:
        """Go on from a slot while there is room. Gives the new slots, by index in ``tokens``."""
        new = {}
        for index, token in enumerate(tokens):
            if (slot, token) not in self._slots:
                if len(self._slots) >= self._budget:
                    break
                new[index] = self._slots[slot, token] = len(self._slots)
            slot = self._slots[slot, token]
        return new

    def write(self, slots: Tensor, layer: int, kv: Tensor) -> Tensor:
        """Fill these slots of a layer with (2, H, slots, D), and return all of the layer."""
        held = self.layers.get(layer, kv[:, :, :0])
        if held.shape[2] < len(self._slots):
            self.layers[layer] = self._blank(held)
            self.layers[layer][:, :, : held.shape[2]] = held
        return self.layers[layer].index_copy_(2, slots, kv.to(held.dtype))

    def _assign(self, tree: PrefixTree) -> Nodes:
        slots, path = [], [ROOT]
        for token, position in zip(tree.tokens.tolist(), tree.positions.tolist(), strict=True):
            del path[position + 1 :]
            path.append(self._slots.setdefault((path[-1], token), len(self._slots)))
            slots.append(path[-1])
        return np.array(slots)

    def _blank(self, like: Tensor) -> Tensor:
        """Room for all slots, and for as many again if the budget allows."""
        used = len(self._slots)
        capacity = max(used, min(2 * used, self._budget))
        return like.new_empty(2, like.shape[1], capacity, like.shape[3])
