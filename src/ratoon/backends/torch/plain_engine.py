"""The path for any architecture: the stock model, one sequence at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ratoon.backends.torch.engine import Branch, Reader
from ratoon.core.backend import Continuation, Tokens


class PlainEngine:
    """Assumes nothing about the model but that it maps token ids to logits."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model

    def score(self, continuations: Sequence[Continuation], read: Reader) -> None:
        offset = 0
        for item in continuations:
            count = len(item.tokens)
            ids = torch.tensor([item.prompt + item.tokens[:-1]], device=self._model.device)
            logits = self._model(ids, use_cache=False, logits_to_keep=count).logits[0, -count:]
            rows = torch.arange(count, device=ids.device)
            if (loss := read(logits, rows, rows + offset)) is not None:
                loss.backward()
            offset += count

    def decoder(self, prompts: Sequence[Tokens], members: int, max_tokens: int) -> "PlainDecoder":
        return PlainDecoder(self._model, prompts)


class PlainDecoder:
    """Keeps the model's own cache for each branch. A new branch reads its tokens afresh."""

    def __init__(self, model: PreTrainedModel, prompts: Sequence[Tokens]) -> None:
        self._model = model
        self._prompts = prompts
        self._caches: dict[Tokens, Any] = {}

    def logits(self, branches: Sequence[Branch]) -> Tensor:
        earlier, self._caches = self._caches, {}
        rows = []
        for branch in branches:
            sequence = self._prompts[branch.prompt] + branch.tokens
            cache = earlier.pop(sequence[:-1], {})
            ids = torch.tensor([sequence[-1:] if cache else sequence], device=self._model.device)
            output = self._model(ids, use_cache=True, logits_to_keep=1, **cache)
            # Architectures differ in what they call their cache, but take it back by that name.
            self._caches[sequence] = {name: output[name] for name in output if name != "logits"}
            rows.append(output.logits[0, -1])
        return torch.stack(rows)
