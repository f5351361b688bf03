"""Telling whether a sampler holds the weights that the trainer holds.

Both give log-probabilities for the same answers. The caller compares only answers that were drawn
from the trainer's present weights, so neither a lagging sampler nor an update counts as a gap.
"""

from collections.abc import Callable, Sequence

from ratoon.core.backend import Logprobs

NOISE = 0.05
"""A gap that rounding may explain, in nats per token."""
ANOTHER_MODEL = 0.3
"""A gap that rounding does not explain."""
ANOTHER_MODEL_QUANTISED = 1.0
"""The same if the trainer's weights have four bits, and the sampler's do not."""
NEARER = 3
"""How many times nearer to the base model than to the trainer a sampler must be to count as it."""

_MAX_TOKEN_GAP = 2.0
_MIN_TOKENS = 64


def gap(sampled: Sequence[Logprobs], scored: Sequence[Logprobs]) -> float:
    """The mean absolute difference per token, which a few odd tokens cannot make large."""
    gaps = [
        min(abs(theirs - ours), _MAX_TOKEN_GAP)
        for answer in zip(sampled, scored, strict=True)
        for theirs, ours in zip(*answer, strict=True)
    ]
    return sum(gaps) / max(len(gaps), _MIN_TOKENS)


def disagreement(
    sampled: Sequence[Logprobs],
    trained: Sequence[Logprobs],
    base: Callable[[], Sequence[Logprobs]] | None = None,
    *,
    quantised: bool = False,
) -> str | None:
    """What is plainly wrong with a sampler, to follow its name in a sentence, if anything is.

    An adapter may move a model less than quantisation does, so no fixed limit shows that it is
    ignored. But noise of any size leaves an honest sampler as near to the trainer as to ``base``.
    """
    found = gap(sampled, trained)
    evidence = f"Its log-probabilities differ from the trainer's by {found:.2f} a token"
    if base and found > NOISE and found > NEARER * (from_base := gap(sampled, base())):
        return (
            f"ignores the adapter, and samples the base model. {evidence}, "
            f"and from the base model's by {from_base:.2f}"
        )
    if found > (ANOTHER_MODEL_QUANTISED if quantised else ANOTHER_MODEL):
        return f"samples another model than the one that is trained. {evidence}"
    return None
