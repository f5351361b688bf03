"""Loading a model and its adapter, and checking both before any weights are read."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from safetensors import SafetensorError, safe_open
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.pytorch_utils import Conv1D

from ratoon.backends.torch.heap import keep_freed_memory
from ratoon.backends.torch.layers import fuse_adapter, fuse_norms
from ratoon.backends.torch.products import pack
from ratoon.backends.torch.settings import TorchSettings
from ratoon.core.errors import ModelError

logger = logging.getLogger(__name__)

ADAPTER_WEIGHTS = "adapter_model.safetensors"
MLX_ADAPTER_WEIGHTS = "adapters.safetensors"
UNSTATED_CONTEXT = 2**20
"""For architectures, such as recurrent ones, that state no limit."""


def read_config(model: str) -> PreTrainedConfig:
    """The configuration of a hub model or a folder."""
    with _explained(model):
        config: PreTrainedConfig = AutoConfig.from_pretrained(model, trust_remote_code=False)
    return config


def skeleton(config: PreTrainedConfig) -> PreTrainedModel:
    """The model with only the shapes of its weights."""
    with _explained(str(config.name_or_path)), torch.device("meta"):
        model: PreTrainedModel = AutoModelForCausalLM.from_config(config)
    return model


def context_length(config: PreTrainedConfig) -> int:
    """The most tokens that the model can read."""
    return getattr(config.get_text_config(), "max_position_embeddings", None) or UNSTATED_CONTEXT


def read_adapter(adapter: Path) -> LoraConfig:
    """The configuration of a LoRA adapter folder."""
    if not adapter.exists():
        hint = " A version is NAME@3, NAME@live or NAME@canary." if "@" in adapter.name else ""
        raise ModelError(f"The adapter {adapter} does not exist.{hint}")
    if (adapter / MLX_ADAPTER_WEIGHTS).is_file() and not (adapter / ADAPTER_WEIGHTS).is_file():
        raise ModelError(
            f"{adapter} is an adapter of mlx-lm. Convert it with: "
            f"ratoon export {adapter} --format peft --output FOLDER"
        )
    for name in ("adapter_config.json", ADAPTER_WEIGHTS):
        if not (adapter / name).is_file():
            raise ModelError(
                f"{adapter} is not a PEFT adapter folder: it has no {name}. "
                "A run keeps its adapter in adapter/, and a fully tuned model/ goes to --model."
            )
    try:
        config = PeftConfig.from_pretrained(str(adapter))
    except (KeyError, TypeError, ValueError) as error:
        raise ModelError(f"{adapter / 'adapter_config.json'} is damaged: {error}") from error
    if not isinstance(config, LoraConfig):
        raise ModelError(f"{adapter} is not a LoRA adapter.")
    return config


def check_adapter(adapter: Path, model: str) -> None:
    """Refuse an adapter that was made for another model."""
    base = read_adapter(adapter).base_model_name_or_path or model
    mismatch = ModelError(f"The adapter {adapter} was made for {base}, and does not fit {model}.")
    # A copy may be of any model, so only its shapes can be held against it.
    copies = any(map(_may_be_a_copy, (base, model)))
    if not copies and base.lower() != model.lower():
        raise mismatch

    modules = skeleton(read_config(model)).named_modules()
    sizes = {name: module.weight.shape for name, module in modules if _is_linear(module)}
    try:
        with safe_open(adapter / ADAPTER_WEIGHTS, "pt") as file:
            shapes = {key: file.get_slice(key).get_shape() for key in list(file.keys())}
    except SafetensorError as error:
        raise ModelError(f"{adapter / ADAPTER_WEIGHTS} is damaged: {error}") from error
    for key, shape in shapes.items():
        if key.endswith(".lora_A.weight"):
            name = key.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
            size = shape[1], shapes[key.replace("lora_A", "lora_B")][0]
            if sorted(size) != sorted(sizes.get(name, ())):
                raise mismatch
    if copies and Path(base).resolve() != Path(model).resolve():
        logger.warning("The adapter was made for %s. %s has the same shapes.", base, model)


def load_base(model: str, dtype: torch.dtype, **options: Any) -> PreTrainedModel:
    """The stock model, with dropout off."""
    with _explained(model):
        loaded: PreTrainedModel = AutoModelForCausalLM.from_pretrained(
            model, dtype=dtype, trust_remote_code=False, **options
        )
    loaded.eval()
    return loaded


def load_model(settings: TorchSettings) -> PreTrainedModel:
    """The base model, with the quicker layers that suit the device. It is not moved there yet."""
    # Updates would round away in bfloat16, so trained weights are float32: an adapter's always
    # are, and a fully tuned model is cast as it computes.
    precision = getattr(torch, settings.precision)
    if settings.qlora:
        model = _load_in_four_bits(settings, precision)
    else:
        model = load_base(settings.model, torch.float32 if settings.tuning == "full" else precision)
    if settings.device == "cpu":
        keep_freed_memory()
        if settings.tuning != "full":
            pack(model)
    if settings.device == "cuda" and model.dtype == precision:
        fuse_norms(model)
    return model


def place(model: torch.nn.Module, settings: TorchSettings) -> None:
    """Move the model to its device."""
    try:
        model.to(settings.device)
    except torch.OutOfMemoryError as error:
        raise ModelError(
            f"The GPU ran out of memory as {settings.model} loaded. End the other programs that "
            "use it, add --qlora, or use a smaller model."
        ) from error


def attach_adapter(model: PreTrainedModel, settings: TorchSettings) -> PeftModel:
    """Add the given adapter to the model, or a new one."""
    config = read_adapter(settings.adapter) if settings.adapter else _lora(model, settings)
    if not settings.qlora:
        fuse_adapter(config)
    config.inference_mode = False
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        if settings.adapter and not settings.reset_adapter:
            adapted = PeftModel.from_pretrained(
                model, settings.adapter, is_trainable=True, config=config
            )
        else:
            adapted = get_peft_model(model, config)
    assert isinstance(adapted, PeftModel)
    return adapted.eval()


def _load_in_four_bits(settings: TorchSettings, precision: torch.dtype) -> PreTrainedModel:
    four_bits = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=precision
    )
    model = load_base(
        settings.model, precision, quantization_config=four_bits, device_map=settings.device
    )
    for layer in model.modules():
        # On such CPUs bitsandbytes would repack the weights for a kernel that has no gradient.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
    return model


def _lora(model: PreTrainedModel, settings: TorchSettings) -> LoraConfig:
    head = model.get_output_embeddings()
    linear = {name: m for name, m in model.named_modules() if _is_linear(m) and m is not head}
    if model.config.model_type in {"mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h"}:
        # These read the output projection's weight directly, which would bypass an adapter.
        linear = {name: m for name, m in linear.items() if not name.endswith("out_proj")}
    depth = model.config.get_text_config().num_hidden_layers
    lowest = max(depth - (settings.lora_layers or depth), 0)
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,  # type: ignore[arg-type]
        target_modules=sorted({name.rpartition(".")[2] for name in linear}),
        layers_to_transform=list(range(lowest, depth)) if lowest else None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in linear.values()),
    )


def _may_be_a_copy(model: str) -> bool:
    return Path(model).is_absolute() or Path(model).is_dir() or model.startswith("mlx-community/")


def _is_linear(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Linear | Conv1D)


@contextmanager
def _explained(model: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"Cannot load the model {model!r}. Give a Hugging Face name that this machine can "
            f"reach, or a folder with a causal language model's config.json and weights. ({reason})"
        ) from error
