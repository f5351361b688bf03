"""Which keys the queries of a forward pass see, told without a mask."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from ratoon.backends.torch.tree import Nodes, PrefixTree


@dataclass(frozen=True)
class Sight:
    """Queries come in a tree's depth-first order, so those that see a key are consecutive.

    Each key is listed after the keys before it in its sequence, and some query sees it.
    """

    positions: Nodes
    """Each query's position in its sequence."""
    slots: Nodes
    """Where each key is, among the keys and values that attention is given."""
    key_positions: Nodes
    first: Nodes
    stop: Nodes
    """The queries ``first[k]:stop[k]`` see key ``k``, unless a sliding window hides it."""

    @classmethod
    def of(cls, tree: PrefixTree, nodes: Nodes, slots: Nodes) -> Self:
        """These ascending nodes see themselves and their ancestors. ``slots`` is by node."""
        keys = tree.lineage(nodes)
        first, stop = np.searchsorted(nodes, keys), np.searchsorted(nodes, tree.ends[keys])
        return cls(tree.positions[nodes], slots[keys], tree.positions[keys], first, stop)

    @cached_property
    def own(self) -> Nodes:
        """Each query's own key."""
        keys = np.flatnonzero(self.key_positions == self.positions[self.first])
        return keys[np.argsort(self.first[keys])]

    @cached_property
    def runs(self) -> Nodes:
        """Where each run of queries begins, and the last ends. In a run, each is an only child."""
        breaks = np.diff(self.stop[self.own]) | (np.diff(self.positions) - 1)
        return np.concatenate([[0], np.flatnonzero(breaks) + 1, [len(self.positions)]])

    def after(self, parents: Nodes, slots: Nodes) -> Self:
        """The next decoding step. Query ``i`` continues query ``parents[i]``, in ``slots[i]``.

        ``parents`` ascends. It repeats a query whose answers part, and leaves out one that ended.
        """
        own, positions = np.arange(len(parents)), self.positions[parents] + 1
        first, stop = self.first, self.stop
        seen: slice | NDArray[np.bool] = slice(None)
        if not np.array_equal(parents, np.arange(len(self.positions))):
            moved = np.searchsorted(parents, np.arange(len(self.positions) + 1))
            first, stop = moved[first], moved[stop]
            seen = first < stop
        return type(self)(
            positions,
            np.concatenate([self.slots[seen], slots]),
            np.concatenate([self.key_positions[seen], positions]),
            np.concatenate([first[seen], own]),
            np.concatenate([stop[seen], own + 1]),
        )


def on_device(values: Nodes | NDArray[np.bool], device: torch.device) -> torch.Tensor:
    """These numbers as a tensor, without waiting for the device's earlier work."""
    return torch.from_numpy(values).to(device, non_blocking=True)
