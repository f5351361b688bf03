"""The GPU profiles of ``@elizaos/training``, read as settings."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ratoon.core.errors import ConfigError
from ratoon.core.text_files import read_text
from ratoon.workflows.settings.layers import overlay, validate
from ratoon.workflows.settings.train import TrainConfig

logger = logging.getLogger(__name__)

FOLDER = Path("config", "profiles")

_ONLY_WORDS = ("name", "notes")
_REPLACED = {
    "use_flash_attention": "Ratoon has its own attention",
    "training_gpu": "choose the GPU with CUDA_VISIBLE_DEVICES",
    "vllm_gpu": "start vLLM yourself on that GPU, and add --skip-services",
    "tensor_parallel_size": "start vLLM yourself with it, and add --skip-services",
}


def under_profile(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, laid over those of the profile that they name."""
    own = {name: value for name, value in settings.items() if name != "profile"}
    return overlay(_read(Path(settings["profile"])), own) if "profile" in settings else own


def _read(given: Path) -> dict[str, Any]:
    path = given if given.is_file() else FOLDER / f"{given}.json"
    if not path.is_file():
        names = ", ".join(sorted(file.stem for file in FOLDER.glob("*.json"))) or "none"
        raise ConfigError(
            f"--profile {given} is no file, and no name in {FOLDER} (which has {names}). "
            "Without a profile, Ratoon fits its memory budgets to the GPU."
        )
    try:
        profile = {**json.loads(read_text(path))}
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not a JSON object: {error}") from None
    for name in filter(profile.__contains__, _REPLACED):
        logger.warning("%s: %s has no effect: %s.", path, name, _REPLACED[name])
    settings = {
        "max_length" if name == "max_token_length" else name: value
        for name, value in profile.items()
        if name not in (*_ONLY_WORDS, *_REPLACED) and value is not None
    }
    if settings.get("vllm_gpu_memory") == 0:  # a profile for a machine without a GPU
        del settings["vllm_gpu_memory"]
    return validate(TrainConfig, settings, path).model_dump(exclude_unset=True)
