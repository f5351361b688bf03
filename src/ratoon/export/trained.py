"""What is exported."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, set_peft_model_state_dict
from safetensors.torch import load_file
from transformers import PreTrainedConfig, PreTrainedModel

from ratoon.backends.torch.loading import ADAPTER_WEIGHTS, load_base, read_config
from ratoon.core.errors import ModelError
from ratoon.tokens import Renderer


@dataclass(frozen=True)
class Trained:
    """A model with an adapter on it, or a whole model, and how it is talked to."""

    model: str
    adapter: Path | None
    renderer: Renderer
    untrained: str | None
    """The model that it differs from by its training, where that is known."""
    stop: tuple[str, ...] = ()
    """Texts that end an answer, besides the end tokens."""

    def shape(self) -> PreTrainedConfig:
        """The model's configuration, unless its weights cannot take an update."""
        config = read_config(self.model)
        if getattr(config, "quantization_config", None):
            raise ModelError(
                f"{self.model} is quantised, and an update would round away in its weights. "
                "Give the unquantised model with --model."
            )
        return config

    def load(self) -> PreTrainedModel | PeftModel:
        """In float32, with the adapter beside the weights."""
        model = load_base(self.model, torch.float32)
        return _adapted(model, self.adapter) if self.adapter else model

    def merged(self) -> PreTrainedModel:
        """In float32, with the adapter folded into the weights."""
        model = self.load()
        return model.merge_and_unload() if isinstance(model, PeftModel) else model


def _adapted(model: PreTrainedModel, adapter: Path) -> PeftModel:
    try:
        adapted = PeftModel.from_pretrained(model, adapter, torch_device="cpu")
    except (ValueError, RuntimeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(f"PEFT cannot load the adapter {adapter}: {reason}") from error
    # PEFT passes over tensors that the adapter's config has no place for.
    placed: Any = set_peft_model_state_dict(adapted, load_file(adapter / ADAPTER_WEIGHTS))
    if lost := placed.unexpected_keys:
        raise ModelError(
            f"PEFT would leave out {len(lost)} tensors of {adapter}, such as {lost[0]}. "
            "Name their modules under target_modules in its adapter_config.json."
        )
    return adapted.eval()
