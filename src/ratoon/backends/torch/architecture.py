"""What a checkpoint is: its own class, the place of its text model, and whether it can be used."""

import inspect
import re
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.auto import AutoHfQuantizer

from ratoon.core.errors import ModelError

_UNPACKED = ("fp8", "mxfp4")
"""Formats for inference, in which Ministral 3 and gpt-oss come. They are unpacked as they load."""
_OTHER_HEADS = re.compile(r"For(\w+Classification|QuestionAnswering|MaskedLM|\w*Retrieval)$")
_NOT_LEFT_TO_RIGHT = {"bert-generation", "cpmant", "diffusion_gemma", "xlnet"}
"""Architectures whose configs do not say so."""
_NOT_FOR_TEXT = {"musicgen", "musicgen_melody", "pi0", "pi05"}
_UNUSUAL = {"blt", "nemotron_h_omni"}


def own_class(config: PreTrainedConfig) -> Any:
    """The auto class that loads a checkpoint whole, under the names that other programs expect.

    `AutoModelForCausalLM` would cut the text model out of some multimodal ones, and rename it.
    """
    saved_as_text = any(name.endswith("ForCausalLM") for name in config.architectures or ())
    if saved_as_text and type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM
    multimodal = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if multimodal else AutoModelForCausalLM


def text_path(model: PreTrainedModel) -> str:
    """The name of the module with the text's embedding and layers, such as ``model``."""
    text = model if model.config.get_text_config() is model.config else model.get_decoder()
    body = getattr(text, "base_model", text)
    return str(next(name for name, module in model.named_modules() if module is body))


def is_linear(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Linear | Conv1D)


def expert_weights(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    """The weights of a mixture's routed experts, each of which stacks one matrix of them all."""
    return {
        name: weight
        for name, weight in model.named_parameters()
        if weight.ndim == 3 and name.split(".")[-2:-1] == ["experts"]
    }


def older_rope(config: PreTrainedConfig) -> dict[str, Any]:
    """RoPE settings under their older names. mlx-lm silently ignores ``rope_parameters``."""
    rope = getattr(config, "rope_parameters", None) or {}
    if "rope_theta" not in rope:
        return {}
    scaled = rope.get("rope_type", "default") != "default"
    return {"rope_theta": rope["rope_theta"], "rope_scaling": rope if scaled else None}


def check_architecture(config: PreTrainedConfig) -> None:
    """Refuse a model that does not predict each token of a text from those before it alone."""
    if reason := _obstacle(config):
        raise ModelError(
            f"Cannot train or run {config.name_or_path} ({config.model_type}): {reason}. "
            "Give a model that writes text from left to right."
        )


def is_unpacked(config: PreTrainedConfig) -> bool:
    """Whether the weights are stored quantised, but loaded at full precision."""
    return _method(config) in _UNPACKED


def stays_quantised(config: PreTrainedConfig) -> bool:
    return bool(getattr(config, "quantization_config", None)) and not is_unpacked(config)


def check_quantisation(config: PreTrainedConfig, *, lora: bool, qlora: bool) -> None:
    """Refuse to train a quantised checkpoint in a way that it does not allow."""
    name, method = config.name_or_path, _method(config)
    if qlora and method not in (None, "bitsandbytes"):
        raise ModelError(f"{name} is quantised by {method} already. Leave out --qlora.")
    if method in (None, *_UNPACKED):
        return
    if not lora:
        raise ModelError(f"{name} is quantised, so only an adapter can train. Leave out --no-lora.")
    try:
        passes = AutoHfQuantizer.from_config(config.quantization_config).is_trainable
    except (AttributeError, ImportError, ValueError) as error:
        raise ModelError(f"{name} is quantised by {method}, which fails here: {error}") from error
    if not passes:
        raise ModelError(
            f"{name} is quantised by {method}, through which no gradient passes. "
            "Give the unquantised model, with --qlora if memory is short."
        )


def _method(config: PreTrainedConfig) -> str | None:
    return (getattr(config, "quantization_config", None) or {}).get("quant_method")


def _obstacle(config: PreTrainedConfig) -> str | None:
    if config.model_type in _NOT_FOR_TEXT:
        return "it writes no text"
    if config.model_type in _UNUSUAL:
        return "Ratoon cannot find the layers and the head of its text model"
    kind, text = type(config), config.get_text_config()
    if head := next(filter(None, map(_OTHER_HEADS.search, config.architectures or ())), None):
        return f"it was saved as a {head.string}, which has no head that writes"
    if config.is_encoder_decoder:
        return "it has an encoder and a decoder"
    if (
        config.model_type in _NOT_LEFT_TO_RIGHT
        or (kind in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False))
        or getattr(text, "use_bidirectional_attention", None) in (True, "all")
        or not getattr(text, "is_causal", True)
    ):
        return "each of its tokens also sees those after it"
    if config.model_type.endswith("_assistant"):
        return "it only drafts tokens for another model"
    classes = own_class(config)._model_mapping
    if kind not in classes:
        return "transformers has no language model of this architecture"
    _, *inputs = inspect.signature(classes[kind].forward).parameters.values()
    needed = {i.name for i in inputs if i.default is i.empty and i.kind is i.POSITIONAL_OR_KEYWORD}
    if others := sorted(needed - {"input_ids"}):
        return f"it needs {others[0]} beside the text"
    return None
