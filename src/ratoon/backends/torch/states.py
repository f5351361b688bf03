"""The recurrent states of hybrid models: carried down a prefix tree, and cached between passes.

Attention has a key and a value for every token. A convolution or a linear-attention layer has only
a state, which sums up all the tokens so far and is too large to keep for each of them.

Shapes: Q tokens of a forward pass, R runs of tokens, L the length of the longest, C channels.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ratoon.backends.torch.sight import on_device
from ratoon.backends.torch.tree import ROOT, Nodes, PrefixTree

State = dict[str, Tensor]
"""What each of a model's recurrences holds after some token, by its name."""


class Recurrence(NamedTuple):
    """A part of a layer that reads its tokens in order."""

    name: str
    shape: tuple[int, ...]
    """The shape of its state, which is float32 and begins at zero."""
    advance: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    """Maps states (R, *shape), padded inputs (R, L, C) and lengths (R) to outputs and states."""


class Scan(Protocol):
    """Decides which state each token of one forward pass continues."""

    def __call__(self, recurrence: Recurrence, inputs: Tensor) -> Tensor:
        """Map float32 inputs (Q, C) to the recurrence's outputs."""


class _Batch(NamedTuple):
    """Runs that advance together."""

    parents: list[int]
    lasts: list[int]
    lengths: Tensor
    width: int


class _Plan(NamedTuple):
    batches: list[_Batch]
    gather: Tensor
    """The token at each place of the padded batches."""
    scatter: Tensor
    """The place of each token."""


@dataclass
class TreeScan:
    """A scan in which each of the given tree nodes continues its parent's state.

    The nodes are cut into runs without forks. Runs that lie equally many runs deep, and are of
    about one length, advance as a batch.
    """

    tree: PrefixTree
    nodes: Nodes
    """The nodes that this forward pass computes, in ascending order."""
    states: dict[int, State]
    """By node. It has the state after each parent outside the pass, and gains those of ``keep``."""
    keep: Nodes
    _planned: _Plan | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.states.update({node: {} for node in self.keep.tolist()})

    def __call__(self, recurrence: Recurrence, inputs: Tensor) -> Tensor:
        batches, gather, scatter = self._planned = self._planned or self._plan(inputs.device)
        after, outputs = {ROOT: inputs.new_zeros(recurrence.shape)}, []
        padded = inputs.index_select(0, gather).split([b.width * len(b.lasts) for b in batches])
        for batch, runs in zip(batches, padded, strict=True):
            before = [
                after[node] if node in after else self.states[node][recurrence.name]
                for node in batch.parents
            ]
            output, states = recurrence.advance(
                torch.stack(before), runs.unflatten(0, (-1, batch.width)), batch.lengths
            )
            outputs.append(output.flatten(0, 1))
            after.update(zip(batch.lasts, states.unbind(), strict=True))
        for node in self.keep.tolist():
            # A view would keep the states of its whole batch alive.
            self.states[node][recurrence.name] = after[node].clone()
        return torch.cat(outputs).index_select(0, scatter)

    def _plan(self, device: torch.device) -> _Plan:
        nodes, parents = self.nodes.tolist(), self.tree.parents[self.nodes]
        jumps = parents[1:] != self.nodes[:-1]
        stops = np.isin(self.nodes[:-1], np.union1d(self.keep, parents[1:][jumps]))
        depths: dict[int, int] = {}
        alike: dict[tuple[int, int], list[Nodes]] = defaultdict(list)
        for run in np.split(np.arange(len(nodes)), np.flatnonzero(jumps | stops) + 1):
            depth = depths[nodes[run[-1]]] = depths.get(int(parents[run[0]]), 0) + 1
            alike[depth, (len(run) - 1).bit_length()].append(run)

        tensor = partial(on_device, device=device)
        batches, places = [], []
        for key in sorted(alike):
            firsts, lasts = np.array([(run[0], run[-1]) for run in alike[key]]).T
            lengths = lasts - firsts + 1
            width = int(lengths.max())
            places.append(np.minimum(firsts[:, None] + np.arange(width), lasts[:, None]).ravel())
            ends = self.nodes[lasts].tolist()
            batches.append(_Batch(parents[firsts].tolist(), ends, tensor(lengths), width))
        gather = np.concatenate(places)
        # The padding repeats a run's last token, so each token's own place is its first.
        return _Plan(batches, tensor(gather), tensor(np.unique(gather, return_index=True)[1]))


@dataclass(frozen=True)
class Reading:
    """The work of bringing some nodes of a tree up to date, in one forward pass or several."""

    tree: PrefixTree
    nodes: Nodes
    """What must be computed, in ascending order."""
    keep: Nodes
    states: dict[int, State]
    """By node: the cached states, and those of ``keep`` once they are computed."""

    def scan(self, nodes: Nodes) -> TreeScan:
        """The scan of the next pass. A later pass may continue from its last node."""
        keep = np.union1d(np.intersect1d(self.keep, nodes), nodes[-1:])
        return TreeScan(self.tree, nodes, self.states, keep)


class StateCache:
    """The states after a few of a KV cache's slots: where sequences fork, and where they end.

    A sequence resumes from the last state on its path, and recomputes the tokens since then. The
    state at an end moves on with its sequence. Otherwise the least recently used one is evicted.
    """

    def __init__(self, tokens: int, state_tokens: int) -> None:
        """A state counts as ``state_tokens`` of the budget, which is 0 if the model has none."""
        self.capacity = max(tokens // state_tokens, 1) if state_tokens else 0
        self._states: dict[int, State] = {}
        """By slot, from the least recently used."""
        self._ends: set[int] = set()

    def __contains__(self, slot: int) -> bool:
        return slot in self._states

    @contextmanager
    def reading(self, tree: PrefixTree, slots: Nodes, needed: Nodes) -> Iterator[Reading]:
        """Plan to compute the ``needed`` nodes, and cache the states unless the block raises."""
        if not self.capacity:
            yield Reading(tree, needed, needed[:0], defaultdict(dict))
            return
        cached = np.isin(slots, list(self._states))
        entries = np.setdiff1d(tree.parents[needed], np.append(needed, ROOT))
        nodes = needed
        for entry in entries[~cached[entries]]:
            path = np.append(tree.ancestors(entry), entry)
            nodes = np.union1d(nodes, path[path > path[cached[path]].max(initial=ROOT)])
        parents, children = np.unique(tree.parents[nodes], return_counts=True)
        # An entry is where a sequence leaves what was read before, as the next one may do too.
        forks = np.intersect1d(np.union1d(entries, parents[children > 1]), nodes)
        ends = np.setdiff1d([path[-1] for path in tree.paths], forks)
        states = {node: self._states[slots[node]] for node in np.flatnonzero(cached).tolist()}

        yield Reading(tree, nodes, np.union1d(forks, ends), states)

        for slot in self._ends.intersection(slots[parents[parents != ROOT]].tolist()):
            self.discard(slot)
        for node in np.flatnonzero(cached)[::-1]:
            if (slot := int(slots[node])) in self:
                self._states[slot] = self._states.pop(slot)
        for node in forks[::-1].tolist():
            self.put(int(slots[node]), states[node], end=False)
        for node in ends.tolist():
            self.put(int(slots[node]), states[node], end=True)

    def put(self, slot: int, state: State, *, end: bool) -> None:
        """Cache the state after a slot. A slot that has been a fork stays one."""
        end = end and (slot in self._ends or slot not in self)
        self.discard(slot)
        self._states[slot] = state
        if end:
            self._ends.add(slot)
        if len(self._states) > self.capacity:
            self.discard(next(iter(self._states)))

    def discard(self, slot: int) -> None:
        self._states.pop(slot, None)
        self._ends.discard(slot)

    def renumber(self, moves: Mapping[int, int]) -> None:
        """Follow the slots that move to new numbers, and drop the states of all others."""
        self._states = {moves[slot]: s for slot, s in self._states.items() if slot in moves}
        self._ends = {moves[slot] for slot in self._ends if slot in moves}
