"""Running an export in mlx-lm, to check it there. This needs the `mlx` extra."""

from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
import numpy as np
import torch
from transformers.modeling_outputs import CausalLMOutput

from ratoon.backends.memory import exhausted
from ratoon.core.errors import ModelError


class MlxReader(torch.nn.Module):
    """A base and an adapter as ``mlx_lm.load`` reads them, called like a `transformers` model."""

    def __init__(self, model: str, adapter: Path) -> None:
        super().__init__()
        try:
            loaded: Any = mlx_lm.load(model, adapter_path=str(adapter))[0]
        except (KeyError, OSError, TypeError, ValueError) as error:
            if exhausted(error):
                raise
            reason = " ".join(str(error).split()[:40])
            raise ModelError(f"Nothing was written: mlx-lm cannot load it. {reason}") from error
        loaded.set_dtype(mx.float32)
        self._model = loaded

    def forward(self, input_ids: torch.Tensor, use_cache: bool) -> CausalLMOutput:
        logits: Any = torch.from_numpy(np.array(self._model(mx.array(input_ids.numpy()))))
        return CausalLMOutput(logits=logits)
