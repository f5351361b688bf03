"""The PyTorch backend: a stock `transformers` model, run over prefix trees."""

from ratoon.backends.torch.backend import TorchBackend
from ratoon.backends.torch.live import TorchLiveSampler
from ratoon.backends.torch.settings import TorchSettings

__all__ = ["TorchBackend", "TorchLiveSampler", "TorchSettings"]
