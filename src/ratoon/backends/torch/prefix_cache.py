"""The keys and values of what a server has read lately."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count

import numpy as np
from torch import Tensor

from ratoon.backends.torch.tree import Nodes, PrefixTree
from ratoon.core.backend import Tokens

_ABSENT = -1


class PrefixCache:
    """A fixed number of slots, each for the last token of one prefix under one set of weights.

    A new prefix takes the slot that has gone unused for longest. A slot always counts as used
    after those that follow it, so a sequence is forgotten from its end.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._layers: dict[int, Tensor] = {}
        """For each layer, the keys and values of the slots, as (2, H, capacity, D)."""
        self._slots: dict[tuple[int, int], int] = {}
        """By the slot before, or the root, and the token."""
        self._keys: dict[int, tuple[int, int]] = {}
        """The inverse of ``_slots``."""
        self._used = np.arange(-capacity, 0)
        """When each slot was last used. Empty ones come first, from the lowest."""
        self._clock = 0
        self._roots = count(_ABSENT - 1, -1)

    def new_root(self) -> int:
        """A beginning for sequences that may share nothing with those of any other."""
        return next(self._roots)

    def find(self, root: int, sequence: Tokens) -> list[int]:
        """The slots of as many of the sequence's first tokens as are held."""
        found, slot = [], root
        for token in sequence:
            if (slot := self._slots.get((slot, token), _ABSENT)) == _ABSENT:
                break
            found.append(slot)
        return found

    def touch(self, slots: Sequence[int] | Nodes) -> None:
        """Count these as just used. Each is preceded by all the slots before it in its sequence."""
        self._clock += len(slots)
        self._used[slots] = self._clock - np.arange(len(slots))

    @contextmanager
    def place(self, root: int, tree: PrefixTree) -> Iterator[tuple[Nodes, Nodes]]:
        """The slot of each node of a tree that fits, and the nodes that must now be written.

        If the block fails, those are forgotten again.
        """
        slots = np.array(list(self._walk(root, tree, iter(()))))
        new = np.flatnonzero(slots == _ABSENT)
        self.touch(slots[slots != _ABSENT])
        oldest = np.sort(np.argpartition(self._used, len(new) - 1)[: len(new)])
        self._empty(oldest)
        slots = np.array(list(self._walk(root, tree, iter(oldest.tolist()))))
        self.touch(slots)
        try:
            yield slots, new
        except BaseException:
            self._empty(oldest)
            raise

    def write(self, slots: Tensor, layer: int, kv: Tensor) -> Tensor:
        """Fill these slots of a layer with (2, H, slots, D), and return all of the layer."""
        if layer not in self._layers:
            self._layers[layer] = kv.new_empty(2, kv.shape[1], self.capacity, kv.shape[3])
        return self._layers[layer].index_copy_(2, slots, kv)

    def _walk(self, root: int, tree: PrefixTree, spare: Iterator[int]) -> Iterator[int]:
        """The slot of each node. Those that have none take the ``spare`` ones, while they last."""
        path = [root]
        for token, position in zip(tree.tokens.tolist(), tree.positions.tolist(), strict=True):
            key = path[position], token
            slot = self._slots.get(key, _ABSENT)
            if slot == _ABSENT and (slot := next(spare, _ABSENT)) != _ABSENT:
                self._slots[key], self._keys[slot] = slot, key
            path[position + 1 :] = [slot]
            yield slot

    def _empty(self, slots: Nodes) -> None:
        self._used[slots] = slots - self.capacity
        for slot in slots.tolist():
            if key := self._keys.pop(slot, None):
                del self._slots[key]
