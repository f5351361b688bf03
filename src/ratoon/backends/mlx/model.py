"""Loading a model with mlx-lm, and scoring answers with it. A shared prompt is computed once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import mlx.core as mx
import numpy as np
import torch
from huggingface_hub import snapshot_download
from mlx.utils import tree_unflatten
from mlx_lm.models.base import create_causal_mask
from mlx_lm.models.cache import KVCache, RotatingKVCache, make_prompt_cache
from mlx_lm.tuner.lora import LoRALinear
from mlx_lm.utils import load_model
from peft.tuners.lora import Linear, LoraLayer
from transformers import PreTrainedConfig, PreTrainedModel

from ratoon.backends.memory import exhausted
from ratoon.backends.torch import hardware
from ratoon.backends.torch.architecture import older_rope, own_class
from ratoon.backends.torch.conversion import mlx_name
from ratoon.backends.torch.loading import context_length, read_config
from ratoon.core.backend import Allowed, Continuation, Logprobs
from ratoon.core.errors import ModelError

Model = Any
"""An mlx-lm model. They have no common base class but `nn.Module`."""
Item = TypeVar("Item", bound=Continuation)

IMPOSSIBLE = -1e30
"""The logit of a disallowed token. It is finite, because -inf would make the entropy NaN."""


def detect() -> hardware.Hardware:
    """The defaults that suit MLX here. The device is that of the adapter's optimizer."""
    cpu = hardware.detect("cpu")
    if not mx.metal.is_available():
        return replace(cpu, description="the CPU, without Metal", precision="float32")
    return replace(
        cpu, description="Metal", precision="bfloat16", model="Qwen/Qwen2.5-0.5B-Instruct"
    )


def load_base(name: str, precision: str) -> Model:
    """The frozen model. Quantised weights stay as they are."""
    config = read_config(name)
    try:
        folder = name
        if not Path(name).is_dir():
            folder = snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])
        model: Model = load_model(Path(folder), model_config=older_rope(config))[0]
    except (OSError, TypeError, ValueError) as error:
        if exhausted(error):
            raise
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(f"mlx-lm cannot load the model {name!r}: {reason}") from error
    except RuntimeError as error:  # MLX raises the same error for both causes
        raise ModelError(
            f"MLX cannot read the weights of {name!r}. Either they are damaged, or memory ran out "
            f"and it takes a smaller or a quantised model. ({error})"
        ) from error
    caches = set(map(type, make_prompt_cache(model)))
    if not caches <= {KVCache, RotatingKVCache}:
        raise ModelError(f"{name} has layers other than attention. Use --backend cpu or cuda.")
    if _slides(config) and RotatingKVCache not in caches:
        raise ModelError(f"mlx-lm ignores the sliding window of {name}. Use --backend cpu or cuda.")
    model.set_dtype(getattr(mx, precision))
    model.freeze()
    mx.eval(model.state)  # a lazy array cannot pass to another thread, as it does in a notebook
    return model


def outline(name: str) -> PreTrainedModel:
    """The `transformers` model with weights that take no memory, for PEFT to adapt."""
    config = read_config(name)
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        model: PreTrainedModel = own_class(config).from_config(config, dtype=torch.float32)
    nothing = torch.zeros(())
    for module in model.modules():
        for key, weight in list(module.named_parameters(recurse=False)):
            setattr(module, key, torch.nn.Parameter(nothing.expand(weight.shape)))
        for key, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, key, nothing.expand(buffer.shape))
    return model


def adapt(model: Model, adapted: PreTrainedModel) -> dict[str, str]:
    """Mirror the LoRA layers of ``adapted``, and map each of their matrices to its name in MLX."""
    own, names = dict(model.named_modules()), {}
    for path, layer in adapted.named_modules():
        if not isinstance(layer, LoraLayer):
            continue
        (key,) = layer.scaling
        there = mlx_name(path, adapted.config)
        plain = isinstance(layer, Linear) and not (layer.lora_variant or layer.lora_bias[key])
        if there not in own or not plain:
            raise ModelError(f"MLX has no match for the adapter's {path}. Use --backend cpu.")
        # MLX takes the factor itself, where PEFT's config holds alpha.
        mirrored = LoRALinear.from_base(own[there], layer.r[key], scale=layer.scaling[key])
        model.update_modules(tree_unflatten([(there, mirrored)]))
        names[f"{path}.lora_A.{key}.weight"] = f"{there}.lora_a"
        names[f"{path}.lora_B.{key}.weight"] = f"{there}.lora_b"
    model.eval()
    return names


def _slides(config: PreTrainedConfig) -> bool:
    """Whether some layer attends to less than the whole context."""
    text = config.get_text_config()
    window, layers = getattr(text, "sliding_window", None), getattr(text, "layer_types", None)
    is_used = not layers or "sliding_attention" in layers
    return bool(window and is_used and window < context_length(config))


@dataclass(frozen=True)
class Pack(Generic[Item]):
    """Answers to one prompt, each under its index in the whole batch."""

    items: dict[int, Item]
    shares_prompt: bool

    def table(self, rows: Iterable[Sequence[float]], dtype: mx.Dtype = mx.float32) -> mx.array:
        """A row for each answer, padded with zeros to the longest."""
        width = max(len(item.tokens) for item in self.items.values())
        return mx.array([[*row, *[0] * (width - len(row))] for row in rows], dtype)

    def read(self, model: Model, temperature: float) -> tuple[mx.array, mx.array]:
        """Log-probabilities at each position: of the whole vocabulary, and of the answer tokens."""
        items = list(self.items.values())
        *before, last = items[0].prompt
        caches = [_PromptCache() for _ in model.layers]
        if before:  # MLX is lazy, so the logits of this call are never computed
            model(mx.array([before] * (1 if self.shares_prompt else len(items))), cache=caches)
        inputs = self.table(((last, *item.tokens[:-1]) for item in items), mx.int32)
        logits = model(inputs, cache=caches).astype(mx.float32) / temperature
        if any(item.allowed for item in items):
            width = inputs.shape[1]
            places = [[*(item.allowed or ()), *[None] * width][:width] for item in items]
            logits = mx.stack([restrict(logits[row], sets) for row, sets in enumerate(places)])
        vocabulary = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
        tokens = self.table((item.tokens for item in items), mx.int32)
        return vocabulary, mx.take_along_axis(vocabulary, tokens[..., None], axis=-1)[..., 0]

    def unpadded(self, logprobs: mx.array) -> dict[int, Logprobs]:
        """Each answer's log-probabilities without padding, by its index in the batch."""
        rows = zip(self.items.items(), np.array(logprobs).tolist(), strict=True)
        return {index: tuple(row[: len(item.tokens)]) for (index, item), row in rows}


def packs(items: Sequence[Item], budget: int, share: bool) -> Iterator[Pack[Item]]:
    """Group answers by prompt into packs of ``budget`` tokens, not counting a shared prompt."""
    by_prompt = defaultdict(list)
    for index, item in enumerate(items):
        by_prompt[item.prompt].append((index, item))
    for prompt, members in by_prompt.items():
        width = max(len(item.tokens) for _, item in members) + (0 if share else len(prompt))
        size = max(1, budget // width)
        for start in range(0, len(members), size):
            yield Pack(dict(members[start : start + size]), share)


def restrict(logits: mx.array, allowed: Sequence[Allowed | None]) -> mx.array:
    """Mask each row of logits to its allowed tokens. ``None`` allows all."""
    mask = np.zeros(logits.shape, dtype=bool)
    for row, tokens in zip(mask, allowed, strict=True):
        row[slice(None) if tokens is None else np.asarray(tokens)] = True
    return mx.where(mx.array(mask), logits, IMPOSSIBLE)


class _PromptCache:
    """A layer's cache that keeps the prompt in the graph, so that every answer's gradient
    reaches it. mlx-lm's own caches write in place and hold a copy for each row."""

    def __init__(self) -> None:
        self.offset = 0
        self._prompt: tuple[mx.array, mx.array] | None = None

    def make_mask(self, length: int, window_size: int | None = None, **_: Any) -> Any:
        return create_causal_mask(length, self.offset, window_size)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, ...]:
        if self._prompt is None:
            self._prompt, self.offset = (keys, values), keys.shape[2]
            return self._prompt
        return tuple(
            mx.concatenate([mx.broadcast_to(old, (new.shape[0], *old.shape[1:])), new], axis=2)
            for old, new in zip(self._prompt, (keys, values), strict=True)
        )
