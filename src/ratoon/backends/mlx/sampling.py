"""Drawing answers in batches, in which each distinct prompt is read once."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from mlx_lm.models.cache import BatchKVCache, KVCache

from ratoon.backends.answers import Answer
from ratoon.backends.mlx.loading import Model
from ratoon.backends.mlx.scoring import restrict
from ratoon.backends.torch.sampling import MAX_ANSWERS, draw
from ratoon.backends.torch.settings import TorchSettings
from ratoon.core.backend import Tokens


def write(model: Model, answers: Sequence[Answer], settings: TorchSettings) -> None:
    """Draw each answer to its end, as many at a time as the cache's budget allows."""
    read = partial(_read_prompt, model, settings.token_budget)
    for wave in _waves([a for a in answers if a.reach_choice()], settings.cache_tokens):
        prompts = map(cache(read) if settings.prefix_tree else read, (_before(a) for a in wave))
        _decode(model, wave, [BatchKVCache.merge(layer) for layer in zip(*prompts, strict=True)])


def _before(answer: Answer) -> Tokens:
    """All that precedes the token from which its first choice is made."""
    return (*answer.request.prompt, *answer.tokens)[:-1]


def _waves(answers: Sequence[Answer], budget: int) -> Iterator[list[Answer]]:
    wave: list[Answer] = []
    for answer in sorted(answers, key=lambda a: (len(a.request.prompt), a.request.prompt)):
        fitting = min(MAX_ANSWERS, budget // (len(answer.request.prompt) + answer.limit))
        if len(wave) >= max(fitting, 1):
            yield wave
            wave = []
        wave.append(answer)
    if wave:
        yield wave


def _read_prompt(model: Model, budget: int, tokens: Tokens) -> list[KVCache]:
    caches = [KVCache() for _ in model.layers]
    for start in range(0, len(tokens), budget):
        model(mx.array([tokens[start : start + budget]]), cache=caches)
        mx.eval([(layer.keys, layer.values) for layer in caches])
    return caches


def _decode(model: Model, live: list[Answer], caches: list[Any]) -> None:
    """Each pass feeds each row a token. A row chooses once it has been fed all that was forced."""
    fed = {answer: len(answer.tokens) - 1 for answer in live}
    while live:
        inputs = [[a.tokens[fed[a]] if fed[a] >= 0 else a.request.prompt[-1]] for a in live]
        logits = model(mx.array(inputs), cache=caches)[:, -1].astype(mx.float32)
        for answer in live:
            fed[answer] += 1
        if any(answer.allowed for answer in live):
            logits = restrict(logits, [a.allowed[-1] if a.allowed else None for a in live])
        rows = [row for row, answer in enumerate(live) if fed[answer] == len(answer.tokens)]
        if not rows:
            continue
        # With the torch backend's draw, a seed gives the same answer on both.
        uniforms = [live[row].randomness.random() for row in rows]
        drawn = draw(torch.from_numpy(np.array(logits)), rows, uniforms, live[0].sampling)
        ended = {
            row
            for row, token, logprob in zip(rows, *drawn, strict=True)
            if not (live[row].extend(token, logprob) and live[row].reach_choice())
        }
        kept = [row for row in range(len(live)) if row not in ended]
        live = [live[row] for row in kept]
        for layer in caches if kept and ended else ():
            layer.filter(mx.array(kept))
