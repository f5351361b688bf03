"""The folders that PEFT, `transformers` and mlx-lm read. None of them needs MLX."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from peft import LoraConfig
from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from ratoon.backends.torch.loading import (
    ADAPTER_WEIGHTS,
    MLX_ADAPTER_WEIGHTS,
    load_base,
    read_adapter,
    read_config,
    save_model,
)
from ratoon.core.errors import ConfigError, ModelError
from ratoon.core.validation import first_fault
from ratoon.export.exporter import Trained

_CONFIG = "adapter_config.json"
_PEFT_NAME = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_MLX_NAME = re.compile(r"(.+)\.lora_([ab])")


class PeftFormat:
    """The adapter alone, with its tensors as they are."""

    dtypes = ("float32",)

    def __init__(self, trained: Trained) -> None:
        if not trained.adapter:
            raise ConfigError(
                f"{trained.model} is a whole model and has no adapter. Use --format merged or gguf."
            )
        self._trained, self._adapter = trained, trained.adapter

    def write(self, folder: Path, dtype: str) -> None:
        config = read_adapter(self._adapter)
        config.base_model_name_or_path = self._trained.model
        config.save_pretrained(str(folder))
        shutil.copyfile(self._adapter / ADAPTER_WEIGHTS, folder / ADAPTER_WEIGHTS)
        if (generation := self._adapter / "generation_config.json").is_file():
            shutil.copyfile(generation, folder / generation.name)
        self._trained.renderer.save(folder)

    def read(self, folder: Path) -> torch.nn.Module:
        return replace(self._trained, adapter=folder).load()


class MergedFormat:
    """A whole model. It is merged in float32, and rounded once as it is written."""

    def __init__(self, trained: Trained) -> None:
        self._trained = trained
        own = str(trained.shape().dtype or "float32").removeprefix("torch.")
        self.dtypes = tuple(dict.fromkeys([own, "float32"]))

    def write(self, folder: Path, dtype: str) -> None:
        model, renderer = self._trained.merged(), self._trained.renderer
        model.generation_config.eos_token_id = list(renderer.stop_tokens)
        if renderer.labels:  # a classifier should give its likeliest label, and not draw one
            model.generation_config.update(do_sample=False, repetition_penalty=1.0)
        save_model(model.to(getattr(torch, dtype)), folder)
        renderer.save(folder)

    def read(self, folder: Path) -> torch.nn.Module:
        return load_base(str(folder), torch.float32)


class _Lora(BaseModel):
    rank: PositiveInt
    scale: PositiveFloat
    """Equal to PEFT's alpha / rank."""


class _MlxConfig(BaseModel):
    model: str | None = None
    lora_parameters: _Lora


class MlxFormat:
    """The adapter alone, for ``mlx_lm.load(model, adapter_path=...)``."""

    dtypes = ("float32",)

    def __init__(self, trained: Trained) -> None:
        if not trained.adapter:
            raise ConfigError(
                f"{trained.model} is a whole model, which mlx-lm reads as it is. "
                "Use --format merged."
            )
        self._trained, self._adapter = trained, trained.adapter

    def write(self, folder: Path, dtype: str) -> None:
        config = read_adapter(self._adapter)
        matrices = _transposed_matrices(self._adapter / ADAPTER_WEIGHTS, _PEFT_NAME)
        tensors = {f"{path}.lora_{side.lower()}": m for (path, side), m in matrices.items()}
        save_file(tensors, folder / MLX_ADAPTER_WEIGHTS)
        lora = {
            "rank": config.r,
            "scale": config.lora_alpha / (config.r**0.5 if config.use_rslora else config.r),
            "dropout": 0.0,
            "keys": sorted({path for path, _ in matrices}),  # whole paths, in whichever layers
        }
        own = {"model": self._trained.model, "fine_tune_type": "lora", "lora_parameters": lora}
        depth = read_config(self._trained.model).get_text_config().num_hidden_layers
        (folder / _CONFIG).write_text(json.dumps(own | {"num_layers": depth}, indent=2))
        self._trained.renderer.save(folder)

    def read(self, folder: Path) -> torch.nn.Module:
        with TemporaryDirectory() as scratch:
            to_peft(folder, Path(scratch), self._trained.model)
            return replace(self._trained, adapter=Path(scratch)).load()


def to_peft(source: Path, folder: Path, model: str | None) -> None:
    """Write an adapter of mlx-lm into a folder as PEFT's. ``model`` replaces the one it names."""
    try:
        config = _MlxConfig.model_validate_json((source / _CONFIG).read_bytes())
    except ValidationError as error:
        raise ModelError(str(first_fault(error, str(source / _CONFIG)))) from None
    if not (base := model or config.model):
        raise ConfigError(f"{source} does not name its base model. Give it as --model.")
    matrices = _transposed_matrices(source / MLX_ADAPTER_WEIGHTS, _MLX_NAME)
    save_file(
        {
            f"base_model.model.{path}.lora_{side.upper()}.weight": matrix
            for (path, side), matrix in matrices.items()
        },
        folder / ADAPTER_WEIGHTS,
    )
    lora = config.lora_parameters
    LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=base,
        r=lora.rank,
        lora_alpha=lora.scale * lora.rank,  # type: ignore[arg-type]
        target_modules=sorted({path for path, _ in matrices}),
    ).save_pretrained(str(folder))


def _transposed_matrices(file: Path, names: re.Pattern[str]) -> dict[tuple[str, ...], torch.Tensor]:
    """A file's LoRA matrices by (layer, A or B), transposed to convert between PEFT and MLX."""
    try:
        tensors = load_file(file)
    except SafetensorError as error:
        raise ModelError(f"{file} is damaged: {error}") from error
    matrices = {}
    for name, tensor in tensors.items():
        if not (match := names.fullmatch(name)) or tensor.ndim != 2:
            raise ModelError(f"{file} holds {name}, and only plain LoRA converts.")
        matrices[match.groups()] = tensor.float().T.contiguous()
    return matrices
