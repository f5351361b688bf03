"""The folders that PEFT, `transformers` and mlx-lm read. None of them needs MLX to be written."""

import json
import logging
import re
import shutil
import warnings
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from peft import LoraConfig, PeftModel
from peft.utils.other import get_pattern_key
from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

from ratoon.backends.torch.conversion import Adapter, mlx_name
from ratoon.backends.torch.loading import (
    ADAPTER_WEIGHTS,
    MLX_ADAPTER_WEIGHTS,
    adapter_shapes,
    load_base,
    own_adapter,
    read_adapter,
    read_config,
    save_model,
    skeleton,
    write_adapter,
)
from ratoon.backends.torch.vocabulary import fit_embeddings
from ratoon.core.errors import ConfigError, ModelError
from ratoon.core.validation import first_fault
from ratoon.export.companions import complete
from ratoon.export.exporter import Trained

logger = logging.getLogger(__name__)

_CONFIG = "adapter_config.json"
_PEFT_NAME = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_MLX_NAME = re.compile(r"(.+)\.lora_([ab])")


class PeftFormat:
    """The adapter alone, under the names of the checkpoint's own class."""

    dtypes = ("float32",)

    def __init__(self, trained: Trained) -> None:
        if not trained.adapter:
            raise ConfigError(
                f"{trained.model} is a whole model and has no adapter. Use --format merged or gguf."
            )
        self._trained, self._adapter = trained, trained.adapter

    def write(self, folder: Path, dtype: str) -> None:
        adapter = _own(self._adapter, self._trained.model)
        adapter.config.base_model_name_or_path = self._trained.model
        write_adapter(adapter, folder)
        if (generation := self._adapter / "generation_config.json").is_file():
            shutil.copyfile(generation, folder / generation.name)
        self._trained.renderer.save(folder)

    def read(self, folder: Path) -> torch.nn.Module:
        model = load_base(self._trained.model, torch.float32)
        fit_embeddings(model, folder, read_adapter(folder), adapter_shapes(folder))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Found unexpected adapter keys")  # spare copies
            return PeftModel.from_pretrained(model, folder, torch_device="cpu")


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
        for base in filter(None, dict.fromkeys([self._trained.model, self._trained.untrained])):
            complete(folder, base)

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
        self._trained, self._adapter = trained, _own(trained.adapter, trained.model)
        if self._adapter.config.target_parameters:
            raise ModelError(
                f"{trained.adapter} adapts experts, which do not convert to mlx-lm's. "
                "Use --format merged."
            )
        self._matrices = _matrices(self._adapter.tensors, _PEFT_NAME, trained.adapter)

    def write(self, folder: Path, dtype: str) -> None:
        config, shape = self._adapter.config, read_config(self._trained.model)
        # mlx-lm has one rank and one scale, so a layer with others is padded and rescaled.
        rank = max(m.shape[1] for (_, side), m in self._matrices.items() if side == "A")
        scale = _scale(config, "")
        tensors = {}
        for (path, side), matrix in self._matrices.items():
            name = f"{mlx_name(path, shape)}.lora_{side.lower()}"
            if side == "A":
                tensors[name] = pad(matrix, (0, rank - matrix.shape[1]))
            else:
                tensors[name] = pad(matrix, (0, 0, 0, rank - len(matrix)))
                tensors[name] *= _scale(config, path) / scale
        save_file(tensors, folder / MLX_ADAPTER_WEIGHTS)
        keys = sorted({name.rpartition(".")[0] for name in tensors})  # whole paths
        lora = {"rank": rank, "scale": scale, "dropout": 0.0, "keys": keys}
        own = {"model": self._trained.model, "fine_tune_type": "lora", "lora_parameters": lora}
        depth = shape.get_text_config().num_hidden_layers
        (folder / _CONFIG).write_text(json.dumps(own | {"num_layers": depth}, indent=2))
        self._trained.renderer.save(folder)

    def read(self, folder: Path) -> torch.nn.Module:
        if find_spec("mlx_lm"):
            from ratoon.export.mlx_reader import MlxReader

            return MlxReader(self._trained.model, folder)
        logger.warning("Without the extra mlx, the export is checked in PEFT and not in mlx-lm.")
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
    try:
        matrices = _matrices(load_file(source / MLX_ADAPTER_WEIGHTS), _MLX_NAME, source)
    except SafetensorError as error:
        raise ModelError(f"{source / MLX_ADAPTER_WEIGHTS} is damaged: {error}") from error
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


def _own(adapter: Path, model: str) -> Adapter:
    return own_adapter(adapter, skeleton(read_config(model)))


def _scale(config: LoraConfig, path: str) -> float:
    """What PEFT multiplies the update of a module by."""
    ranks, alphas = config.rank_pattern or {}, config.alpha_pattern or {}
    rank = ranks.get(get_pattern_key(list(ranks), path), config.r)
    alpha = alphas.get(get_pattern_key(list(alphas), path), config.lora_alpha)
    return float(alpha / (rank**0.5 if config.use_rslora else rank))


def _matrices(
    tensors: Mapping[str, torch.Tensor], names: re.Pattern[str], folder: Path
) -> dict[tuple[str, ...], torch.Tensor]:
    """LoRA matrices by (layer, A or B), transposed to convert between PEFT and MLX."""
    matrices = {}
    for name, tensor in tensors.items():
        if not (match := names.fullmatch(name)) or tensor.ndim != 2:
            raise ModelError(f"{folder} holds {name}, and only plain LoRA converts.")
        matrices[match.groups()] = tensor.float().T.contiguous()
    return matrices
