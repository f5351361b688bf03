"""The settings of `export_adapter`."""

from pathlib import Path
from typing import Literal

from ratoon.store.settings import RegistryConfig

ExportFormat = Literal["peft", "merged", "mlx", "gguf"]


class ExportConfig(RegistryConfig):
    """What is written."""

    format: ExportFormat = "peft"
    """The adapter for PEFT or mlx-lm, or a whole model for transformers or llama.cpp."""
    output: Path | None = None
    """A new folder, or for GGUF also a new file that ends in .gguf."""
    dtype: Literal["float32", "float16", "bfloat16"] | None = None
    """Of a whole model. By default 16 bits if the training survives in them, and else 32."""
    model: str | None = None
    """The adapter's base, as a hub name or a folder, if it is not where the adapter says."""
