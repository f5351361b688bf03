"""Ratoon's examples and loss, in Tinker's terms."""

import math
from collections.abc import Iterable, Sequence

import tinker

from ratoon.backends.torch.loss import MAX_LOG_RATIO
from ratoon.core.backend import Continuation, Example, Logprobs, Update


def datum(item: Continuation, **per_token: Iterable[float]) -> tinker.Datum:
    """Shifted, so that each array lines up with the targets. The prompt's places hold 0."""
    ids, prompt = [*item.prompt, *item.tokens], [0.0] * (len(item.prompt) - 1)
    arrays = {name: [*prompt, *map(float, values)] for name, values in per_token.items()}
    return tinker.Datum(
        model_input=tinker.ModelInput.from_ints(ids[:-1]),
        loss_fn_inputs={
            "target_tokens": tinker.TensorData(data=ids[1:], dtype="int64", shape=[len(ids) - 1]),
            **{
                name: tinker.TensorData(data=data, dtype="float32", shape=[len(data)])
                for name, data in arrays.items()
            },
        },
    )


def is_imitation(examples: Sequence[Example]) -> bool:
    """Whether ``cross_entropy`` alone is their loss."""
    return all(example.sampled_logprobs is None and example.advantage > 0 for example in examples)


def imitation_datum(example: Example) -> tinker.Datum:
    """For ``cross_entropy``, which Tinker sums over tokens as Ratoon does."""
    return datum(example, weights=[example.weight * example.advantage] * len(example.tokens))


def ratio_datum(example: Example, anchor: Logprobs, update: Update) -> tinker.Datum:
    """For ``ppo``, with the KL penalty's gradient at ``anchor`` folded into the advantages.

    Anchored at the present log-probabilities, the ratio is 1 and has the gradient of a plain
    log-likelihood, so recorded answers can share a step with sampled ones.
    """
    pulls = (update.kl_weight * math.expm1(gap) for gap in _gaps(example, anchor))
    advantages = [example.weight * (example.advantage + pull) for pull in pulls]
    return datum(example, logprobs=anchor, advantages=advantages)


def loss_of(example: Example, logprobs: Logprobs, update: Update) -> float:
    """As the other backends report it, which Tinker's own figure for the folded loss is not."""
    gains = [example.advantage * logprob for logprob in logprobs]
    if example.sampled_logprobs:
        drifts = (new - old for new, old in zip(logprobs, example.sampled_logprobs, strict=True))
        gains = [_clipped(example.advantage, drift, update) for drift in drifts]
    kl = sum(math.expm1(gap) - gap for gap in _gaps(example, logprobs))
    return example.weight * (update.kl_weight * kl - sum(gains))


def _clipped(advantage: float, drift: float, update: Update) -> float:
    ratio = math.exp(min(drift, MAX_LOG_RATIO))
    bounded = min(max(ratio, 1 - update.clip_low), 1 + update.clip_high)
    return min(ratio * advantage, bounded * advantage)


def _gaps(example: Example, logprobs: Logprobs) -> list[float]:
    pairs = zip(example.reference_logprobs or logprobs, logprobs, strict=True)
    return [min(reference - own, MAX_LOG_RATIO) for reference, own in pairs]
