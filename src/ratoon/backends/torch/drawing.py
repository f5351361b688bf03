"""Drawing tokens from logits, in one way for a CPU and in another for a GPU."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ratoon.core.backend import Sampling

BLOCK = 256
"""How many tokens a CPU adds up at a time."""

_Drawn = tuple[list[int], list[float]]


def draw(
    logits: Tensor, rows: Sequence[int], uniforms: Sequence[float], samplings: Sequence[Sampling]
) -> _Drawn:
    """Sample a token from each of ``rows`` by inverse CDF.

    Args:
        logits: A row for each sequence. Several tokens may be drawn from one.
        rows: The row of each token to draw.
        uniforms: For each token to draw, a number from [0, 1).
        samplings: For each row of the logits, its temperature and top-p.

    Returns:
        The tokens and their log-probabilities, which are NaN where a row is not numbers.
    """
    temperatures = [sampling.temperature or 1.0 for sampling in samplings]
    scaled = logits.to(torch.float32, copy=True)
    if set(temperatures) != {1.0}:
        scaled /= _beside(scaled, temperatures, torch.float32)[:, None]
    probabilities = torch.softmax(scaled, -1, out=scaled)
    # Counting down from 1 keeps a share above 0, where impossible tokens lie.
    shares = [1 - uniform for uniform in uniforms]
    return (in_blocks if logits.is_cpu else at_once)(probabilities, rows, shares, samplings)


def at_once(
    probabilities: Tensor, rows: Sequence[int], shares: list[float], samplings: Sequence[Sampling]
) -> _Drawn:
    """The GPU's way: a few kernels over all rows, and one wait at the end."""
    if cuts := {row: s.top_p for row, s in enumerate(samplings) if s.temperature and s.top_p < 1}:
        cut = _beside(probabilities, list(cuts), torch.int64)
        ranked, order = probabilities[cut].sort(descending=True, stable=True)
        top_p = _beside(ranked, list(cuts.values()), torch.float32)[:, None]
        outside = ranked.cumsum(-1) - ranked >= top_p
        probabilities[cut[:, None], order] = ranked.masked_fill_(outside, 0)
    index = _beside(probabilities, rows, torch.int64)
    is_greedy = [not samplings[row].temperature for row in rows]
    tokens = probabilities.argmax(-1)[index]
    if not all(is_greedy):
        # A parallel running sum may rise by a rounding error at an impossible token.
        sums = probabilities.cumsum(-1).masked_fill_(probabilities == 0, 0)[index]
        targets = _beside(sums, shares, torch.float32)[:, None] * sums.amax(-1, keepdim=True)
        reached = (sums >= targets).max(-1).indices
        tokens = tokens.where(_beside(sums, is_greedy, torch.bool), reached)
    drawn, logprobs = torch.stack([tokens.double(), probabilities[index, tokens].log()]).cpu()
    return drawn.long().tolist(), logprobs.tolist()


def in_blocks(
    probabilities: Tensor, rows: Sequence[int], shares: list[float], samplings: Sequence[Sampling]
) -> _Drawn:
    """The CPU's way, which neither sorts a whole vocabulary nor takes its running sum.

    It finds a token's block by the blocks' sums, and then its place in that block.
    """
    weights, index = probabilities.numpy(), np.array(rows)
    size, likeliest = weights.shape[1], np.full(len(weights), -1)
    for row, sampling in enumerate(samplings):
        if not sampling.temperature:
            likeliest[row] = weights[row].argmax()
        elif sampling.top_p < 1:
            _cut(weights[row], sampling.top_p)
    tokens = likeliest[index]
    if len(open_ := np.flatnonzero(tokens < 0)):
        whole = size // BLOCK
        sums = probabilities[:, : whole * BLOCK].unflatten(1, (whole, BLOCK)).sum(-1).numpy()
        sums = np.column_stack([sums, weights[:, whole * BLOCK :].sum(-1)])
        blocks, within = _locate(sums[index[open_]], np.array(shares)[open_])
        block = np.zeros((len(open_), BLOCK), np.float32)
        for into, row, start in zip(block, index[open_], BLOCK * blocks, strict=True):
            into[: size - start] = weights[row, start : start + BLOCK]
        tokens[open_] = BLOCK * blocks + _locate(block, within)[0]
    return tokens.tolist(), np.log(weights[index, tokens]).tolist()


def _cut(row: NDArray[np.float32], top_p: float) -> None:
    """Zero all but the fewest likeliest tokens that reach ``top_p``. Of equals, the first stay."""
    # Those below this bound add up to less than the share that is cut.
    tokens = np.flatnonzero(row >= (1 - top_p) / (2 * len(row)))
    if len(tokens):  # or else the row is not numbers
        likely = row[tokens]
        ranked = np.sort(likely)[::-1]
        count = ranked[:-1].cumsum(dtype=np.float64).searchsorted(top_p) + 1
        least = ranked[count - 1]
        above = tokens[likely > least]
        kept = np.concatenate([above, tokens[likely == least][: count - len(above)]])
        staying = row[kept]
        row[:] = 0
        row[kept] = staying


def _locate(
    weights: NDArray[np.float32], shares: NDArray[np.float64]
) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """Which weight of each row holds that share of the row's sum, and at what share of its own."""
    sums, rows = weights.cumsum(-1, dtype=np.float64), np.arange(len(weights))
    targets = shares * sums[:, -1]
    places = (sums >= targets[:, None]).argmax(-1)
    before = np.where(places, sums[rows, places - 1], 0)
    return places, (targets - before) / (sums[rows, places] - before)


def _beside(other: Tensor, values: Sequence[float], dtype: torch.dtype) -> Tensor:
    """Send values to another tensor's device, without waiting for it."""
    return torch.tensor(values, dtype=dtype).to(other.device, non_blocking=True)
