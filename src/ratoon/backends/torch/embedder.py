"""Embedding texts with a `transformers` model."""

import json
from pathlib import Path

import torch
from torch.nn.functional import normalize, pad
from transformers import AutoModel, AutoTokenizer
from transformers.utils.hub import cached_file

from ratoon.backends.torch.loading import context_length
from ratoon.core.errors import DataError, ModelError

MAX_TOKENS = 8192

_POOLED_POSITIONS = {"pooling_mode_cls_token": 0, "pooling_mode_lasttoken": -1}


class Embedder:
    """Pools as the model's Sentence Transformers settings say, or else by the mean, on the CPU."""

    def __init__(self, model: str) -> None:
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
            self._model = AutoModel.from_pretrained(
                model, dtype=torch.float32, trust_remote_code=False
            ).eval()
        except (OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise ModelError(f"Cannot load the embedding model {model!r}: {reason}") from error
        self._position = _pooled_position(model)
        self._window = min(context_length(self._model.config), self._tokenizer.model_max_length)

    @torch.inference_mode()
    def embed(self, text: str, dimensions: int | None) -> tuple[list[float], int]:
        """A vector of length 1, and the number of tokens read.

        A text beyond the model's context is read in windows, which are averaged. The vector is cut
        to ``dimensions``, or filled up with zeros, which changes no similarity.
        """
        windows = self._tokenizer(
            text, truncation=True, max_length=self._window, return_overflowing_tokens=True
        )["input_ids"]
        if not 0 < (tokens := sum(map(len, windows))) <= MAX_TOKENS:
            raise DataError(f"each text must have 1 to {MAX_TOKENS:,} tokens", field="input")
        vector = torch.stack([len(ids) * self._pooled(ids) for ids in windows]).sum(0)
        vector = pad(vector, (0, (dimensions or len(vector)) - len(vector)))
        return normalize(vector, dim=0).tolist(), tokens

    def _pooled(self, ids: list[int]) -> torch.Tensor:
        states: torch.Tensor = self._model(input_ids=torch.tensor([ids])).last_hidden_state[0]
        return states.mean(0) if self._position is None else states[self._position]


def _pooled_position(model: str) -> int | None:
    try:
        path = cached_file(model, "1_Pooling/config.json")
    except OSError:
        return None
    settings = json.loads(Path(path).read_bytes()) if path else {}
    return next((at for mode, at in _POOLED_POSITIONS.items() if settings.get(mode)), None)
