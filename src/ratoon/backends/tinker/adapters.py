"""Turning what Tinker hands over into an adapter that stock PEFT loads."""

import json
import logging
from pathlib import Path

from ratoon.backends.torch import loading
from ratoon.backends.torch.conversion import with_targets
from ratoon.core.errors import ModelError

logger = logging.getLogger(__name__)


def make_stock(folder: Path, model: str) -> None:
    """Rewrite a download under the model's own names. One that does not fit is kept as it came."""
    file = folder / "adapter_config.json"
    config = json.loads(file.read_bytes()) | {"base_model_name_or_path": model}
    file.write_text(json.dumps(config, indent=2))
    loading.adapter_shapes(folder)  # a damaged download is an error
    try:
        outline = loading.skeleton(loading.read_config(model))
        adapter = loading.own_adapter(folder, outline)
        if key := loading.misfit(adapter, outline):
            raise ModelError(f"{model} has no place for {key} in transformers.")
    except ModelError as error:
        logger.warning("The adapter is kept as it came, and runs only on Tinker. %s", error)
        return
    # Tinker's config names fewer modules than it has tensors for.
    loading.write_adapter(with_targets(adapter, outline), folder)
