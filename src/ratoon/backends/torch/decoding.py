"""Drawing answers on the tree engine, a token at a time, against cached keys and values.

Shapes: H key-value heads, D head size.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from ratoon.backends.torch import kernels
from ratoon.backends.torch.attention import TreeAttention, hidden_states
from ratoon.backends.torch.engine import Branch
from ratoon.backends.torch.grid import Grid, Part
from ratoon.backends.torch.sight import Sight, on_device
from ratoon.backends.torch.states import Recurrence, State, StateCache
from ratoon.backends.torch.tree import ROOT, Nodes, PrefixTree
from ratoon.core.backend import Tokens


class PrefixStore:
    """A KV cache with one slot for each distinct prefix, for that prefix's last token.

    Attributes:
        layers: For each layer, the keys and values of the slots, as (capacity, 2, H, D).
        states: A hybrid model's recurrent states after some of the slots.
    """

    def __init__(self, budget: int, state_tokens: int) -> None:
        """It holds ``budget`` tokens at most, unless a single tree has more."""
        self.layers: dict[int, Tensor] = {}
        self.states = StateCache(budget, state_tokens)
        self._budget = budget
        self._slots: dict[tuple[int, int], int] = {}
        """Maps (the previous token's slot, token) to a slot."""

    def clear(self) -> None:
        self.layers, self._slots = {}, {}
        self.states.renumber({})

    def place(self, tree: PrefixTree) -> tuple[Nodes, Nodes]:
        """The slot of each node, and the nodes whose slots are new and must be written.

        If the budget would be exceeded, every slot that this tree does not use is evicted.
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
                self.layers[layer][slots[known]] = kv[before[known]]
            self.states.renumber(dict(np.stack([before, slots], axis=1)[known].tolist()))
        return slots, np.flatnonzero(~known)

    def append(self, slot: int, tokens: Iterable[int], state: State) -> dict[int, int]:
        """Add tokens after ``slot`` while there is room, and then the state after them all.

        Returns the new slots by token index.
        """
        new: dict[int, int] = {}
        for index, token in enumerate(tokens):
            if (slot, token) not in self._slots:
                if len(self._slots) >= self._budget:
                    return new
                new[index] = self._slots[slot, token] = len(self._slots)
            slot = self._slots[slot, token]
        self.states.put(slot, state, end=True)
        return new

    def write(self, slots: Tensor, layer: int, kv: Tensor) -> Tensor:
        """Fill these slots of a layer with (slots, 2, H, D), and return all of the layer."""
        held = self.layers.get(layer, kv[:0])
        if len(held) < len(self._slots):
            self.layers[layer] = self._blank(held)
            self.layers[layer][: len(held)] = held
        return self.layers[layer].index_copy_(0, slots, kv.to(held.dtype))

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
        return like.new_empty(capacity, *like.shape[1:])


class Prefill(NamedTuple):
    """Sequences that have been read into the store."""

    hidden: Tensor
    """The last hidden state of each."""
    tree: PrefixTree
    slots: Nodes
    """Where each node of the tree is in the store."""
    states: list[State]
    """The recurrent state after each, which is empty unless the model is a hybrid."""


class Lanes:
    """The memory that decoding works in. Each answer has a lane: its own slots, and its state.

    Attributes:
        layers: For each layer, the keys and values of the prompts and then of the lanes, as
            (slots, 2, H, D).
        states: A hybrid model's recurrent states, with a row for each of ``count`` lanes.
    """

    def __init__(self) -> None:
        self.slots = self.count = 0
        self.layers: dict[int, Tensor] = {}
        self.states: State = {}

    def allocate(self, store: PrefixStore, prompts: Prefill, slots: int, count: int) -> None:
        self.slots, self.count, self.layers, self.states = 0, 0, {}, {}  # the old memory goes first
        self.layers = {n: _blank_lanes(kv, slots) for n, kv in store.layers.items()}
        self.states = {name: s.new_zeros(count, *s.shape) for name, s in prompts.states[0].items()}
        self.slots, self.count = slots, count

    def scan(
        self, lanes: Tensor, recurrence: Recurrence, inputs: Tensor, copies: Tensor | None = None
    ) -> Tensor:
        """Advance the state in each row's lane. ``copies`` has more lanes, and their rows."""
        held = self.states[recurrence.name]
        before = held.index_select(0, lanes)
        outputs, after = recurrence.advance(before, inputs[:, None], torch.ones_like(lanes))
        held.index_copy_(0, lanes, after)
        if copies is not None:
            held.index_copy_(0, copies[0], after[copies[1]])
        return outputs.squeeze(1)


def _blank_lanes(like: Tensor, slots: int) -> Tensor:
    """torch's CPU kernel reads a head at a time, twice as fast if each head's keys lie together."""
    if like.is_cpu and not kernels.serve(like):
        return like.new_empty(*like.shape[1:3], slots, like.shape[3]).movedim(2, 0)
    return like.new_empty(slots, *like.shape[1:])


class LaneDecoder(ABC):
    """Copies the prompts out of the store as it begins, and the answers into it as it finishes.

    Its slots hold the prefix of all the prompts, then the rest of each prompt, padded to one
    length, and then the lanes. Member ``m`` of prompt ``p`` has the lane ``p * members + m``.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        store: PrefixStore,
        prompts: Prefill,
        members: int,
        max_tokens: int,
    ) -> None:
        self._model, self._store, self._prompts, self._members = model, store, prompts, members
        self._answers: dict[int, Tokens] = {}
        """What each lane holds."""
        paths = prompts.tree.paths
        self._shared = shared = int(np.isin(paths[0], paths[-1]).sum())
        self._rests = np.array([len(path) - shared for path in paths])
        padded = np.arange(shared, shared + self._rests.max())
        self._nodes = nodes = np.concatenate(
            [paths[0][:shared], *(path.take(padded, mode="clip") for path in paths)]
        )
        """The node of the prompts' tree in each slot before the lanes."""
        # An answer's last token is never read, so answers of one token need no memory at all.
        self._width, count = max_tokens - 1, len(paths) * members
        if not self._width:
            return
        self._lanes = self._room(len(nodes) + count * self._width, count)
        slots = on_device(prompts.slots[nodes], model.device)
        for layer, kv in store.layers.items():
            self._lanes.layers[layer][: len(nodes)] = kv.index_select(0, slots)
        for name, held in self._lanes.states.items():
            states = torch.stack([state[name] for state in prompts.states])
            held[:count].unflatten(0, (-1, members)).copy_(states[:, None])

    def logits(self, branches: Sequence[Branch]) -> Tensor:
        hidden = self._prompts.hidden
        if branches[0].tokens:
            rows = {
                branch.prompt * self._members + member: row
                for row, branch in enumerate(branches)
                for member in branch.members
            }
            self._answers.update({lane: branches[row].tokens for lane, row in rows.items()})
            hidden = self._step(branches, np.array([*rows]), np.array([*rows.values()]))
        logits: Tensor = self._model.get_output_embeddings()(hidden)
        return logits

    def finish(self) -> None:
        moves = {}
        for lane, tokens in sorted(self._answers.items()):
            state = {name: held[lane].clone() for name, held in self._lanes.states.items()}
            end = self._prompts.slots[self._prompts.tree.paths[lane // self._members][-1]]
            new = self._store.append(int(end), tokens, state)
            start = len(self._nodes) + lane * self._width
            moves.update({slot: start + index for index, slot in new.items()})
        if moves:
            slots, own = on_device(np.array([[*moves], [*moves.values()]]), self._model.device)
            for layer, kv in self._lanes.layers.items():
                self._store.write(slots, layer, kv[own])

    def _parts(self, lanes: Nodes, drawn: int) -> tuple[Part, Part, Part]:
        """Where the sequences of these lanes lie, once each has ``drawn`` tokens."""
        prompts, ones = lanes // self._members, np.ones_like(lanes)
        return (
            Part(0, self._shared, 0 * ones, self._shared * ones),
            Part(self._shared, int(self._rests.max()), prompts, self._rests[prompts]),
            Part(len(self._nodes), self._width, lanes, drawn * ones),
        )

    @abstractmethod
    def _room(self, slots: int, lanes: int) -> Lanes:
        """Memory with at least this many slots and lanes."""

    @abstractmethod
    def _step(self, branches: Sequence[Branch], lanes: Nodes, rows: Nodes) -> Tensor:
        """Add to each lane the last token of its row's branch. Returns a hidden state a branch."""


class TreeDecoder(LaneDecoder):
    """Has a row for each distinct answer so far, and launches each step's kernels anew."""

    def __init__(
        self,
        model: PreTrainedModel,
        store: PrefixStore,
        prompts: Prefill,
        members: int,
        max_tokens: int,
    ) -> None:
        super().__init__(model, store, prompts, members, max_tokens)
        tree, slots = prompts.tree, np.unique(self._nodes, return_index=True)[1]
        self._sight = Sight.of(tree, np.array([path[-1] for path in tree.paths]), slots)
        self._rows = np.arange(len(tree.paths)).repeat(members)
        """Each lane's row in the last step that it had a part in."""

    def _room(self, slots: int, lanes: int) -> Lanes:
        room = Lanes()
        room.allocate(self._store, self._prompts, slots, lanes)
        return room

    def _step(self, branches: Sequence[Branch], lanes: Nodes, rows: Nodes) -> Tensor:
        tensor = partial(on_device, device=self._model.device)
        leads, drawn = np.diff(rows, prepend=-1) > 0, len(branches[0].tokens)
        newest = len(self._nodes) + lanes * self._width + drawn - 1
        self._sight = sight = self._sight.after(self._rows[lanes[leads]], newest[leads])
        self._rows[lanes] = rows
        slots, sources = tensor(newest), tensor(rows)
        copies = None if leads.all() else tensor(np.stack([lanes[~leads], rows[~leads]]))

        def join(layer: int, kv: Tensor) -> Tensor:
            by_lane = kv if copies is None else kv[sources]
            return self._lanes.layers[layer].index_copy_(0, slots, by_lane)

        return hidden_states(
            self._model,
            tensor(np.array([branch.tokens[-1] for branch in branches])),
            tensor(sight.positions),
            TreeAttention(sight, join, Grid(self._parts(lanes[leads], drawn))),
            partial(self._lanes.scan, tensor(lanes[leads]), copies=copies),
        )
