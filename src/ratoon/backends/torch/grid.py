"""Attention for a decoding step on a CPU, which reads keys and values where they lie.

Blocks with masks would copy every key at every step. But a decoder's prompts are evenly spaced in
memory, and so are its answers, so each kind is one batch for torch's kernel.

Shapes: R rows, H key-value heads, G query heads for each of them, D head size.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ratoon.backends.torch.tree import Nodes

HIDDEN = -1e30
"""Added to a masked score. It is finite, because a row may see no key of a part."""


class Part(NamedTuple):
    """One piece of each row's sequence. Piece ``i`` begins at the slot ``start + i * spacing``."""

    start: int
    spacing: int
    pieces: Nodes
    """Each row's piece. Rows with the same one are neighbours."""
    lengths: Nodes
    """How many keys each row has in it."""

    @property
    def starts(self) -> Nodes:
        return self.start + self.pieces * self.spacing


class _Batch(NamedTuple):
    part: Part
    width: int
    pieces: slice | Tensor
    rows: Tensor
    """(pieces, most rows of a piece): the row in each cell. Spare cells repeat row 0."""
    cells: tuple[Tensor, slice, Tensor]
    """Indexes (pieces, H, most rows of a piece) by row."""
    mask: Tensor | None


@dataclass
class Grid:
    """Attends to each part of the rows' sequences, and weights the results by their log-sums."""

    parts: Sequence[Part]
    _plans: dict[int, list[_Batch]] = field(default_factory=dict, init=False)

    def __call__(self, query: Tensor, kv: Tensor, scale: float, window: int) -> Tensor:
        """Map queries (R, H * G, D) and all the keys and values to (R, H * G, D)."""
        grouped = query.unflatten(1, (kv.shape[2], -1))
        if window not in self._plans:
            self._plans[window] = self._plan(window, grouped.shape[2])
        outputs, log_sums = [], []
        for part, width, pieces, rows, cells, mask in self._plans[window]:
            held = kv[part.start :].unfold(0, width, part.spacing).movedim(-1, 1)[pieces]
            queries = grouped[rows].transpose(1, 2)
            output, log_sum = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                queries.flatten(2, 3), *held.permute(2, 0, 3, 1, 4), attn_mask=mask, scale=scale
            )
            outputs.append(output.unflatten(2, queries.shape[2:4])[cells])
            log_sums.append(log_sum.unflatten(2, queries.shape[2:4])[cells])
        weights = torch.stack(log_sums).softmax(0)[..., None]
        return (torch.stack(outputs) * weights).sum(0).flatten(1, 2).to(query.dtype)

    def _plan(self, window: int, group: int) -> list[_Batch]:
        batches, later = [], np.sum([part.lengths for part in self.parts], axis=0)
        for part in self.parts:
            later = later - part.lengths
            if part.lengths.any():
                hidden = part.lengths + later - window if window else np.zeros_like(later)
                batches.append(_batch(part, hidden, group))
        return batches


def _batch(part: Part, hidden: Nodes, group: int) -> _Batch:
    """A batch of the part's pieces, in which a row does not see its first ``hidden`` keys."""
    used, firsts, places = np.unique(part.pieces, return_index=True, return_inverse=True)
    seats = np.arange(len(places)) - firsts[places]
    pieces: slice | Tensor = torch.from_numpy(used)
    # Pieces whose answers have ended are computed too, until it is cheaper to copy the others.
    if used[-1] - used[0] < 2 * len(used):
        pieces, places = slice(used[0], used[-1] + 1), part.pieces - used[0]
    rows = np.zeros((places.max() + 1, seats.max() + 1), np.int64)
    rows[places, seats] = np.arange(len(places))
    keys, mask = np.arange(part.lengths.max()), None
    if hidden.max() > 0 or part.lengths.min() < len(keys):
        by_query = rows.repeat(group, axis=1)[:, None, :, None]
        sees = (hidden[by_query] <= keys) & (keys < part.lengths[by_query])
        mask = torch.where(torch.from_numpy(sees), 0.0, HIDDEN)
    cells = torch.from_numpy(places), slice(None), torch.from_numpy(seats)
    return _Batch(part, len(keys), pieces, torch.from_numpy(rows), cells, mask)
