"""Attention over a tree without masks, on a GPU's kernels for sequences of varying length.

Attention over all of a query's keys is the mean of its attention over parts of them, weighted by
each part's sum of exponentiated scores. The kernels return the logarithm of that sum. Given the
merged output and log-sum, the backward kernel gives each part's exact share of the gradient.

Shapes: H key-value heads, G query heads for each of them, D head size, Q queries, K keys.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ratoon.backends.torch.sight import Sight, on_device
from ratoon.backends.torch.tree import Nodes

FLASH_PRECISION = torch.bfloat16
QUERY_COST = 4
"""Repeating a query and merging its result costs about as much as copying this many keys."""


@cache
def capability(device: torch.device) -> int:
    """The major version of an NVIDIA GPU, or 0. AMD's kernels lay out their results otherwise."""
    nvidia = device.type == "cuda" and not torch.version.hip
    return torch.cuda.get_device_capability(device)[0] if nvidia else 0


def has_flash(kv: Tensor) -> bool:
    """Whether the flash kernels, forwards and backwards, take keys and values like these."""
    size = kv.shape[-1]
    return (
        capability(kv.device) >= 8
        and kv.dtype == FLASH_PRECISION
        and (size in range(8, 193, 8) or size == 256)
        and torch.backends.cuda.is_flash_attention_available()  # not in the builds for Windows
    )


def has_ranges(kv: Tensor) -> bool:
    """Whether `attend_ranges` has a kernel for keys and values like these."""
    efficient = capability(kv.device) > 0 and kv.dtype == torch.float32 and kv.shape[-1] % 8 == 0
    return efficient or has_flash(kv)


class Ranges(NamedTuple):
    """Queries ``queries[i]:queries[i + 1]`` see ``lengths[i]`` keys from ``starts[i]``. All int32.

    A range may have no queries, but it has a key. ``starts`` has an unused entry at its end.
    """

    queries: Tensor
    starts: Tensor
    lengths: Tensor
    most_queries: int


def attend_ranges(query: Tensor, kv: Tensor, ranges: Ranges, scale: float) -> tuple[Tensor, Tensor]:
    """The outputs (Q, H, D) and log-sums (Q, H) of queries (Q, H, D), with no copy of a key."""
    queries, starts, lengths, most = ranges
    keys, values = kv.unbind(1)
    if has_flash(kv):
        output, log_sums, *_ = torch.ops.aten._flash_attention_forward(
            *(query, keys, values, queries, starts, most, len(kv), 0.0, False, False),
            scale=scale,
            seqused_k=lengths,
        )
        return output, log_sums.T
    output, log_sums, *_ = torch.ops.aten._efficient_attention_forward(
        *(
            query[None],
            keys[None],
            values[None],
            None,
            queries,
            starts,
            most,
            len(kv),
            0.0,
            0,
            True,
        ),
        scale=scale,
        seqlen_k=lengths,
    )
    # This kernel pads its log-sums, as (ranges, H, most queries).
    rows = torch.arange(len(query), dtype=queries.dtype, device=query.device)
    within = torch.searchsorted(queries, rows, right=True) - 1
    return output[0], log_sums[within, :, rows - queries[within]]


def _merge(outputs: Tensor, log_sums: Tensor, owners: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The outputs and log-sums of ``count`` queries, from parts of which each has an owner."""
    peaks = log_sums.new_full((count, log_sums.shape[1]), -torch.inf)
    peaks.scatter_reduce_(0, owners[:, None].expand_as(log_sums), log_sums, "amax")
    weights = (log_sums - peaks[owners]).exp_()
    totals = torch.zeros_like(peaks).index_add_(0, owners, weights)
    shares = outputs * (weights / totals[owners])[..., None]
    merged = shares.new_zeros(count, *shares.shape[1:]).index_add_(0, owners, shares)
    return merged.to(outputs.dtype), totals.log_().add_(peaks)


class _Call(NamedTuple):
    """Sequences of queries and of keys, copied end to end for one call of the flash kernel."""

    queries: Tensor
    slots: Tensor
    shape: tuple[Tensor, Tensor, int, int, float, bool]
    """The kernels' arguments: where the sequences begin, the longest, no dropout, and causality."""

    @classmethod
    def of(
        cls, queries: Nodes, slots: Nodes, sizes: list[Nodes], causal: bool, device: torch.device
    ) -> "_Call":
        """``sizes`` has the number of queries in each sequence, and then that of keys."""
        of_queries, of_keys = (on_device(np.append(0, n.cumsum()), device).int() for n in sizes)
        # Told that no sequence has two queries, the kernel would take another path, for decoding.
        longest = max(int(sizes[0].max()), 2), int(sizes[1].max())
        shape = of_queries, of_keys, *longest, 0.0, causal
        return cls(on_device(queries, device), on_device(slots, device), shape)

    def inputs(self, query: Tensor, kv: Tensor) -> tuple[Tensor, ...]:
        return query.index_select(0, self.queries), *kv.index_select(0, self.slots).unbind(1)


class FlashChains:
    """Covers a tree with at most two calls, which all the layers of a forward pass share.

    A run of queries without a fork sees its own keys causally, and every chain of keys above it
    wholly. The first call has a sequence for each run: copies of the short chains above it, and
    then its own keys. The second has a sequence for each long chain, with all the queries below.
    """

    def __init__(self, sight: Sight, device: torch.device) -> None:
        runs, count = sight.runs, len(sight.positions)
        # The runs first:stop see a key wholly. That leaves out the run that it belongs to.
        first, stop = np.searchsorted(runs, sight.first), np.searchsorted(runs, sight.stop)
        first[sight.own] = np.searchsorted(runs, np.arange(count), side="right")
        _, chains, lengths = np.unique(
            first * len(runs) + stop, return_inverse=True, return_counts=True
        )
        long = lengths[chains] * (stop - first) > QUERY_COST * (runs[stop] - runs[first])

        short = np.flatnonzero(~long)
        keys = np.append(short.repeat((stop - first)[short]), sight.own)
        takers = np.append(_spans(first[short], stop[short]), first[sight.own] - 1)
        # The kernel aligns a sequence's last query with its last key, so own keys stay last.
        slots = sight.slots[keys[np.argsort(takers, kind="stable")]]
        sizes = [np.diff(runs), np.bincount(takers)]
        self._calls = [_Call.of(np.arange(count), slots, sizes, True, device)]

        if long.any():
            keys = np.flatnonzero(long)[np.argsort(chains[long], kind="stable")]
            _, heads, sizes[1] = np.unique(chains[keys], return_index=True, return_counts=True)
            begin, end = runs[first[keys[heads]]], runs[stop[keys[heads]]]
            sizes[0] = end - begin
            self._calls.append(
                _Call.of(_spans(begin, end), sight.slots[keys], sizes, False, device)
            )

    def __call__(self, query: Tensor, kv: Tensor, scale: float) -> Tensor:
        """Map queries (Q, H * G, D) and all the keys and values (K, 2, H, D) to (Q, H * G, D)."""
        output: Tensor = _Flash.apply(query, kv, self._calls, scale)
        return output


def _spans(starts: Nodes, stops: Nodes) -> Nodes:
    """All the ranges ``start:stop``, end to end."""
    sizes = stops - starts
    spans: Nodes = np.arange(sizes.sum()) + (stops - sizes.cumsum()).repeat(sizes)
    return spans


class _Flash(torch.autograd.Function):
    """Keeps only its inputs, its output and a log-sum for each query and head."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, kv: Tensor, calls: list[_Call], scale: float) -> Tensor:
        outputs, parts = [], []
        for call in calls:
            output, log_sums, *ctx.no_dropout, _ = torch.ops.aten._flash_attention_forward(
                *call.inputs(query, kv), *call.shape, False, scale=scale
            )
            outputs.append(output)
            parts.append(log_sums.T)
        output, log_sums = outputs[0], parts[0]
        if len(calls) > 1:
            owners = torch.cat([call.queries for call in calls])
            output, log_sums = _merge(torch.cat(outputs), torch.cat(parts), owners, len(query))
        ctx.save_for_backward(query, kv, output, log_sums)
        ctx.calls, ctx.scale = calls, scale
        return output  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        query, kv, output, log_sums = ctx.saved_tensors
        at_query, at_kv = (x.new_zeros(x.shape, dtype=torch.float32) for x in (query, kv))
        for call in ctx.calls:
            at_queries, *at_keys = torch.ops.aten._flash_attention_backward(
                gradient.index_select(0, call.queries),
                *call.inputs(query, kv),
                output.index_select(0, call.queries),
                log_sums.index_select(0, call.queries).T.contiguous(),
                *call.shape,
                *ctx.no_dropout,
                scale=ctx.scale,
            )
            at_query.index_add_(0, call.queries, at_queries.float())
            at_kv.index_add_(0, call.slots, torch.stack(at_keys, dim=1).float())
        return at_query.to(query.dtype), at_kv.to(kv.dtype), None, None
