"""The backend for Tinker's cloud. Its modules need the `tinker` extra, and its builder does not."""

from dataclasses import replace

from transformers import PreTrainedConfig

from ratoon.backends.builder import BackendBuilder
from ratoon.backends.settings import REMOTE_LIMITS, ModelConfig
from ratoon.backends.torch import hardware, loading
from ratoon.backends.torch.loading import TorchSettings
from ratoon.config.plugins import require_extra
from ratoon.config.settings import Limits
from ratoon.core.backend import Backend
from ratoon.tokens import Renderer

DEFAULT_MODEL = "Qwen/Qwen3.5-4B"


class TinkerBuilder(BackendBuilder):
    """Tinker trains adapters of one shape with one optimizer, on the models that it hosts."""

    is_hosted = True
    limits = Limits(
        "Tinker",
        REMOTE_LIMITS
        | {
            "lora_alpha": 32.0,
            "lora_layers": None,
            "lora_targets": (),
            "reset_adapter": False,
            "optimizer": "adamw",
            "entropy_bonus": 0.0,
            "precision": None,
            "sampler": None,
        },
    )

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        require_extra("tinker", "--backend tinker")
        from ratoon.backends.tinker.service import TinkerLink, TinkerService

        if config.adapter:
            TinkerLink.read(config.adapter)
        self.machine = replace(self.machine, model=DEFAULT_MODEL, work=hardware.GPU_WORK)
        self._service = TinkerService(config.remote_timeout)

    def read_config(self, model: str) -> PreTrainedConfig:
        self._service.check_model(model)
        return super().read_config(model)

    def fitted(self, model: str, footprint: hardware.Footprint) -> hardware.Hardware:
        return self.machine

    def load(self, settings: TorchSettings, renderer: Renderer) -> Backend:
        from ratoon.backends.tinker.backend import TinkerBackend

        context = loading.context_length(loading.read_config(settings.model))
        return TinkerBackend(self._service, settings, context, renderer.decode)
