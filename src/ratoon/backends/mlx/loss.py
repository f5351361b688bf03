"""The loss of an `Update`, as the torch backend's `Loss` defines it."""

from collections.abc import Callable

import mlx.core as mx

from ratoon.backends.mlx.loading import Model
from ratoon.backends.mlx.scoring import Pack
from ratoon.backends.torch.loss import MAX_LOG_RATIO
from ratoon.core.backend import Example, Update


def pack_loss(model: Model, pack: Pack[Example], update: Update) -> tuple[mx.array, mx.array]:
    """The weighted sum of a pack's losses, and its tokens' log-probabilities."""
    examples = pack.items.values()

    def column(value: Callable[[Example], float]) -> mx.array:
        return mx.array([[float(value(example))] for example in examples])

    vocabulary, logprobs = pack.read(model, update.temperature)
    advantages = column(lambda e: e.advantage)
    drift = logprobs - pack.table(e.sampled_logprobs or () for e in examples)
    ratio = mx.exp(mx.minimum(drift, MAX_LOG_RATIO))
    clipped = mx.clip(ratio, 1 - update.clip_low, 1 + update.clip_high)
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
