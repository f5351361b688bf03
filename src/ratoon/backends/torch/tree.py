"""Token sequences merged by common prefix, and cut into forward passes."""

import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ratoon.core.backend import Tokens

Nodes = NDArray[np.int64]

ROOT = -1
"""The node, or the slot of a cache, before a sequence's first token."""
MOST_PIECES = 64
"""The most passes that an unbranched chain is cut into, since each adds a level of recursion."""


@dataclass(frozen=True)
class Pack:
    """The nodes ``start:stop``, which one forward pass computes.

    Either whole sibling subtrees, or a *trunk*: a chain, or a piece of one, whose descendants are
    too many for one pass, and follow in ``branches``.
    """

    start: int
    stop: int
    branches: tuple["Pack", ...] = ()


class PrefixTree:
    """A node for each distinct prefix of the sequences, numbered depth first.

    In this order node ``j`` is ``i`` or an ancestor of ``i`` exactly when ``j <= i < ends[j]``,
    and a range of nodes needs nothing outside itself but the ancestors of its first node.

    Attributes:
        tokens: Each node's token.
        positions: Each node's depth, which is its position in its sequences.
        parents: The node before each, or `ROOT`.
        ends: The first node past each node's subtree.
        paths: For each sequence, in the order given, the node of each of its tokens.
    """

    def __init__(self, sequences: Sequence[Tokens] | Sequence["array[int]"]) -> None:
        order = sorted(range(len(sequences)), key=sequences.__getitem__)
        ranked = [sequences[index] for index in order]
        forks = [*map(common_prefix, [(), *ranked], ranked)]
        tokens = array("q")
        for sequence, fork in zip(ranked, forks, strict=True):
            tokens.extend(sequence[fork:])

        self.tokens = np.frombuffer(tokens, np.int64)
        self.positions = np.empty_like(self.tokens)
        self.parents = np.arange(ROOT, len(tokens) - 1)
        self.ends = np.full_like(self.tokens, len(tokens))
        numbers = np.arange(len(tokens))
        self.paths = [path := numbers[:0]] * len(order)
        start = 0
        for index, sequence, fork in zip(order, ranked, forks, strict=True):
            if (stop := start + len(sequence) - fork) > start:
                self.positions[start:stop] = numbers[fork : len(sequence)]
                self.parents[start] = path[fork - 1] if fork else ROOT
                self.ends[path[fork:]] = start
                path = np.concatenate([path[:fork], numbers[start:stop]])
            self.paths[index], start = path, stop

    def __len__(self) -> int:
        return len(self.tokens)

    def ancestors(self, node: int) -> Nodes:
        """The nodes above this one, from the root down."""
        return np.flatnonzero(self.ends[:node] > node)

    def lineage(self, nodes: Nodes) -> Nodes:
        """These ascending nodes and all their ancestors, in order."""
        above = self.ancestors(nodes[0])
        between = np.arange(nodes[0], nodes[-1] + 1)
        leads_to_one = nodes[np.searchsorted(nodes, between)] < self.ends[between]
        return np.concatenate([above, between[leads_to_one]])

    def packs(self, budget: int) -> tuple[Pack, ...]:
        """Cover every node once, in passes of at most ``budget`` nodes."""
        return _cut(self.ends, 0, len(self), budget)

    def passes(self, nodes: Nodes, budget: int) -> Iterator[Nodes]:
        """Split these ascending nodes into passes, as `packs` would for a tree of only them."""
        packs = _cut(np.searchsorted(nodes, self.ends[nodes]), 0, len(nodes), budget)
        return (nodes[pack.start : pack.stop] for pack in _in_order(packs))


def _cut(ends: Nodes, start: int, stop: int, budget: int) -> tuple[Pack, ...]:
    packs = []
    root = start
    while root < stop:
        end = int(ends[root])
        if end - start > budget and root > start:
            packs.append(Pack(start, root))
            start = root
        if end - root > budget:
            # The nodes of a chain all end together; the first child of a fork ends sooner.
            forks = np.flatnonzero(ends[root:end] != end)
            fork = root + int(forks[0]) if len(forks) else end
            branches = _cut(ends, fork, end, budget)
            size = max(budget, math.ceil((fork - root) / MOST_PIECES))
            for piece in reversed(range(root, fork, size)):
                branches = (Pack(piece, min(piece + size, fork), branches),)
            packs += branches
            start = end
        root = end
    if start < stop:
        packs.append(Pack(start, stop))
    return tuple(packs)


def _in_order(packs: Sequence[Pack]) -> Iterator[Pack]:
    for pack in packs:
        yield pack
        yield from _in_order(pack.branches)


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    """How many leading tokens two sequences of one type share."""
    least, most = 0, min(len(first), len(second))
    while least < most:
        middle = (least + most + 1) // 2
        if first[least:middle] == second[least:middle]:
            least = middle
        else:
            most = middle - 1
    return least
