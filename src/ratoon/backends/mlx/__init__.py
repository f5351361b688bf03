"""The backend for Apple silicon. Its modules need the `mlx` extra, and its builder does not."""

from transformers import PreTrainedConfig

from ratoon.backends.builder import BackendBuilder
from ratoon.backends.settings import ModelConfig
from ratoon.backends.torch import loading
from ratoon.backends.torch.loading import TorchSettings
from ratoon.config.plugins import require_extra
from ratoon.config.settings import Limits
from ratoon.core.backend import Backend
from ratoon.core.errors import ModelError
from ratoon.tokens import Renderer


class MlxBuilder(BackendBuilder):
    """MLX trains adapters, also on a model that was quantised for it.

    To use such an adapter on torch, give the unquantised model as ``--model``.
    """

    limits = Limits("MLX", {"lora": True})

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        require_extra("mlx", "--backend mlx")
        from ratoon.backends.mlx.model import detect

        self.machine = detect()

    def read_config(self, model: str) -> PreTrainedConfig:
        config = loading.read_config(model)
        text, advice = config.get_text_config(), "Use --backend cpu or cuda."
        if set(getattr(text, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
            raise ModelError(f"{model} has layers other than attention. {advice}")
        if getattr(text, "num_kv_shared_layers", 0):
            raise ModelError(f"The layers of {model} share their keys and values. {advice}")
        return config

    def load(self, settings: TorchSettings, renderer: Renderer) -> Backend:
        from ratoon.backends.mlx.backend import MlxBackend

        return MlxBackend(settings)
