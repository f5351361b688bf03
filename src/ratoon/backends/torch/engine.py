"""What the backend needs of an engine, and the plain one, which runs any architecture."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from ratoon.core.backend import Allowed, Continuation, Tokens

FORBIDDEN = -1e20
"""The logit of a token that is not allowed. It is finite, so that an entropy is not 0 * inf."""


class Choices:
    """The tokens that each of some rows of logits may take.

    Attributes:
        columns: The union of the allowed tokens, ascending. Only their logits are needed.
    """

    def __init__(self, rows: Sequence[Allowed], device: torch.device) -> None:
        # Rows within a free string share one long list, which is read once.
        distinct = {id(allowed): np.asarray(allowed) for allowed in rows}
        used = np.zeros(max(tokens[-1] for tokens in distinct.values()) + 1, bool)
        for tokens in distinct.values():
            used[tokens] = True
        columns = np.flatnonzero(used)
        masks = {key: np.isin(columns, tokens) for key, tokens in distinct.items()}
        self.columns = torch.from_numpy(columns).to(device)
        self._open = torch.from_numpy(np.stack([masks[id(allowed)] for allowed in rows])).to(device)

    def restrict(self, logits: Tensor) -> Tensor:
        """Mask the tokens that a row may not take. ``logits`` has only the `columns`."""
        return logits.float().where(self._open, FORBIDDEN)


def model_input(item: Continuation) -> Tokens:
    """The tokens before the last unforced one. Empty if every token is forced."""
    places = item.choice_places
    return item.prompt + item.tokens[: places[-1]] if places else ()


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
    """The state of a batch of answers during decoding."""

    def logits(self, branches: Sequence[Branch]) -> Tensor:
        """Next-token logits of each branch.

        The first call has one empty branch for each prompt, in order. In each later call the
        branches are one token longer.
        """

    def finish(self) -> None:
        """Called once all the answers have ended."""


class Engine(Protocol):
    """A way of running a model. Sampling may reuse keys and values cached by earlier calls."""

    state_tokens: int
    """The tokens of the cache's budget that each answer's recurrent state counts as."""

    def score(self, continuations: Sequence[Continuation], read: Reader) -> None:
        """Pass the logits of each unforced token to ``read``, exactly once.

        Where gradients are on, backpropagate its losses.
        """

    def decoder(
        self, prompts: Sequence[Tokens], members: int, max_tokens: int, *, afresh: bool
    ) -> Decoder:
        """Begin up to ``members`` unconstrained answers to each of these ascending prompts."""

    def next_logits(self, sequences: Sequence[Tokens], columns: Tensor) -> Tensor:
        """The logits of the tokens ``columns`` after each of these distinct sequences."""

    def forget(self) -> None:
        """Clear the KV cache, as is needed when the weights change."""


class PlainEngine:
    """Assumes nothing about the model but that it maps token ids to logits."""

    state_tokens = 0

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._caches: dict[Tokens, Any] = {}

    def score(self, continuations: Sequence[Continuation], read: Reader) -> None:
        offset = 0
        for item in continuations:
            if (loss := self._score(item, offset, read)) is not None:
                loss.backward()
            offset += len(item.tokens)

    def decoder(
        self, prompts: Sequence[Tokens], members: int, max_tokens: int, *, afresh: bool
    ) -> "PlainDecoder":
        self.forget()
        return PlainDecoder(self, prompts)

    def next_logits(self, sequences: Sequence[Tokens], columns: Tensor | None = None) -> Tensor:
        """Keeps each sequence's KV cache, so that the next call can extend it by one token."""
        earlier, self._caches = self._caches, {}
        rows = []
        for sequence in sequences:
            cache = earlier.pop(sequence[:-1], {})
            ids = torch.tensor([sequence[-1:] if cache else sequence], device=self._model.device)
            output = self._model(ids, use_cache=True, logits_to_keep=1, **cache)
            # Architectures differ in what they call their cache, but take it back by that name.
            self._caches[sequence] = {name: output[name] for name in output if name != "logits"}
            rows.append(output.logits[0, -1])
        return torch.stack(rows) if columns is None else torch.stack(rows)[:, columns]

    def forget(self) -> None:
        self._caches = {}

    def _score(self, item: Continuation, offset: int, read: Reader) -> Tensor | None:
        if not (places := item.choice_places):
            return None
        ids, count = torch.tensor([model_input(item)], device=self._model.device), places[-1] + 1
        logits = self._model(ids, use_cache=False, logits_to_keep=count).logits[0, -count:]
        rows = torch.arange(len(places), device=ids.device)
        if item.allowed is None:
            return read(logits, rows, rows + offset)
        choices = Choices([item.allowed[place] for place in places], ids.device)
        index = torch.tensor(places, device=ids.device)
        logits = choices.restrict(logits[index][:, choices.columns])
        return read(logits, rows, index + offset, choices.columns)


@dataclass(frozen=True)
class PlainDecoder:
    """The plain engine's `Decoder`. A branch that splits off is recomputed from the start."""

    engine: PlainEngine
    prompts: Sequence[Tokens]

    def logits(self, branches: Sequence[Branch]) -> Tensor:
        return self.engine.next_logits([self.prompts[b.prompt] + b.tokens for b in branches])

    def finish(self) -> None:
        self.engine.forget()
