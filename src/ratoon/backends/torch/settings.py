"""What to load, and how."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal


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
