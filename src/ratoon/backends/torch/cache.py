"""The keys and values that answers are decoded against.

Shapes: P prompts, M members (the answers to one prompt), H key-value heads, G query heads for
each of them, D head size, R rows in the forward pass.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ratoon.backends.torch.attention import KeysValues
from ratoon.backends.torch.tree import Nodes


@dataclass(frozen=True)
class _Layer:
    shared: Tensor
    """(2, H, length, D): the prefix of all prompts."""
    prompts: Tensor
    """(2, P, H, length, D): the rest of each prompt, padded."""
    answers: Tensor
    """(2, P, H, M, max_tokens, D): what each member has drawn."""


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
                shared=kv[:, :, index[0, :shared]].float(),
                prompts=kv[:, :, index[:, shared:]].transpose(1, 2).float().contiguous(),
                answers=torch.zeros(
                    2, len(paths), kv.shape[1], members, max_tokens, kv.shape[3], device=device
                ),
            )
            for layer, kv in nodes.items()
        }
        self._held = list(range(len(paths)))
        self._lengths = torch.tensor(lengths, device=device)
        self._longest = max(lengths)
        self._drawn = 0

    def prepare(self, rows: Sequence[Sequence[tuple[int, int]]]) -> Tensor:
        """Begin the next step, and return its rows' positions.

        Args:
            rows: For each row of the pass, the (prompt, member) slots that it stands for.
        """
        place = {prompt: index for index, prompt in enumerate(self._held)}
        writes = [(place[p], m, row) for row, slots in enumerate(rows) for p, m in slots]
        reads = [(place[slots[0][0]], slots[0][1]) for slots in rows]
        self._writes = torch.tensor(writes, device=self._device).unbind(1)
        self._reads = torch.tensor(reads, device=self._device).unbind(1)
        self._masks: dict[int, Tensor] = {}
        self._drawn += 1
        return self._lengths[self._reads[0]] + self._drawn - 1

    def __call__(self, layer: int, query: Tensor, kv: Tensor, scale: float, window: int) -> Tensor:
        with torch.autocast(self._device.type, enabled=False):
            output = self._attend(self._layers[layer], query.float() * scale, kv.float(), window)
        return output.to(query.dtype)

    def _attend(self, held: _Layer, query: Tensor, kv: Tensor, window: int) -> Tensor:
        prompt, member, row = self._writes
        held.answers[:, prompt, :, member, self._drawn - 1] = kv.permute(2, 0, 1, 3)[row]
        shared, prompts, answers = held.shared, held.prompts, held.answers[..., : self._drawn, :]

        prompt, member = self._reads
        queries = query.new_zeros(*answers.shape[1:4], query.shape[1], query.shape[3])
        queries[prompt, :, member] = query.permute(2, 0, 1, 3)
        scores = [
            torch.einsum("phmgd,hkd->phmgk", queries, shared[0]),
            torch.einsum("phmgd,phkd->phmgk", queries, prompts[0]),
            queries @ answers[0].mT,
        ]
        weights = (torch.cat(scores, dim=-1) + self._mask(window)).softmax(-1)
        on_shared, on_prompts, on_answers = weights.split([s.shape[-1] for s in scores], dim=-1)
        output: Tensor = (
            on_answers @ answers[1]
            + torch.einsum("phmgk,phkd->phmgd", on_prompts, prompts[1])
            + torch.einsum("phmgk,hkd->phmgd", on_shared, shared[1])
        )
        return output[prompt, :, member].permute(1, 2, 0, 3)

    def _mask(self, window: int) -> Tensor:
        """(P, 1, 1, 1, keys), additive: hides padding, and what has left the window."""
        if window not in self._masks:
            lengths = self._lengths[:, None]
            keys = torch.arange(self._longest + self._drawn, device=self._device)
            in_answer = keys >= self._longest
            sees = in_answer | (keys < lengths)
            if window:
                positions = torch.where(in_answer, keys - self._longest + lengths, keys)
                sees &= positions >= lengths + self._drawn - window
            self._masks[window] = torch.where(sees, 0.0, -torch.inf)[:, None, None, None]
        return self._masks[window]

    def answers(self, places: Sequence[tuple[int, int, int]]) -> Iterator[tuple[int, Tensor]]:
        """Each layer, with its keys and values of these (prompt, member, index) answer tokens."""
        row = {prompt: index for index, prompt in enumerate(self._held)}
        wanted = torch.tensor([(row[p], m, index) for p, m, index in places], device=self._device)
        prompt, member, index = wanted.unbind(1)
        for layer, held in self._layers.items():
            yield layer, held.answers[:, prompt, :, member, index].permute(1, 2, 0, 3)

    def release(self, finished: set[int]) -> None:
        """Drop these prompts and their answers."""
        keep = [index for index, prompt in enumerate(self._held) if prompt not in finished]
        self._held = [self._held[index] for index in keep]
        self._lengths = self._lengths[keep]
        for layer, held in self._layers.items():
            self._layers[layer] = _Layer(held.shared, held.prompts[:, keep], held.answers[:, keep])
