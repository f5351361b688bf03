"""The contract between the backend and the two ways of running a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from ratoon.core.backend import Continuation, Tokens

Reader = Callable[[Tensor, Tensor, Tensor], Tensor | None]
"""Receives ``(logits, rows, targets)`` for some of a batch's tokens, and may return their loss.

Laying the tokens of all continuations end to end, token number ``targets[i]`` is predicted by
``logits[rows[i]]``.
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


class Engine(Protocol):
    """A way of running a model."""

    def score(self, continuations: Sequence[Continuation], read: Reader) -> None:
        """Show ``read`` every token once. Where gradients are on, backpropagate its losses."""

    def decoder(self, prompts: Sequence[Tokens], members: int, max_tokens: int) -> Decoder:
        """Begin up to ``members`` answers to each of these distinct prompts."""
