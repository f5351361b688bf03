"""Exporting weights, and checking that the export predicts what the trained model does."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from ratoon.backends.memory import needing_memory
from ratoon.backends.torch.architecture import stays_quantised
from ratoon.backends.torch.loading import (
    context_length,
    load_adapter,
    load_base,
    merge,
    own_adapter,
    read_config,
)
from ratoon.core.backend import Tokens
from ratoon.core.episodes import Message
from ratoon.core.errors import ModelError
from ratoon.core.progress import Progress
from ratoon.tokens import Renderer

logger = logging.getLogger(__name__)

SHARE_OF_EFFECT = 0.1
"""The allowed error, as a share of the distance between the trained and untrained models."""
FLOAT32_NOISE = 1e-4
"""The error that float32 rounding alone can cause."""
WHOLE_MODEL_LIMIT = 0.05
"""The error that is allowed where the untrained model is unknown."""

PLACES = 64
"""How many of the last tokens of each prompt are compared."""

_CHAT: tuple[Message, ...] = (
    {"role": "user", "content": "Ada, the market closes at 17:30. Should we buy, sell or wait?"},
    {"role": "assistant", "content": '{"action": "wait", "reason": "The price fell by 4%."}'},
    {"role": "user", "content": "Thanks! What is the capital of France, and what is 12 + 7?"},
    {"role": "assistant", "content": "The capital of France is Paris, and 12 + 7 is 19."},
    {"role": "user", "content": "Please stop now."},
)
PROBES: tuple[tuple[Message, ...], ...] = (
    _CHAT,
    ({"role": "user", "content": "def mean(values):\n    return sum(values) / len(values)\nWhy?"},),
    ({"role": "user", "content": "¿Dónde está mi pedido 8812? 我的订单在哪里"},),
)


@dataclass(frozen=True)
class Trained:
    """The weights to export, an adapter or a whole model, with their renderer and stop strings."""

    model: str
    adapter: Path | None
    renderer: Renderer
    untrained: str | None
    """The model before training, if known."""
    stop: tuple[str, ...] = ()
    """Texts that end an answer, besides the end tokens."""

    def shape(self) -> PreTrainedConfig:
        """The model's configuration. A quantised model is refused, as merging would round away."""
        config = read_config(self.model)
        if stays_quantised(config):
            raise ModelError(
                f"{self.model} is quantised, and an update would round away in its weights. "
                "Give the unquantised model with --model."
            )
        return config

    def load(self) -> PreTrainedModel | PeftModel:
        """In float32, with the adapter beside the weights."""
        model = load_base(self.model, torch.float32)
        if not self.adapter:
            return model
        return load_adapter(model, self.adapter, own_adapter(self.adapter, model))

    def merged(self) -> PreTrainedModel:
        """In float32, with the adapter folded into the weights."""
        model = self.load()
        return merge(model) if isinstance(model, PeftModel) else model


@dataclass(frozen=True)
class Agreement:
    """Distances from the trained model's predictions, in nats."""

    error: float
    """The distance of the export, after reading it back."""
    effect: float | None
    """The distance of the untrained model, if known: the error if all training were lost."""

    @property
    def limit(self) -> float:
        if self.effect is None:
            return WHOLE_MODEL_LIMIT
        return max(SHARE_OF_EFFECT * self.effect, FLOAT32_NOISE)

    @property
    def holds(self) -> bool:
        return self.error <= self.limit

    @property
    def in_words(self) -> str:
        found = f"differs from the trained model by {self.error:.2g} nats"
        if self.effect is None:
            return f"{found}, where {self.limit:.2g} is allowed"
        return f"{found}, and the untrained model does by {self.effect:.2g}"


def predict(model: torch.nn.Module, prompts: Sequence[Tokens]) -> Tensor:
    """The log-probabilities of the whole vocabulary after the last tokens of each prompt."""
    with torch.no_grad():
        outputs = (model(input_ids=torch.tensor([tokens]), use_cache=False) for tokens in prompts)
        return torch.cat([output.logits[0, -PLACES:].log_softmax(-1) for output in outputs])


def distance(expected: Tensor, found: Tensor) -> float:
    """The RMS difference in log-probability, weighted by the ``expected`` probabilities."""
    return (expected.exp() * (expected - found).square()).sum(-1).mean().sqrt().item()


class Format(Protocol):
    """An export format. Its constructor raises if it cannot hold the model."""

    @property
    def dtypes(self) -> Sequence[str]:
        """The number types to try, the smallest first."""

    def write(self, folder: Path, dtype: str) -> None:
        """Fill an empty folder."""

    def read(self, folder: Path) -> torch.nn.Module:
        """What `write` wrote, loaded as its consumer would load it, computing in float32."""


@dataclass(frozen=True)
class Export:
    """The number type that was written, and how well it did."""

    dtype: str
    agreement: Agreement


@needing_memory(
    "in the export",
    "It needs about 6 bytes for each parameter: end other programs, or use a larger machine.",
    ModelError,
)
def export(
    trained: Trained, form: Format, folder: Path, dtype: str | None, progress: Progress
) -> Export:
    """Create ``folder`` with weights of ``dtype``, or else of the first type that agrees.

    One model is in memory at a time.
    """
    progress("Exporting", 0, 3, "running the trained model")
    context = context_length(read_config(trained.model))
    tokens = [trained.renderer.prompt(chat).tokens[:context] for chat in PROBES]
    expected = predict(trained.load(), tokens)
    if not expected.isfinite().all():
        raise ModelError(
            f"{trained.adapter or trained.model} is damaged: its output is not finite."
        )
    effect = None
    if trained.untrained and _vocabulary(trained.untrained) == expected.shape[-1]:
        effect = distance(expected, predict(load_base(trained.untrained, torch.float32), tokens))
        if effect <= FLOAT32_NOISE:
            raise ModelError(
                f"Nothing was written: {trained.adapter or trained.model} predicts the same as "
                f"{trained.untrained}, so an export would hold no training."
            )

    for tried in [dtype] if dtype else form.dtypes:
        progress("Exporting", 1, 3, f"writing {tried}")
        folder.mkdir()
        form.write(folder, tried)
        progress("Exporting", 2, 3, "reading it back")
        agreement = Agreement(distance(expected, predict(form.read(folder), tokens)), effect)
        if agreement.holds:
            progress("Exporting", 3, 3)
            return Export(tried, agreement)
        logger.info("Too much is lost in %s: the export %s.", tried, agreement.in_words)
        shutil.rmtree(folder)
    advice = "Try another --format" if tried == "float32" else "Use --dtype float32"
    raise ModelError(f"Nothing was written: in {tried} the export {agreement.in_words}. {advice}.")


def _vocabulary(model: str) -> int:
    """The vocabulary size. An adapter that adds tokens cannot be compared with its base."""
    return int(read_config(model).get_text_config().vocab_size)
