"""The KV cache that a server keeps across requests, and forward passes on it.

Python handles a token when it enters the cache, and when a sequence first finds it there. After
that it is only an element of an array, so a step's work hardly grows with the context.
"""

import math
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from ratoon.backends.torch.attention import TreeAttention, hidden_states
from ratoon.backends.torch.sight import Sight, on_device
from ratoon.backends.torch.states import Recurrence, Scan, StateCache
from ratoon.backends.torch.tree import Nodes, PrefixTree
from ratoon.core.errors import RunError

SPARE_SLOTS = 4096
"""How many slots are lined up for eviction at a time, since that looks through the whole cache."""

_Key = tuple[int, int]
"""The previous token's slot or the root, and a token."""


@dataclass(eq=False)
class Trail:
    """A growing sequence, and the slots in which it last had a prefix."""

    root: int
    tokens: list[int]
    slots: "array[int]" = field(default_factory=lambda: array("q"))
    last_key: _Key | None = None
    """The very tuple that the last slot held. Once the slot is evicted, it holds another."""


Reads = Mapping[Trail, int]
"""For some held trails, after how many of its tokens each one's next logits are wanted."""


class PrefixCache:
    """A KV cache of fixed size, with a slot for the last token of each prefix and version.

    The least recently used slot is evicted. A token always counts as more recently used than the
    tokens after it, so a sequence is evicted from its end.

    Attributes:
        states: A hybrid model's recurrent states after some of the slots.
    """

    def __init__(self, capacity: int, state_tokens: int = 0) -> None:
        self.capacity = capacity
        self.states = StateCache(capacity, state_tokens)
        self._layers: dict[int, Tensor] = {}
        """For each layer, the keys and values of the slots, as (capacity, 2, H, D)."""
        self._slots: dict[_Key, int] = {}
        self._keys: dict[int, _Key] = {}
        """The inverse of ``_slots``."""
        self._held: set[Trail] = set()
        self._room = capacity
        """At least this many slots have not been used since the clock moved."""
        self._clock = 0
        """It moves on, by the capacity, when a new set of trails is held."""
        self._used = np.arange(-capacity, 0)
        """The clock when each slot was last used, less its position. Empty ones are negative."""
        self._when = self._used.data
        """The same numbers, quicker to read one at a time."""
        self._spare: list[tuple[int, int]] = []
        """Slots and when they were used, with the next to evict last. Some were used again."""
        self._roots = count(-1, -1)

    def new_root(self) -> int:
        """A new root id. Sequences under different roots share no slots."""
        return next(self._roots)

    def hold(self, trails: Sequence[Trail]) -> int:
        """Find the cached prefixes of as many trails as fit the cache whole, and say how many.

        Until the next call, placing those trails evicts none of their slots.
        """
        missing = sum([len(trail.tokens) - len(trail.slots) for trail in trails])
        if missing <= min(len(trails), self._room) and self._held.issuperset(trails):
            return len(trails)  # They are only decoding, and their slots count as just used.
        before, when = self._clock, self._when
        self._clock += self.capacity
        self._held, self._room, missing = set(), self.capacity, 0
        for trail in trails:
            slots = self._follow(trail)
            shared = bisect_left(slots, True, key=lambda slot: when[slot] <= before)
            missing += len(trail.tokens) - len(slots)
            if missing + len(slots) - shared > self._room:
                break
            self._room -= len(slots) - shared
            self._held.add(trail)
            times = np.arange(self._clock - shared, self._clock - len(slots), -1)
            self._used[np.frombuffer(slots[shared:], np.int64)] = times
        return len(self._held)

    def resumable(self, trail: Trail) -> int:
        """How many of a held trail's tokens need not be computed to get its next logits."""
        found = min(len(trail.slots), len(trail.tokens) - 1)
        if not self.states.capacity:
            return found
        return next((n for n in range(found, 0, -1) if trail.slots[n - 1] in self.states), 0)

    @contextmanager
    def place(self, reads: Reads) -> Iterator[list[int]]:
        """Give slots to the tokens that are read, and yield the new ones, which must be written.

        If the ``with`` block raises, the new slots are freed again.
        """
        new = []
        for trail, length in reads.items():
            slots = trail.slots
            for token in trail.tokens[len(slots) : length]:
                key = slots[-1] if slots else trail.root, token
                if (slot := self._slots.get(key)) is None:
                    new.append(slot := self._evict())
                    self._slots[key], self._keys[slot] = slot, key
                self._when[slot] = self._clock - len(slots)
                self._room -= 1
                slots.append(slot)
            trail.last_key = self._keys[slots[-1]]
        try:
            yield new
        except BaseException:
            self._spare.clear()
            for slot in new:
                self._empty(slot)
            for trail in reads:
                while trail.slots and trail.slots[-1] not in self._keys:
                    trail.slots.pop()
            raise

    def tokens(self, slots: Nodes) -> Nodes:
        """The token in each of these slots."""
        return np.array([self._keys[slot][1] for slot in slots.tolist()])

    def write(self, slots: Tensor, layer: int, kv: Tensor) -> Tensor:
        """Fill these slots of a layer with (slots, 2, H, D), and return all of the layer."""
        if layer not in self._layers:
            self._layers[layer] = kv.new_empty(self.capacity, *kv.shape[1:])
        return self._layers[layer].index_copy_(0, slots, kv)

    def _follow(self, trail: Trail) -> "array[int]":
        slots = trail.slots
        if slots and self._keys.get(slots[-1]) is not trail.last_key:
            del slots[:]
        for token in trail.tokens[len(slots) :]:
            if (slot := self._slots.get((slots[-1] if slots else trail.root, token))) is None:
                break
            slots.append(slot)
            trail.last_key = self._keys[slot]
        return slots

    def _evict(self) -> int:
        while True:
            if not self._spare:
                most = min(SPARE_SLOTS, self.capacity)
                oldest = np.argpartition(self._used, most - 1)[:most]
                # A slot in use may yet get a successor, which would have to go before it.
                oldest = oldest[self._used[oldest] <= self._clock - self.capacity]
                oldest = oldest[np.argsort(-self._used[oldest])]
                self._spare = [*zip(oldest.tolist(), self._used[oldest].tolist(), strict=True)]
            slot, used = self._spare.pop()
            if self._when[slot] == used:
                self._empty(slot)
                return slot

    def _empty(self, slot: int) -> None:
        self._when[slot] = slot - self.capacity
        if key := self._keys.pop(slot, None):
            del self._slots[key]
            self.states.discard(slot)


class CachedEngine:
    """Runs a model whose attention implementation is the tree's, on trails with one root."""

    def __init__(self, model: PreTrainedModel, cache: PrefixCache) -> None:
        self.model, self._cache, self._device = model, cache, model.device
        self._sight: Sight | None = None
        """That of the last pass."""
        self._ends: dict[Trail, tuple[int, int]] = {}
        """How far that pass read each trail, and in which of its rows."""

    def next_logits(self, reads: Reads) -> Tensor:
        """The logits after each of these reads."""
        parents = self._parents(reads)
        with self._cache.place(reads) as new:
            if self._sight and len(parents) == len(new) == len(reads):
                order = np.argsort(parents, kind="stable")
                slots, rows = np.array(new)[order], np.argsort(order)
                sight = self._sight.after(np.array(parents)[order], slots)
                hidden = self._forward(sight, slots, None, _no_scan)
            else:
                tree = PrefixTree([trail.slots[:length] for trail, length in reads.items()])
                is_new = np.zeros(self._cache.capacity, bool)
                is_new[new] = True
                last = [path[-1] for path in tree.paths]
                needed = np.union1d(np.flatnonzero(is_new[tree.tokens]), last)
                with self._cache.states.reading(tree, tree.tokens, needed) as reading:
                    nodes = reading.nodes
                    slots, rows = tree.tokens[nodes], np.searchsorted(nodes, last)
                    sight = Sight.of(tree, nodes, tree.tokens)
                    unwritten = np.flatnonzero(is_new[slots])
                    hidden = self._forward(sight, slots, unwritten, reading.scan(nodes))
        ends = zip(reads.values(), rows.tolist(), strict=True)
        self._sight, self._ends = sight, dict(zip(reads, ends, strict=True))
        logits: Tensor = self.model.get_output_embeddings()(hidden[on_device(rows, self._device)])
        return logits

    def _parents(self, reads: Reads) -> list[int]:
        """The rows of the last pass that reads go on from by one token. Those need no tree."""
        if self._cache.states.capacity:
            return []
        return [
            end[1]
            for trail, length in reads.items()
            if (end := self._ends.get(trail)) and end[0] == len(trail.slots) == length - 1
        ]

    def _forward(self, sight: Sight, slots: Nodes, unwritten: Nodes | None, scan: Scan) -> Tensor:
        """Compute the tokens in these slots, and write all of them, or the ``unwritten`` rows."""
        inputs = np.stack([self._cache.tokens(slots), sight.positions, slots])
        tokens, positions, own = on_device(inputs, self._device)
        rows = slice(None) if unwritten is None else on_device(unwritten, self._device)
        own = own[rows]
        attention = TreeAttention(sight, lambda layer, kv: self._cache.write(own, layer, kv[rows]))
        hidden = hidden_states(self.model, tokens, positions, attention, scan)
        # A NaN passes through the mask into other sequences, so none of them may be cached.
        if not math.isfinite(hidden.sum(dtype=torch.float32)):
            raise RunError("The model's outputs are not numbers. Try --precision float32.")
        return hidden


def _no_scan(recurrence: Recurrence, inputs: Tensor) -> Tensor:
    raise AssertionError("A hybrid's states are found through a tree.")
