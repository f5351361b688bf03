"""From logits to log-probabilities, and from those to the loss."""

from collections.abc import Iterable, Sequence
from itertools import chain

import torch
from torch import Tensor

from ratoon.backends.torch import kernels
from ratoon.core.backend import Continuation, Example, Logprobs, Update

MAX_LOG_RATIO = 20.0
"""Keeps exponentials finite when two policies disagree wildly on a token."""


class Scores:
    """A `Reader` that collects each token's log-probability."""

    def __init__(
        self, continuations: Sequence[Continuation], temperature: float, device: torch.device
    ) -> None:
        self._lengths = [len(item.tokens) for item in continuations]
        self._tokens = torch.tensor([t for c in continuations for t in c.tokens], device=device)
        self._logprobs = torch.zeros(len(self._tokens), device=device)
        self._temperature = temperature

    def __call__(
        self, logits: Tensor, rows: Tensor, targets: Tensor, columns: Tensor | None = None
    ) -> Tensor | None:
        self._read(logits, rows, targets, columns)
        return None

    def logprobs(self) -> list[Logprobs]:
        """The log-probabilities of each continuation. Those of forced tokens are 0."""
        return [tuple(part.tolist()) for part in self._logprobs.cpu().split(self._lengths)]

    def _read(
        self,
        logits: Tensor,
        rows: Tensor,
        targets: Tensor,
        columns: Tensor | None,
        whole: bool = False,
    ) -> tuple[Tensor | None, Tensor]:
        """Log-probabilities of all the logits' tokens by row if ``whole``, and of the targets."""
        tokens, vocabulary = self._tokens[targets], None
        if columns is not None:
            tokens = torch.searchsorted(columns, tokens)
        if not whole and kernels.serve(logits):
            chosen: Tensor = kernels.Logprobs.apply(logits, rows, tokens, 1 / self._temperature)
        else:
            logits = logits.float()
            if self._temperature != 1:
                logits = logits / self._temperature
            vocabulary = logits.log_softmax(-1)
            chosen = vocabulary[rows, tokens]
        self._logprobs[targets] = chosen.detach()
        return vocabulary, chosen


class Loss(Scores):
    """A `Reader` that also returns the loss of the tokens it is shown.

    Attributes:
        total: The sum of the losses so far.
    """

    def __init__(self, examples: Sequence[Example], update: Update, device: torch.device) -> None:
        super().__init__(examples, update.temperature, device)

        def per_token(values: Iterable[float | Logprobs | None]) -> Tensor:
            spread = (
                value if isinstance(value, Sequence) else [value or 0.0] * length
                for value, length in zip(values, self._lengths, strict=True)
            )
            return torch.tensor([*chain.from_iterable(spread)], dtype=torch.float32, device=device)

        self.total = torch.zeros((), device=device)
        self._update = update
        self._weights = per_token(e.weight for e in examples)
        self._advantages = per_token(e.advantages for e in examples)
        self._sampled = per_token(e.sampled_logprobs for e in examples)
        self._was_sampled = per_token(e.sampled_logprobs is not None for e in examples).bool()
        self._reference = per_token(e.reference_logprobs for e in examples)
        self._has_reference = per_token(e.reference_logprobs is not None for e in examples)
        self._explores = per_token(e.explores for e in examples)

    def __call__(
        self, logits: Tensor, rows: Tensor, targets: Tensor, columns: Tensor | None = None
    ) -> Tensor:
        update = self._update
        vocabulary, logprobs = self._read(
            logits, rows, targets, columns, bool(update.entropy_bonus)
        )
        advantages = self._advantages[targets]

        ratio = (logprobs - self._sampled[targets]).clamp(max=MAX_LOG_RATIO).exp()
        clipped = ratio.clamp(1 - update.clip_eps, 1 + update.clip_eps_high)
        surrogate = torch.minimum(ratio * advantages, clipped * advantages)
        losses = -torch.where(self._was_sampled[targets], surrogate, logprobs * advantages)

        if update.kl_weight:
            gap = (self._reference[targets] - logprobs).clamp(max=MAX_LOG_RATIO)
            losses = losses + update.kl_weight * self._has_reference[targets] * (gap.expm1() - gap)
        if update.entropy_bonus and vocabulary is not None:
            entropy = -(vocabulary.exp() * vocabulary).sum(-1)
            losses = losses - update.entropy_bonus * self._explores[targets] * entropy[rows]

        loss = (self._weights[targets] * losses).sum()
        self.total += loss.detach()
        return loss
