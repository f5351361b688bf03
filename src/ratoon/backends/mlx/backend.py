"""The `Backend` protocol on MLX: its loss, its sampling and its steps."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from mlx.nn.utils import value_and_grad
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models.cache import BatchKVCache, KVCache

from ratoon.backends.answers import Answer, begin_answers
from ratoon.backends.memory import needing_memory
from ratoon.backends.mlx.model import Model, Pack, adapt, load_base, outline, packs, restrict
from ratoon.backends.torch.drawing import draw
from ratoon.backends.torch.learner import Learner
from ratoon.backends.torch.loading import TorchSettings, leaves_base_alone
from ratoon.backends.torch.loss import MAX_LOG_RATIO
from ratoon.backends.torch.sampling import MAX_ANSWERS
from ratoon.core.backend import (
    CURRENT,
    Completion,
    Continuation,
    Example,
    Logprobs,
    Request,
    Sampling,
    StepResult,
    Tokens,
    Update,
)
from ratoon.core.errors import ModelError


def pack_loss(model: Model, pack: Pack[Example], update: Update) -> tuple[mx.array, mx.array]:
    """The weighted sum of a pack's losses, and its tokens' log-probabilities."""
    examples = pack.items.values()

    def column(value: Callable[[Example], float]) -> mx.array:
        return mx.array([[float(value(example))] for example in examples])

    vocabulary, logprobs = pack.read(model, update.temperature)
    advantages = pack.table(e.advantages for e in examples)
    drift = logprobs - pack.table(e.sampled_logprobs or () for e in examples)
    ratio = mx.exp(mx.minimum(drift, MAX_LOG_RATIO))
    clipped = mx.clip(ratio, 1 - update.clip_eps, 1 + update.clip_eps_high)
    surrogate = mx.minimum(ratio * advantages, clipped * advantages)
    was_sampled = column(lambda e: e.sampled_logprobs is not None) > 0
    losses = -mx.where(was_sampled, surrogate, logprobs * advantages)

    if update.kl_weight:
        reference = pack.table(e.reference_logprobs or () for e in examples)
        gap = mx.minimum(reference - logprobs, MAX_LOG_RATIO)
        has_reference = column(lambda e: e.reference_logprobs is not None)
        losses += update.kl_weight * has_reference * (mx.exp(gap) - 1 - gap)
    if update.entropy_bonus:
        entropy = -(mx.exp(vocabulary) * vocabulary).sum(-1)
        losses -= update.entropy_bonus * column(lambda e: e.explores) * entropy

    return (pack.table(map(_weights, examples)) * losses).sum(), logprobs


def _weights(example: Example) -> list[float]:
    chosen = set(example.choice_places)
    return [example.weight * (place in chosen) for place in range(len(example.tokens))]


def write(model: Model, answers: Sequence[Answer], settings: TorchSettings) -> None:
    """Draw each answer to its end, as many at a time as the cache's budget allows."""
    read = partial(_read_prompt, model, settings.token_budget)
    for wave in _waves([a for a in answers if a.reach_choice()], settings.cache_tokens):
        prompts = map(
            cache(read) if settings.prefix_tree else read, (_prefill_tokens(a) for a in wave)
        )
        _decode(model, wave, [BatchKVCache.merge(layer) for layer in zip(*prompts, strict=True)])


def _prefill_tokens(answer: Answer) -> Tokens:
    """The tokens to prefill: all but the last, which is the first decoding step's input."""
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
    """Feed each row one token per pass. A row samples only once its forced tokens are all fed."""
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
        drawn = draw(torch.from_numpy(np.array(logits)), rows, uniforms, [a.sampling for a in live])
        ended = {
            row
            for row, token, logprob in zip(rows, *drawn, strict=True)
            if not (live[row].extend(token, logprob) and live[row].reach_choice())
        }
        kept = [row for row in range(len(live)) if row not in ended]
        live = [live[row] for row in kept]
        for layer in caches if kept and ended else ():
            layer.filter(mx.array(kept))


class MlxBackend(Learner):
    """MLX runs the model and finds the gradient. PEFT and torch keep the adapter and step it.

    The adapter is small enough to copy at each step, so its initial weights, optimizer and
    checkpoints are shared with the torch backend, and updates match up to rounding. Unlike there, a
    prompt is recomputed at each turn and for each ``token_budget`` tokens of its answers.
    """

    @needing_memory("as the model loaded", "Use a smaller or a quantised model.", ModelError)
    def __init__(self, settings: TorchSettings) -> None:
        if settings.adapter and not leaves_base_alone(settings.adapter):
            raise ModelError(
                f"{settings.adapter} changes whole layers, such as the embeddings, and MLX takes "
                "only plain LoRA. Use --backend cpu, or export it as merged and give that."
            )
        self._runner = load_base(settings.model, settings.precision)
        super().__init__(outline(settings.model), settings)
        self._names = adapt(self._runner, self._model)
        self._in_runner: str | None = None
        """The version whose adapter weights are loaded in the MLX model."""

    @needing_memory()
    def sample(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        *,
        version: str = CURRENT,
        on_token: Callable[[int, int], None] | None = None,
    ) -> list[Completion]:
        decode = self._tokenizer.decode
        answers = begin_answers(requests, sampling, self.context_length, decode, on_token)
        write(self._running(version), answers, self._settings)
        return [answer.completion() for answer in answers]

    @needing_memory()
    def logprobs(
        self,
        continuations: Sequence[Continuation],
        *,
        temperature: float = 1.0,
        version: str = CURRENT,
    ) -> list[Logprobs]:
        model, settings = self._running(version), self._settings
        found: dict[int, Logprobs] = {}
        for pack in packs(continuations, settings.token_budget, settings.prefix_tree):
            found |= pack.unpadded(pack.read(model, temperature)[1])
        return [found[index] for index in range(len(continuations))]

    @needing_memory()
    def differentiate(self, examples: Sequence[Example], update: Update) -> StepResult:
        model, settings = self._running(CURRENT), self._settings
        backward = value_and_grad(model, pack_loss)
        found: dict[int, Logprobs] = {}
        total, gradient = 0.0, None
        for pack in packs(examples, settings.token_budget, settings.prefix_tree):
            (loss, logprobs), part = backward(model, pack, update)
            gradient = tree_map(mx.add, gradient, part) if gradient else part
            mx.eval(loss, logprobs, gradient)
            total += loss.item()
            found |= pack.unpadded(logprobs)

        self._optimizer.zero_grad()
        by_name: dict[str, Any] = dict(tree_flatten(gradient or {}))
        for name, own in self._names.items() if by_name else ():
            self.parameters[name].grad = torch.from_numpy(np.array(by_name[own]).T.copy())
        return StepResult(total, None, [found[index] for index in range(len(examples))])

    def _forget(self) -> None:
        self._in_runner = None

    def _running(self, version: str) -> Model:
        if version != self._in_runner:
            current = dict(self._model.named_parameters())
            weights = current if version == CURRENT else self._frozen(version)
            matrices = [
                (own, mx.array(weights[name].detach().float().numpy().T.copy()))
                for name, own in self._names.items()
            ]
            self._runner.load_weights(matrices, strict=False)
            self._in_runner = version
        return self._runner
