"""The keys and values that answers are decoded against.

Shapes: P prompts, M members (the answers to one prompt), H key-value heads, G query heads for
each of them, D head size. Member ``m`` of the ``p``-th prompt held has the slot ``p * M + m``.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ratoon.backends.torch.attention import KeysValues
from ratoon.backends.torch.tree import Nodes


class _Layer(NamedTuple):
    shared: Tensor
    """(2, H, 1, length, D): the prefix of all prompts."""
    prompts: Tensor
    """(2, H, P, length, D): the rest of each prompt, padded."""
    answers: Tensor
    """(2, H, P * M, max_tokens, D): what each member has drawn."""


class DecodeCache:
    """Holds a common prefix once, and each prompt once however many answers it has.

    It is allocated up front, and is the `Attention` of each decoding step. It works in float32,
    as the update's fused attention does: bfloat16 scores would part the sampler from the trainer.
    """

    def __init__(
        self, nodes: KeysValues, paths: Sequence[Nodes], members: int, max_tokens: int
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
            for layer, kv in nodes.items()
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
            rows: For each row of the pass, the (prompt, member) pairs that it stands for.
            width: How many tokens of each answer are attended to, drawn yet or not.
        """
        writes = [(self._slot(*pair), row) for row, pairs in enumerate(rows) for pair in pairs]
        self._writes = torch.tensor(writes, device=self._device).unbind(1)
        self._reads = torch.tensor([self._slot(*pairs[0]) for pairs in rows], device=self._device)
        self._width = width

    def advance(self) -> None:
        """Go on to the answers' next token."""
        self._newest += 1

    def begin(self) -> Tensor:
        """Begin a forward pass, and return its rows' positions."""
        self._masks: dict[int, Tensor] = {}
        return self._lengths[self._reads] + self._newest

    def __call__(self, layer: int, query: Tensor, kv: Tensor, scale: float, window: int) -> Tensor:
        with torch.autocast(self._device.type, enabled=False):
            output = self._attend(self._layers[layer], query.float() * scale, kv.float(), window)
        return output.to(query.dtype)

    def _attend(self, held: _Layer, query: Tensor, kv: Tensor, window: int) -> Tensor:
        slots, rows = self._writes
        held.answers[:, :, slots, self._newest] = kv.index_select(2, rows)
        parts = held.shared, held.prompts, held.answers[:, :, :, : self._width]

        heads, group, _, size = query.shape
        shape = heads, len(self._lengths), group
        queries = query.new_zeros(*shape, size).index_copy_(1, self._reads, query.movedim(2, 1))

        def multiply(by_slot: Tensor, matrices: Tensor) -> Tensor:
            """All the slots that share a matrix meet it in one product."""
            stacked: Tensor = by_slot.unflatten(1, (matrices.shape[1], -1)).flatten(2, 3)
            return (stacked @ matrices).view(*shape, matrices.shape[3])

        scores = [multiply(queries, part[0].mT) for part in parts]
        weights = torch.cat(scores, dim=-1).add_(self._mask(window)).softmax(-1)
        by_part = weights.split([part.shape[3] for part in parts], dim=-1)
        first, second, third = map(multiply, by_part, (part[1] for part in parts))
        return first.add_(second).add_(third).index_select(1, self._reads).movedim(1, 2)

    def _mask(self, window: int) -> Tensor:
        """(slots, 1, keys), additive: hides padding, the undrawn and what has left the window."""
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

    def answers(self, places: Sequence[tuple[int, int, int]]) -> Iterator[tuple[int, Tensor]]:
        """Each layer, with its keys and values of these (prompt, member, index) answer tokens."""
        wanted = [(self._slot(prompt, member), index) for prompt, member, index in places]
        slots, indices = torch.tensor(wanted, device=self._device).unbind(1)
        for layer, held in self._layers.items():
            yield layer, held.answers[:, :, slots, indices]

    def release(self, finished: set[int]) -> None:
        """Drop these prompts and their answers."""
        staying = [prompt for prompt in self._held if prompt not in finished]
        places = [self._held[prompt] for prompt in staying]
        slots = [self._slot(prompt, m) for prompt in staying for m in range(self._members)]
        self._held = {prompt: place for place, prompt in enumerate(staying)}
        self._lengths = self._lengths[slots]
        for layer, (shared, prompts, answers) in self._layers.items():
            self._layers[layer] = _Layer(shared, prompts[:, :, places], answers[:, :, slots])

    def _slot(self, prompt: int, member: int) -> int:
        return self._held[prompt] * self._members + member
