"""Decoding on a GPU, where launching a step's kernels one by one takes longer than running them.

A CUDA graph replays kernels on fixed shapes and addresses. So the keys and values stay in one
place from wave to wave, the rows are padded to a power of two, and all else that varies is a
table of numbers on the device. Attention reads from that table which keys each row sees.

Shapes: R rows, H key-value heads, G query heads for each of them, D head size.
"""

import logging
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from ratoon.backends.torch.attention import hidden_states
from ratoon.backends.torch.decoding import LaneDecoder, Lanes, Prefill, PrefixStore
from ratoon.backends.torch.engine import Branch
from ratoon.backends.torch.flash import Ranges, attend_ranges
from ratoon.backends.torch.sight import on_device
from ratoon.backends.torch.tree import Nodes

logger = logging.getLogger(__name__)

LEAST_ROWS = 8
VERSIONS_KEPT = 2
"""How many versions of the weights keep their graphs."""
TILE = 128
"""The queries that the flash kernel takes at once. Longer ranges would only add idle blocks."""
PARTS = 3
"""A row sees the prefix of all prompts, the rest of its own prompt, and its answer."""

Step = Callable[[], Tensor]


class _Recording(NamedTuple):
    table: Tensor
    """A column for each row: its token, lane and new slot, and its parts' starts and lengths."""
    replay: Step


class Graphs:
    """An engine's recorded steps, and the memory that they read and write."""

    def __init__(self, model: PreTrainedModel, budget: int) -> None:
        self.model = model
        self._budget = budget
        self._lanes = Lanes()
        self._versions: dict[tuple[int, ...], tuple[list[Tensor], dict[int, _Recording]]] = {}
        """By where the weights lie, from the least recently used. It holds on to the parameters,
        so that those of a later adapter cannot pass for them."""

    def begin(self, store: PrefixStore, prompts: Prefill, slots: int, lanes: int) -> Lanes:
        """Choose the recordings for the model's present weights, and make room for a wave."""
        held = self._lanes
        if held.slots <= slots or held.count <= lanes:
            self._versions.clear()
            # The last slot and the last lane are for the rows that only pad a step.
            slots = max(slots, min(2 * slots, self._budget), held.slots - 1) + 1
            held.allocate(store, prompts, slots, max(_bucket(lanes) + 1, held.count))
        weights = [*self.model.parameters(), *self.model.buffers()]
        key = tuple(number for weight in weights for number in (id(weight), weight.data_ptr()))
        self._versions[key] = _, self._recordings = self._versions.pop(key, (weights, {}))
        if len(self._versions) > VERSIONS_KEPT:
            del self._versions[next(iter(self._versions))]
        return held

    def step(self, columns: Nodes) -> Tensor:
        """The hidden states of these columns of the table, valid until the next step."""
        rows = _bucket(columns.shape[1])
        idle = [
            0,
            self._lanes.count - 1,
            self._lanes.slots - 1,
            *[0] * PARTS,
            1,
            *[0] * (PARTS - 1),
        ]
        table = np.tile(np.array(idle)[:, None], rows)
        if rows not in self._recordings:
            # Recording runs the step, which on idle rows changes nothing.
            held = torch.tensor(table, device=self.model.device)
            step = partial(_forward, self.model, self._lanes, held)
            self._recordings[rows] = _Recording(held, record(step))
        table[:, : columns.shape[1]] = columns
        self._recordings[rows].table.copy_(torch.from_numpy(table))
        return self._recordings[rows].replay()


def _bucket(rows: int) -> int:
    return max(LEAST_ROWS, 1 << (rows - 1).bit_length())


class GraphedDecoder(LaneDecoder):
    """Has a row for each answer under way, and replays each step."""

    def __init__(
        self, graphs: Graphs, store: PrefixStore, prompts: Prefill, members: int, max_tokens: int
    ) -> None:
        self._graphs = graphs
        super().__init__(graphs.model, store, prompts, members, max_tokens)

    def _room(self, slots: int, lanes: int) -> Lanes:
        return self._graphs.begin(self._store, self._prompts, slots, lanes)

    def _step(self, branches: Sequence[Branch], lanes: Nodes, rows: Nodes) -> Tensor:
        tokens = np.array([branch.tokens[-1] for branch in branches])[rows]
        parts = self._parts(lanes, len(branches[0].tokens))
        starts, lengths = [part.starts for part in parts], [part.lengths for part in parts]
        newest = starts[-1] + lengths[-1] - 1
        hidden = self._graphs.step(np.stack([tokens, lanes, newest, *starts, *lengths]))
        return hidden[on_device(np.unique(rows, return_index=True)[1], hidden.device)]


def _forward(model: PreTrainedModel, held: Lanes, table: Tensor) -> Tensor:
    tokens, lanes, slots = table[:3]
    starts, lengths = table[3:].split(PARTS)
    plans: dict[int, tuple[Ranges, Tensor]] = {}

    def attention(layer: int, query: Tensor, kv: Tensor, scale: float, window: int) -> Tensor:
        grouped = query.unflatten(1, (kv.shape[2], -1)).transpose(1, 2)
        if window not in plans:
            plans[window] = _ranges(starts, lengths, window, grouped.shape[1])
        ranges, empty = plans[window]
        # The G heads that share a key count as queries, and each part has its own copy of them.
        repeated = grouped.expand(PARTS, *grouped.shape).contiguous()
        keys = held.layers[layer].index_copy_(0, slots, kv)
        outputs, log_sums = attend_ranges(repeated.flatten(0, 2), keys, ranges, scale)
        weights = log_sums.reshape(repeated.shape[:-1]).masked_fill(empty, -torch.inf).softmax(0)
        output = (outputs.view_as(repeated) * weights[..., None]).sum(0)
        return output.transpose(1, 2).flatten(1, 2).to(query.dtype)

    # Autocast's copies of the weights are freed after each call, so a graph must make its own.
    kind = table.device.type
    with torch.autocast(kind, enabled=torch.is_autocast_enabled(kind), cache_enabled=False):
        return hidden_states(
            model, tokens, lengths.sum(0) - 1, attention, partial(held.scan, lanes)
        )


def _ranges(starts: Tensor, lengths: Tensor, window: int, group: int) -> tuple[Ranges, Tensor]:
    """The ranges of keys of these (parts, R) parts, and as (parts, R, 1, 1) the empty parts.

    Of neighbouring rows that see the same range, the first takes all the queries, so that the
    kernel reads those keys once.
    """
    if window:
        later = lengths.sum(0) - lengths.cumsum(0)
        seen = lengths.minimum((window - later).clamp(min=0))
        starts, lengths = starts + lengths - seen, seen
    empty = lengths == 0
    starts, lengths = starts.masked_fill(empty, 0).flatten(), lengths.clamp(min=1).flatten()
    span, index = max(TILE // group, 1), torch.arange(len(starts) + 1, device=starts.device)
    joins = (starts == starts.roll(1)) & (lengths == lengths.roll(1)) & (index[:-1] % span > 0)
    leaders = torch.cat([index[:-1].masked_fill(joins, len(starts)), index[-1:]])
    queries = group * leaders.flip(0).cummin(0).values.flip(0)
    starts = torch.cat([starts, starts[-1:] + lengths[-1:]])
    return Ranges(queries.int(), starts.int(), lengths.int(), span * group), empty[..., None, None]


def record(step: Step) -> Step:
    """Record ``step`` as a CUDA graph. It is run first, and its inputs must change in place."""
    side = _side_stream()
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
def _side_stream() -> torch.cuda.Stream:
    """The one stream for all recordings, since cuBLAS keeps a workspace for each that it meets."""
    return torch.cuda.Stream()


@cache
def _warn_once() -> None:
    logger.warning("This model waits for the GPU within a step, so it decodes without CUDA graphs.")
