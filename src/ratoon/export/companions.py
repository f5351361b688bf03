"""What other programs need of a whole model's folder, and `transformers` does not save."""

import json
import re
import shutil
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors import safe_open
from safetensors.torch import save_file

from ratoon.backends.torch.architecture import older_rope
from ratoon.backends.torch.loading import read_config
from ratoon.core.errors import ModelError

_FILES = (
    "tokenizer.model",
    "tekken.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
"""llama.cpp's converter reads the first two, and vLLM the others of a multimodal model."""
_WEIGHTS = "model*.safetensors"
_STALE = ("quantization_config", "torch_dtype")


def complete(folder: Path, base: str) -> None:
    """Add to a saved model what its base has beside the weights that `transformers` loads."""
    source = Path(base)
    if not source.is_dir():
        try:
            source = Path(
                snapshot_download(base, allow_patterns=["config.json", _WEIGHTS, *_FILES])
            )
        except OSError as error:
            raise ModelError(f"Cannot fetch the files of {base} for the export: {error}") from error
    for name in _FILES:
        if (source / name).is_file() and not (folder / name).exists():
            shutil.copyfile(source / name, folder / name)

    original, saved = (json.loads((f / "config.json").read_bytes()) for f in (source, folder))
    # transformers rewrites keys such as rope_theta, and mlx-lm then silently assumes a default.
    texts = original.get("text_config", original), saved.get("text_config", saved)
    for old, new in [texts, (original, saved)] if "text_config" in saved else [texts]:
        new.update({key: old[key] for key in old.keys() - new.keys() - set(_STALE)})
    shape = read_config(str(folder))
    saved = older_rope(shape) | saved
    (folder / "config.json").write_text(json.dumps(saved, indent=2, sort_keys=True))
    _add_draft_layers(folder, source, shape.get_text_config().num_hidden_layers)


def _add_draft_layers(folder: Path, source: Path, depth: int) -> None:
    """Copy the layers for multi-token prediction. llama.cpp's converter fails without them."""
    drafting, tensors = re.compile(rf"(model\.)?mtp\.|model\.layers\.{depth}\."), {}
    for key, file in _weight_map(source).items():
        if drafting.match(key):
            with safe_open(source / file, "pt") as shard:
                tensors[key] = shard.get_tensor(key)
    if not tensors or tensors.keys() & _weight_map(folder).keys():
        return
    if (single := folder / "model.safetensors").exists():  # beside it, no index would be read
        single.rename(folder / "model-00001-of-00001.safetensors")
    save_file(tensors, folder / "model-mtp.safetensors", metadata={"format": "pt"})
    size = sum(file.stat().st_size for file in folder.glob(_WEIGHTS))
    index = {"metadata": {"total_size": size}, "weight_map": _weight_map(folder)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _weight_map(folder: Path) -> dict[str, str]:
    """The file of each tensor."""
    files: dict[str, str] = {}
    for file in sorted(folder.glob(_WEIGHTS)):
        with safe_open(file, "pt") as shard:
            files |= dict.fromkeys(shard.keys(), file.name)
    return files
