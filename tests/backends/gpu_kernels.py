"""torch's attention operators for CUDA, written out for the CPU.

Each makes the checks of torch's C++, and returns the shapes of torch's own meta function.
"""

from contextlib import contextmanager
from itertools import pairwise

import torch

aten = torch.ops.aten


@contextmanager
def on_the_cpu():
    library = torch.library.Library("aten", "IMPL")
    for kernel in _flash_attention_forward, _flash_attention_backward, _efficient_attention_forward:
        library.impl(kernel.__name__, kernel, "CPU")
    yield
    library._destroy()


def _blank(operator, *arguments):
    """The operator's results on a GPU, full of NaN where they hold numbers."""
    results = operator(*(x.to("meta") if torch.is_tensor(x) else x for x in arguments))
    empty = [torch.empty_like(x, device="cpu") if torch.is_tensor(x) else x for x in results]
    return [x.fill_(torch.nan) if i < 2 else x for i, x in enumerate(empty)]


def _sequences(query, key, value, of_queries, of_keys, most_queries, most_keys, lengths=None):
    """The queries and the keys of each sequence, as slices."""
    assert query.dtype == key.dtype == value.dtype
    assert query.ndim == 3
    assert query.shape[1] % key.shape[1] == 0
    for x in query, key, value:
        assert x.stride(-1) == 1
        assert not any(n % 8 for n in (x.shape[-1], x.storage_offset(), *x.stride()[:-1]))
    lengths = of_keys.diff() if lengths is None else lengths
    for x in of_queries, of_keys, lengths:
        assert x.dtype == torch.int32
        assert x.is_contiguous()
    assert len(of_queries) == len(of_keys) == len(lengths) + 1 > 1
    assert (of_queries[0], of_queries[-1]) == (0, len(query))
    spans = zip(pairwise(of_queries.tolist()), of_keys.tolist(), lengths.tolist(), strict=False)
    for (first, stop), start, length in spans:
        assert 0 <= stop - first <= most_queries
        assert 0 < length <= min(most_keys, len(key) - start)
        if first < stop:
            yield slice(first, stop), slice(start, start + length)


def _by_head(query, *others):
    """In float32, as (query heads, tokens, D)."""
    repeated = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (query, *others))
    return [x.float().transpose(0, 1) for x in repeated]


def _scores(query, key, scale, causal):
    scores = scale * query @ key.mT
    later = torch.ones(scores.shape[1:], dtype=torch.bool).triu(key.shape[1] - query.shape[1] + 1)
    return scores.masked_fill(later & causal, -torch.inf)


def _attend(query, key, value, scale, causal):
    query, key, value = _by_head(query, key, value)
    with torch.autocast("cpu", enabled=False):
        scores = _scores(query, key, scale, causal)
        return (scores.softmax(-1) @ value).transpose(0, 1), scores.logsumexp(-1)


def _flash_attention_forward(*arguments, scale, seqused_k=None):
    query, key, value, *_, dropout, causal, debug = arguments
    assert (dropout, debug) == (0, False)
    assert arguments[5] > 1 or query.shape[1] == key.shape[1]  # or it rearranges the heads
    results = output, log_sums, *_ = _blank(aten._flash_attention_forward, *arguments)
    for rows, keys in _sequences(*arguments[:7], seqused_k):
        output[rows], log_sums[:, rows] = _attend(
            query[rows], key[keys], value[keys], scale, causal
        )
    return tuple(results)


def _flash_attention_backward(gradient, query, key, value, output, log_sums, *rest, scale):
    *shape, dropout, causal, _, _ = rest
    assert not dropout
    assert gradient.dtype == output.dtype == query.dtype
    assert log_sums.is_contiguous()
    assert (log_sums.shape, log_sums.dtype) == ((query.shape[1], len(query)), torch.float32)
    results = at_query, at_key, at_value = [
        torch.full_like(x, torch.nan) for x in (query, key, value)
    ]
    for rows, keys in _sequences(query, key, value, *shape):
        q, k, v, at, out = _by_head(
            query[rows], key[keys], value[keys], gradient[rows], output[rows]
        )
        with torch.autocast("cpu", enabled=False):
            weights = (_scores(q, k, scale, causal) - log_sums[:, rows, None]).exp()
            at_scores = scale * weights * (at @ v.mT - (at * out).sum(-1, keepdim=True))
            at_query[rows] = (at_scores @ k).transpose(0, 1)
            for total, by_head in (at_key, at_scores.mT @ q), (at_value, weights.mT @ at):
                total[keys] = by_head.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)
    return tuple(results)


def _efficient_attention_forward(*arguments, scale, seqlen_k):
    (query,), (key,), (value,), bias, *shape, dropout, mask_type, wants_log_sums = arguments
    assert (bias, dropout, mask_type, wants_log_sums) == (None, 0, 0, True)
    assert query.shape[1] == key.shape[1]
    results = output, log_sums, *_ = _blank(aten._efficient_attention_forward, *arguments)
    filled = shape[0].diff().nonzero().flatten().tolist()
    sequences = _sequences(query, key, value, *shape, seqlen_k)
    for index, (rows, keys) in zip(filled, sequences, strict=True):
        part = _attend(query[rows], key[keys], value[keys], scale, causal=False)
        output[0, rows], log_sums[index, :, : rows.stop - rows.start] = part
    return tuple(results)
