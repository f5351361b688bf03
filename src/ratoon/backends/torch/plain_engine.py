"""The path for any architecture: the stock model, one sequence at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ratoon.backends.torch.choices import Choices, model_input
from ratoon.backends.torch.engine import Branch, Reader
from ratoon.core.backend import Continuation, Tokens


class PlainEngine:
    """Assumes nothing about the model but that it maps token ids to logits."""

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
        """Keeps the model's own cache, for the sequence that is a token longer in the next call."""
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
    """A new branch reads its tokens afresh."""

    engine: PlainEngine
    prompts: Sequence[Tokens]

    def logits(self, branches: Sequence[Branch]) -> Tensor:
        return self.engine.next_logits([self.prompts[b.prompt] + b.tokens for b in branches])

    def finish(self) -> None:
        self.engine.forget()
