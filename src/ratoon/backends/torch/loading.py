"""Loading a model and its adapters, and checking both before any weights are read."""

import copy
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, cast

import torch
from peft import (
    LoraConfig,
    PeftConfig,
    PeftModel,
    get_peft_model,
    set_peft_model_state_dict,
)
from peft.tuners.lora import LoraLayer
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    BitsAndBytesConfig,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)

from ratoon.backends.memory import exhausted, needing_memory
from ratoon.backends.torch.architecture import (
    check_architecture,
    is_unpacked,
    own_class,
    text_path,
)
from ratoon.backends.torch.conversion import PREFIX, Adapter, converted
from ratoon.backends.torch.hardware import keep_freed_memory
from ratoon.backends.torch.layers import FusedLora, freeze_linears, fuse_adapter
from ratoon.backends.torch.targets import new_adapter
from ratoon.backends.torch.vocabulary import Shapes, check_tokens, fit_embeddings, rows_of
from ratoon.core.errors import ModelError

logger = logging.getLogger(__name__)

ADAPTER_WEIGHTS = "adapter_model.safetensors"
MLX_ADAPTER_WEIGHTS = "adapters.safetensors"

UNSTATED_CONTEXT = 2**20
"""For architectures, such as recurrent ones, that state no limit."""

_INITS_THAT_KEEP_BASE = (True, False, "gaussian", "eva", "orthogonal")
"""Other LoRA initialisations, such as PiSSA, may rewrite the base weights on loading."""
_SPARE_COPIES = (".original_module.", ".modules_to_save.", "lm_head.token_adapter.")
"""Duplicates of a resized or tied layer, which PEFT saves but never loads under these names."""


@dataclass(frozen=True, kw_only=True)
class TorchSettings:
    """Everything that a `TorchBackend` is built from."""

    model: str
    """A hub name or a folder."""
    adapter: Path | None = None
    """A PEFT folder to start from. Its own rank, alpha and layers then apply."""
    reset_adapter: bool = False
    """Take only the shape of ``adapter``, and start its weights afresh."""
    tuning: Literal["lora", "full", "none"] = "lora"
    lora_rank: int = 16
    lora_alpha: float = 32.0
    lora_layers: int | None = None
    """Adapt at most this many layers, from the top."""
    lora_targets: tuple[str, ...] = ()
    """Adapt these parts of each layer, or else its linear layers."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    device: Literal["cpu", "cuda"] = "cpu"
    precision: Literal["float32", "bfloat16"] = "float32"
    qlora: bool = False
    """Keep the frozen weights in four bits."""
    prefix_tree: bool = True
    cuda_graphs: bool = True
    token_budget: int = 1024
    """Tokens in one forward pass."""
    cache_tokens: int = 16384
    """Tokens whose keys and values are decoded against at once, and kept for later turns."""
    seed: int = 0


def read_config(model: str) -> PreTrainedConfig:
    """The configuration of a hub model or a folder."""
    with _explained(model):
        config: PreTrainedConfig = AutoConfig.from_pretrained(model, trust_remote_code=False)
    return config


def skeleton(config: PreTrainedConfig) -> PreTrainedModel:
    """The model with only the shapes of its weights."""
    check_architecture(config)
    with _explained(str(config.name_or_path)), torch.device("meta"):
        model: PreTrainedModel = own_class(config).from_config(config)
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
    if config.alora_invocation_tokens:
        raise ModelError(f"{adapter} is an activated LoRA, which Ratoon cannot switch on.")
    return config


def adapter_shapes(adapter: Path) -> Shapes:
    try:
        with safe_open(adapter / ADAPTER_WEIGHTS, "pt") as file:
            return {key: file.get_slice(key).get_shape() for key in list(file.keys())}
    except SafetensorError as error:
        raise ModelError(f"{adapter / ADAPTER_WEIGHTS} is damaged: {error}") from error


def own_adapter(adapter: Path, model: PreTrainedModel, *, only_shapes: bool = False) -> Adapter:
    """An adapter's config and tensors, under the names of the model's own class."""
    config, shapes = read_adapter(adapter), adapter_shapes(adapter)
    if only_shapes:
        tensors = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
    else:
        tensors = load_file(adapter / ADAPTER_WEIGHTS)
    try:
        return converted(Adapter(config, tensors), model)
    except RuntimeError as error:
        if exhausted(error):
            raise
        raise ModelError(f"The adapter {adapter} is damaged: {error}") from error


def write_adapter(adapter: Adapter, folder: Path) -> None:
    adapter.config.save_pretrained(str(folder))
    save_file(adapter.tensors, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})


def leaves_base_alone(adapter: Path) -> bool:
    """False for an adapter that brings whole layers, such as embeddings, or rewrites them."""
    config = read_adapter(adapter)
    harmless = config.init_lora_weights in _INITS_THAT_KEEP_BASE and not config.layer_replication
    return harmless and all(".lora_" in key for key in adapter_shapes(adapter))


def check_adapter(adapter: Path, model: str) -> None:
    """Refuse an adapter that was made for another model, or for tokens that it cannot read."""
    config = read_adapter(adapter)
    base = config.base_model_name_or_path or model
    mismatch = ModelError(f"The adapter {adapter} was made for {base}, and does not fit {model}.")
    # A local folder or a mirror can have any name, so only its shapes can be checked.
    copies = any(map(_may_be_a_copy, (base, model)))
    if not copies and base.lower() != model.lower():
        raise mismatch

    outline = skeleton(read_config(model))
    own = own_adapter(adapter, outline, only_shapes=True)
    _fit_embeddings(outline, adapter, own)
    if key := misfit(own, outline):
        raise ModelError(f"{mismatch} That has no place for {key}.")
    check_tokens(model, adapter, rows_of(outline))
    if copies and Path(base).resolve() != Path(model).resolve():
        logger.warning("The adapter was made for %s. %s has the same shapes.", base, model)


def misfit(adapter: Adapter, model: PreTrainedModel) -> str | None:
    """A tensor for which the model has no matrix of the same size, if there is one."""
    modules = dict(model.named_modules())
    for key, down in adapter.tensors.items():
        if not key.endswith(".lora_A.weight"):
            continue
        name = key.removeprefix(PREFIX).removesuffix(".lora_A.weight").replace(".base_layer", "")
        module, up = modules.get(name), adapter.tensors.get(key.replace("lora_A", "lora_B"))
        if module is None or up is None:
            return key
        sizes = [sorted(weight.shape[-2:]) for weight in module.parameters(recurse=False)]
        if down.ndim == 2 and sorted([down.shape[1], up.shape[0]]) not in sizes:
            return key
    return None


def load_base(model: str, dtype: torch.dtype, **options: Any) -> PreTrainedModel:
    """The stock model in the checkpoint's own class, with dropout off."""
    config = read_config(model)
    check_architecture(config)
    if is_unpacked(config):
        config.quantization_config["dequantize"] = True
    with _explained(model):
        loaded, report = own_class(config).from_pretrained(
            model,
            config=config,
            dtype=dtype,
            trust_remote_code=False,
            output_loading_info=True,
            **options,
        )
    # transformers only warns of a missing weight, and leaves it random. No picture is ever read.
    needed = text_path(loaded), "lm_head."
    if missing := sorted(key for key in report["missing_keys"] if key.startswith(needed)):
        raise ModelError(f"{model} lacks {len(missing)} of its weights, such as {missing[0]}.")
    return cast(PreTrainedModel, loaded.eval())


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
            freeze_linears(model)
    return model


def save_model(model: PreTrainedModel, folder: Path) -> None:
    """Save a whole model, with its generation config unchanged even if it fails validation."""
    generation, model.generation_config = model.generation_config, GenerationConfig()
    try:
        model.save_pretrained(folder)
    finally:
        model.generation_config = generation
    generation.to_json_file(folder / "generation_config.json")


def room_to_load(settings: TorchSettings) -> AbstractContextManager[None]:
    """A context that turns running out of memory during loading into advice."""
    advice = f"End the other programs that use it, or use {lighter(settings)}."
    return needing_memory(f"as {settings.model} loaded", advice, ModelError)


def lighter(settings: TorchSettings) -> str:
    """The flags that would save memory, as a phrase for an error message."""
    flags = {
        "--lora": settings.tuning == "full",
        "--precision bfloat16": settings.precision == "float32" and settings.tuning != "full",
        "--qlora": not settings.qlora and settings.tuning != "full",
    }
    ways = ", ".join(flag for flag, helps in flags.items() if helps)
    return f"{ways} or a smaller model" if ways else "a smaller model"


def attach_adapter(model: PreTrainedModel, settings: TorchSettings) -> PeftModel:
    """Add the given adapter to the model, or a new one."""
    folder = settings.adapter
    given = own_adapter(folder, model) if folder else None
    shape = settings.lora_targets, settings.lora_rank, settings.lora_alpha, settings.lora_layers
    config = given.config if given else new_adapter(model, *shape)
    if not settings.qlora:
        fuse_adapter(config)
    config.inference_mode = False
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        if folder and given:
            if not settings.reset_adapter:
                return load_adapter(model, folder, given)
            _check_resettable(model, folder, given)
        adapted = get_peft_model(model, config)
    assert isinstance(adapted, PeftModel)
    return adapted.eval()


def load_adapter(model: PreTrainedModel, folder: Path, adapter: Adapter) -> PeftModel:
    """Put all of the tensors of an `own_adapter` into the model, or raise."""
    _fit_embeddings(model, folder, adapter)
    try:
        adapted = PeftModel(model, adapter.config)
        placed: Any = set_peft_model_state_dict(adapted, dict(adapter.tensors))
    except (LookupError, RuntimeError, TypeError, ValueError) as error:
        if exhausted(error):
            raise
        reason = " ".join(str(error).strip().splitlines()[:2])
        raise ModelError(f"Cannot load the adapter {folder}: {reason}") from error
    # PEFT passes over tensors that the config has no place for, and leaves missing ones random.
    if lost := [key for key in placed.unexpected_keys if not any(c in key for c in _SPARE_COPIES)]:
        raise ModelError(
            f"PEFT would leave out {len(lost)} tensors of {folder}, such as {lost[0]}. "
            "Name their modules under target_modules in its adapter_config.json."
        )
    if missing := [key.replace(".default", "") for key in placed.missing_keys if ".lora_" in key]:
        raise ModelError(f"The adapter {folder} is damaged: it lacks {missing[0]}.")
    if not all(torch.isfinite(weight).all() for weight in adapter.tensors.values()):
        raise ModelError(f"The adapter {folder} is damaged: some weights are not numbers.")
    return adapted.eval()


def merge(adapted: PeftModel) -> PreTrainedModel:
    """Fold the adapter into the weights."""
    model: Any = adapted.get_base_model()
    layers: Any = model.get_input_embeddings(), model.get_output_embeddings()
    if any(isinstance(layer, LoraLayer) for layer in layers):
        # Were they left tied, each would get the other's update too.
        head = getattr(layers[1], "base_layer", layers[1])
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = False
        model.config.get_text_config().tie_word_embeddings = False
    merged: PreTrainedModel = adapted.merge_and_unload()
    return merged


def _fit_embeddings(model: PreTrainedModel, folder: Path, adapter: Adapter) -> None:
    shapes = {key: tensor.shape for key, tensor in adapter.tensors.items()}
    fit_embeddings(model, folder, adapter.config, shapes)


def _check_resettable(model: PreTrainedModel, folder: Path, adapter: Adapter) -> None:
    before = rows_of(model)
    _fit_embeddings(model, folder, adapter)
    if rows_of(model) != before:
        raise ModelError(f"--reset-adapter would lose the embeddings of the tokens of {folder}.")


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


def _may_be_a_copy(model: str) -> bool:
    mirrors = "mlx-community/", "unsloth/"
    return Path(model).is_absolute() or Path(model).is_dir() or model.startswith(mirrors)


@contextmanager
def _explained(model: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        if exhausted(error):
            raise
        if "trust_remote_code" in str(error):
            raise ModelError(
                f"{model} needs code of its own, which Ratoon does not run. "
                "A newer transformers may know its architecture."
            ) from error
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"Cannot load the model {model!r}. Give a Hugging Face name that this machine can "
            f"reach, or a folder with a causal language model's config.json and weights. ({reason})"
        ) from error


def adapted(base: PreTrainedModel, adapter: Path, settings: TorchSettings) -> PreTrainedModel:
    """The base model with an adapter on it. The base itself is left as it is.

    Raises:
        ModelError: The adapter is damaged or does not fit.
    """
    try:
        check_adapter(adapter, settings.model)
        borrows = leaves_base_alone(adapter)
        borrowed = {id(weight): weight for weight in base.parameters()} if borrows else {}
        model = copy.deepcopy(base, borrowed)
        attach_adapter(model, replace(settings, adapter=adapter))
    except (LookupError, OSError, RuntimeError, TypeError, ValueError) as error:
        if exhausted(error):
            raise
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(f"Cannot load the adapter {adapter}: {reason}") from error

    for layer in model.modules():
        if isinstance(layer, FusedLora) and not layer.lora_variant:  # avoids a cast at each step
            layer.lora_A.to(base.dtype)
            layer.lora_B.to(base.dtype)
    return model
