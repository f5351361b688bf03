"""Scoring the answers to a prompt in one pass, in which that prompt is computed once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import mlx.core as mx
import numpy as np
from mlx_lm.models.base import create_causal_mask

from ratoon.backends.mlx.loading import Model
from ratoon.core.backend import Allowed, Continuation, Logprobs

Item = TypeVar("Item", bound=Continuation)

IMPOSSIBLE = -1e30
"""The logit of a token that is not allowed. Unlike infinity, it leaves the entropy a number."""


@dataclass(frozen=True)
class Pack(Generic[Item]):
    """Answers to one prompt, each under its index in the whole batch."""

    items: dict[int, Item]
    shares_prompt: bool

    def table(self, rows: Iterable[Sequence[float]], dtype: mx.Dtype = mx.float32) -> mx.array:
        """A row for each answer, padded with zeros to the longest."""
        width = max(len(item.tokens) for item in self.items.values())
        return mx.array([[*row, *[0] * (width - len(row))] for row in rows], dtype)

    def read(self, model: Model, temperature: float) -> tuple[mx.array, mx.array]:
        """The log-probabilities of the whole vocabulary in each place, and of the tokens there."""
        items = list(self.items.values())
        *before, last = items[0].prompt
        caches = [_PromptCache() for _ in model.layers]
        if before:  # MLX is lazy, so the logits of this call are never computed
            model(mx.array([before] * (1 if self.shares_prompt else len(items))), cache=caches)
        inputs = self.table(((last, *item.tokens[:-1]) for item in items), mx.int32)
        logits = model(inputs, cache=caches).astype(mx.float32) / temperature
        if any(item.allowed for item in items):
            width = inputs.shape[1]
            places = [[*(item.allowed or ()), *[None] * width][:width] for item in items]
            logits = mx.stack([restrict(logits[row], sets) for row, sets in enumerate(places)])
        vocabulary = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
        tokens = self.table((item.tokens for item in items), mx.int32)
        return vocabulary, mx.take_along_axis(vocabulary, tokens[..., None], axis=-1)[..., 0]

    def unpadded(self, logprobs: mx.array) -> dict[int, Logprobs]:
        """A `table` by index, without its padding."""
        rows = zip(self.items.items(), np.array(logprobs).tolist(), strict=True)
        return {index: tuple(row[: len(item.tokens)]) for (index, item), row in rows}


def packs(items: Sequence[Item], budget: int, share: bool) -> Iterator[Pack[Item]]:
    """Each prompt's answers, in as few packs as ``budget`` tokens beside that prompt allow."""
    by_prompt = defaultdict(list)
    for index, item in enumerate(items):
        by_prompt[item.prompt].append((index, item))
    for prompt, members in by_prompt.items():
        width = max(len(item.tokens) for _, item in members) + (0 if share else len(prompt))
        size = max(1, budget // width)
        for start in range(0, len(members), size):
            yield Pack(dict(members[start : start + size]), share)


def restrict(logits: mx.array, allowed: Sequence[Allowed | None]) -> mx.array:
    """Leave each row of logits only its allowed tokens, or all if it has no such list."""
    mask = np.zeros(logits.shape, dtype=bool)
    for row, tokens in zip(mask, allowed, strict=True):
        row[slice(None) if tokens is None else np.asarray(tokens)] = True
    return mx.where(mx.array(mask), logits, IMPOSSIBLE)


class _PromptCache:
    """A layer's cache that keeps the prompt in the graph, so that every answer's gradient
    reaches it. mlx-lm's own caches write in place and hold a copy for each row."""

    def __init__(self) -> None:
        self.offset = 0
        self._prompt: tuple[mx.array, mx.array] | None = None

    def make_mask(self, length: int, window_size: int | None = None, **_: Any) -> Any:
        return create_causal_mask(length, self.offset, window_size)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, ...]:
        if self._prompt is None:
            self._prompt, self.offset = (keys, values), keys.shape[2]
            return self._prompt
        return tuple(
            mx.concatenate([mx.broadcast_to(old, (new.shape[0], *old.shape[1:])), new], axis=2)
            for old, new in zip(self._prompt, (keys, values), strict=True)
        )
