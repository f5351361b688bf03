"""Drawing answers on the tree engine, a token at a time, against cached keys and values.

Shapes: P prompts, M members (the answers to one prompt), H key-value heads, G query heads for
each of them, D head size. Member ``m`` of the ``p``-th prompt held has the slot ``p * M + m``.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property, partial
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from ratoon.backends.torch.attention import KeysValues, TreeAttention, hidden_states
from ratoon.backends.torch.engine import Branch
from ratoon.backends.torch.sight import Sight
from ratoon.backends.torch.states import Recurrence, State, StateCache
from ratoon.backends.torch.tree import ROOT, Nodes, PrefixTree
from ratoon.core.backend import Tokens

logger = logging.getLogger(__name__)

LEAST_TOKENS = 8
"""The lowest ``max_tokens`` that repays recording a CUDA graph, which runs the step twice."""

Step = Callable[[], Tensor]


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


class _Layer(NamedTuple):
    shared: Tensor
    """(2, H, 1, length, D): the prefix of all prompts."""
    prompts: Tensor
    """(2, H, P, length, D): the rest of each prompt, padded."""
    answers: Tensor
    """(2, H, P * M, max_tokens, D): what each member has drawn."""


class DecodeCache:
    """Holds a common prefix once, and each prompt once however many answers it has.

    It is allocated up front, and is the `Attention` of each decoding step. It uses float32, like
    the update's fused attention. In bfloat16, sampler and trainer would drift apart.

    In a hybrid model, each member begins with a copy of its prompt's state, which `scan` advances.

    Attributes:
        moving: For each row of the pass, 1 if it advances its state and 0 if it leaves it.
    """

    def __init__(
        self,
        nodes: KeysValues,
        paths: Sequence[Nodes],
        states: Sequence[State],
        members: int,
        max_tokens: int,
    ) -> None:
        """``paths`` says where each prompt's tokens are among the keys and values ``nodes``."""
        self._device = device = next(iter(nodes.values())).device
        lengths = [len(path) for path in paths]
        padded = np.stack([np.pad(path, (0, max(lengths) - len(path)), "edge") for path in paths])
        shared = int((padded == padded[0]).all(axis=0)[: min(lengths)].sum())
        index = torch.from_numpy(padded).to(device)

        self._layers = {
            layer: _Layer(
                shared=kv[:, :, index[:1, :shared]].float(),
                prompts=kv[:, :, index[:, shared:]].float(),
                answers=torch.zeros(
                    2, kv.shape[1], len(paths) * members, max_tokens, kv.shape[3], device=device
                ),
            )
            for layer, kv in ((layer, kv.movedim(0, 2)) for layer, kv in nodes.items())
        }
        self._states = {
            name: torch.stack([state[name] for state in states for _ in range(members)])
            for name in states[0]
        }
        self._members = members
        self._held = {prompt: prompt for prompt in range(len(paths))}
        """The place of each prompt that has not been released."""
        self._lengths = torch.tensor(lengths, device=device).repeat_interleave(members)
        self._longest = max(lengths)
        self._newest = torch.tensor([-1], device=device)
        """The index of the answers' last token. It is a tensor, which a CUDA graph reads anew."""

    def arrange(self, rows: Sequence[Sequence[tuple[int, int]]], width: int) -> None:
        """Set the shape of the steps to come.

        Args:
            rows: For each row of the pass, the (prompt, member) pairs that share it.
            width: How many tokens of each answer are attended to, drawn yet or not.
        """
        writes = [(self._slot(*pair), row) for row, pairs in enumerate(rows) for pair in pairs]
        self._writes = torch.tensor(writes, device=self._device).unbind(1)
        self._reads = torch.tensor([self._slot(*pairs[0]) for pairs in rows], device=self._device)
        self._width = width
        self.moving = torch.ones_like(self._reads)

    def advance(self) -> None:
        """Go on to the answers' next token."""
        self._newest += 1

    def begin(self) -> Tensor:
        """Begin a forward pass, and return its rows' positions."""
        self._masks: dict[int, Tensor] = {}
        return self._lengths[self._reads] + self._newest

    def __call__(self, layer: int, query: Tensor, kv: Tensor, scale: float, window: int) -> Tensor:
        with torch.autocast(self._device.type, enabled=False):
            grouped = (query.float() * scale).unflatten(1, (kv.shape[2], -1)).permute(1, 2, 0, 3)
            output = self._attend(self._layers[layer], grouped, kv.float().movedim(0, 2), window)
        return output.movedim(2, 0).flatten(1, 2).to(query.dtype)

    def _attend(self, held: _Layer, query: Tensor, kv: Tensor, window: int) -> Tensor:
        slots, rows = self._writes
        held.answers[:, :, slots, self._newest] = kv.index_select(2, rows)
        parts = held.shared, held.prompts, held.answers[:, :, :, : self._width]

        heads, group, _, size = query.shape
        shape = heads, len(self._lengths), group
        queries = query.new_zeros(*shape, size).index_copy_(1, self._reads, query.movedim(2, 1))

        def multiply(by_slot: Tensor, matrices: Tensor) -> Tensor:
            """Multiply each slot by its matrix, in one product for all slots that share it."""
            stacked: Tensor = by_slot.unflatten(1, (matrices.shape[1], -1)).flatten(2, 3)
            return (stacked @ matrices).view(*shape, matrices.shape[3])

        scores = [multiply(queries, part[0].mT) for part in parts]
        weights = torch.cat(scores, dim=-1).add_(self._mask(window)).softmax(-1)
        by_part = weights.split([part.shape[3] for part in parts], dim=-1)
        first, second, third = map(multiply, by_part, (part[1] for part in parts))
        return first.add_(second).add_(third).index_select(1, self._reads).movedim(1, 2)

    def _mask(self, window: int) -> Tensor:
        """Additive (slots, 1, keys) mask of padding, future tokens and keys outside the window."""
        if window not in self._masks:
            lengths = self._lengths[:, None]
            keys = torch.arange(self._longest + self._width, device=self._device)
            in_answer = keys >= self._longest
            positions = torch.where(in_answer, keys - self._longest + lengths, keys)
            age = lengths + self._newest - positions
            sees = (in_answer | (keys < lengths)) & (age >= 0)
            if window:
                sees &= age < window
            self._masks[window] = sees.float().log()[:, None]
        return self._masks[window]

    def scan(self, recurrence: Recurrence, inputs: Tensor) -> Tensor:
        """The `Scan` of each decoding step."""
        held, (slots, rows) = self._states[recurrence.name], self._writes
        before = held.index_select(0, self._reads)
        outputs, after = recurrence.advance(before, inputs[:, None], self.moving)
        held.index_copy_(0, slots, after if len(rows) == len(after) else after[rows])
        return outputs.squeeze(1)

    def state(self, prompt: int, member: int) -> State:
        """A copy of the state after this member's answer so far."""
        slot = self._slot(prompt, member)
        return {name: held[slot].clone() for name, held in self._states.items()}

    def answers(self, places: Sequence[tuple[int, int, int]]) -> Iterator[tuple[int, Tensor]]:
        """Each layer, with its keys and values of these (prompt, member, index) answer tokens."""
        wanted = [(self._slot(prompt, member), index) for prompt, member, index in places]
        slots, indices = torch.tensor(wanted, device=self._device).unbind(1)
        for layer, held in self._layers.items():
            yield layer, held.answers[:, :, slots, indices].movedim(2, 0)

    def _slot(self, prompt: int, member: int) -> int:
        return self._held[prompt] * self._members + member


class TreeDecoder:
    """Decodes one row for each distinct answer so far, and leaves the answers in the store.

    Its keys and values are the prompts' tree, and then a lane of slots for each member.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        store: PrefixStore,
        prompts: Prefill,
        members: int,
        max_tokens: int,
    ) -> None:
        self._model, self._store, self._prompts = model, store, prompts
        self._members, self._width = members, max_tokens - 1
        tree = prompts.tree
        self._last = last = np.array([path[-1] for path in tree.paths])
        lanes = np.arange(len(last) * members)
        self._starts = len(tree) + lanes * self._width
        self._rows = lanes // members
        """The row of each lane in the latest step that it had a part in."""
        self._answers: dict[int, Tokens] = {}
        """What each lane holds."""
        self._sight = Sight.of(tree, last, np.arange(len(tree)))
        self._layers: dict[int, Tensor] = {}
        self._states: State = {}
        if self._width:
            slots, size = self._tensor(prompts.slots), len(tree) + len(lanes) * self._width
            for layer, kv in store.layers.items():
                self._layers[layer] = kv.new_empty(size, *kv.shape[1:])
                torch.index_select(kv, 0, slots, out=self._layers[layer][: len(tree)])
            for name in prompts.states[0]:
                self._states[name] = torch.stack([prompts.states[p][name] for p in self._rows])

    def logits(self, branches: Sequence[Branch]) -> Tensor:
        hidden = self._step(branches) if branches[0].tokens else self._prompts.hidden
        logits: Tensor = self._model.get_output_embeddings()(hidden)
        return logits

    def finish(self) -> None:
        moves = {}
        for lane, tokens in sorted(self._answers.items()):
            state = {name: held[lane].clone() for name, held in self._states.items()}
            end = int(self._prompts.slots[self._last[lane // self._members]])
            new = self._store.append(end, tokens, state)
            moves.update({slot: self._starts[lane] + index for index, slot in new.items()})
        if moves:
            slots, held = self._tensor(np.array([list(moves), list(moves.values())]))
            while self._layers:
                layer, kv = self._layers.popitem()
                self._store.write(slots, layer, kv[held])

    def _step(self, branches: Sequence[Branch]) -> Tensor:
        pairs = [
            (b.prompt * self._members + m, row) for row, b in enumerate(branches) for m in b.members
        ]
        self._answers.update({lane: branches[row].tokens for lane, row in pairs})
        lanes, rows = np.array(pairs).T
        leads = np.array([b.prompt * self._members + b.members[0] for b in branches])
        newest = self._starts + len(branches[0].tokens) - 1
        self._sight = self._sight.after(self._rows[leads], newest[leads])
        self._rows[lanes] = rows
        slots, reads, writes, sources = map(self._tensor, (newest[lanes], leads, lanes, rows))

        def to_lanes(by_row: Tensor) -> Tensor:
            return by_row if len(rows) == len(leads) else by_row[sources]

        def join(layer: int, kv: Tensor) -> Tensor:
            return self._layers[layer].index_copy_(0, slots, to_lanes(kv))

        def scan(recurrence: Recurrence, inputs: Tensor) -> Tensor:
            held = self._states[recurrence.name]
            before = held.index_select(0, reads)
            outputs, after = recurrence.advance(before, inputs[:, None], torch.ones_like(reads))
            held.index_copy_(0, writes, to_lanes(after))
            return outputs.squeeze(1)

        tokens = self._tensor(np.array([branch.tokens[-1] for branch in branches]))
        positions, attention = self._tensor(self._sight.positions), TreeAttention(self._sight, join)
        return hidden_states(self._model, tokens, positions, attention, scan)

    def _tensor(self, values: Nodes) -> Tensor:
        return torch.as_tensor(values).to(self._model.device, non_blocking=True)


class GraphedDecoder:
    """Replays each step as a CUDA graph. Its shape is fixed, so finished answers keep a row."""

    def __init__(
        self,
        model: PreTrainedModel,
        store: PrefixStore,
        prompts: Prefill,
        members: int,
        max_tokens: int,
    ) -> None:
        self._model = model
        self._store = store
        self._hidden = prompts.hidden
        self._paths = paths = [prompts.slots[path] for path in prompts.tree.paths]
        self._members = members
        self._max_tokens = max_tokens
        self._cache = DecodeCache(store.layers, paths, prompts.states, members, max_tokens)
        self._answers: dict[int, dict[int, Tokens]] = {prompt: {} for prompt in range(len(paths))}
        """What the cache holds, by prompt and member."""

    def logits(self, branches: Sequence[Branch]) -> Tensor:
        hidden = self._hidden
        if branches[0].tokens:
            for branch in branches:
                self._answers[branch.prompt] |= dict.fromkeys(branch.members, branch.tokens)
            self._cache.advance()
            hidden = self._step(branches)
        logits: Tensor = self._model.get_output_embeddings()(hidden)
        return logits

    def finish(self) -> None:
        self._keep(set(self._answers))
        vars(self).pop("_recording", None)  # it may refer to this decoder, and keep the cache alive

    def _forward(self, tokens: Tensor) -> Tensor:
        return hidden_states(
            self._model, tokens, self._cache.begin(), self._cache, self._cache.scan
        )

    def _keep(self, prompts: set[int]) -> None:
        """Move the answers to these prompts to the store, as far as it has room."""
        places = {}
        for prompt in sorted(prompts):
            for member, tokens in self._answers.pop(prompt).items():
                state = self._cache.state(prompt, member)
                new = self._store.append(int(self._paths[prompt][-1]), tokens, state)
                places.update({slot: (prompt, member, index) for index, slot in new.items()})
        if places:
            slots = torch.tensor(list(places), device=self._model.device)
            for layer, kv in self._cache.answers(list(places.values())):
                self._store.write(slots, layer, kv)

    def _step(self, branches: Sequence[Branch]) -> Tensor:
        inputs, replay = self._recording
        tokens, moving = [0] * len(inputs), [0] * len(inputs)
        for branch in branches:
            for member in branch.members:
                slot = branch.prompt * self._members + member
                tokens[slot], moving[slot] = branch.tokens[-1], 1
        inputs.copy_(torch.tensor(tokens))
        self._cache.moving.copy_(torch.tensor(moving))
        return replay()[[b.prompt * self._members + b.members[0] for b in branches]]

    @cached_property
    def _recording(self) -> tuple[Tensor, Step]:
        rows = [[pair] for pair in product(range(len(self._paths)), range(self._members))]
        self._cache.arrange(rows, width=self._max_tokens)
        self._cache.moving.zero_()  # recording runs the step, which must leave the states alone
        inputs = torch.zeros(len(rows), dtype=torch.long, device=self._model.device)
        return inputs, record(partial(self._forward, inputs))


def record(step: Step) -> Step:
    """Record ``step`` as a CUDA graph. It is run twice, and its inputs must change in place."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    # A failed recording can spoil the device's state, so the warm-up looks for what would fail it.
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(side):
            step()
    except RuntimeError as error:
        if "synchroniz" not in str(error):
            raise
        _warn_once()
        return step
    finally:
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.current_stream().wait_stream(side)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
        output = step()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


@cache
def _warn_once() -> None:
    logger.warning("This model waits for the GPU within a step, so it decodes without CUDA graphs.")
