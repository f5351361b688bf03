"""The contract between the backend and the two ways of running a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from ratoon.core.backend import Continuation, Tokens


class Reader(Protocol):
    """Receives the logits of some of a batch's tokens, and may return their loss."""

    def __call__(
        self, logits: Tensor, rows: Tensor, targets: Tensor, columns: Tensor | None = None
    ) -> Tensor | None:
        """Token number ``targets[i]`` of all continuations is predicted by ``logits[rows[i]]``.

        Given ``columns``, the logits are those of these ascending tokens alone.
        """


@dataclass
class Branch:
    """The answers to one prompt that have drawn the same tokens so far."""

    prompt: int
    members: list[int]
    """Numbered from 0 within the prompt."""
    tokens: Tokens = field(default=())


class Decoder(Protocol):
    """Answers under way."""

    def logits(self, branches: Sequence[Branch]) -> Tensor:
        """Next-token logits of each branch.

        The first call has one empty branch for each prompt, in order. In each later call the
        branches are one token longer.
        """

    def finish(self) -> None:
        """All the answers have ended."""


class Engine(Protocol):
    """A way of running a model. When it samples, it may build on what it read before."""

    def score(self, continuations: Sequence[Continuation], read: Reader) -> None:
        """Show ``read`` once each token that is not forced.

        Where gradients are on, backpropagate its losses.
        """

    def decoder(
        self, prompts: Sequence[Tokens], members: int, max_tokens: int, *, afresh: bool
    ) -> Decoder:
        """Begin up to ``members`` free answers to each of these distinct prompts."""

    def next_logits(self, sequences: Sequence[Tokens], columns: Tensor) -> Tensor:
        """The logits of the tokens ``columns`` after each of these distinct sequences."""

    def forget(self) -> None:
        """Drop what was read, which other weights would have read otherwise."""
