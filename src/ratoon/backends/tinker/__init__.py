"""The backend for Tinker's cloud. Its modules need the `tinker` extra, and its builder does not."""

import logging
from dataclasses import replace

from transformers import PreTrainedConfig

from ratoon.backends.builder import BackendBuilder
from ratoon.backends.settings import REMOTE_LIMITS, ModelConfig, TuningConfig
from ratoon.backends.torch import hardware, loading
from ratoon.backends.torch.loading import TorchSettings
from ratoon.config.plugins import require_extra
from ratoon.config.settings import Limits
from ratoon.core.backend import Backend
from ratoon.tokens import Renderer

logger = logging.getLogger(__name__)

DEFAULT_MODEL = "Qwen/Qwen3.5-4B"
DEFAULT_TIMEOUT = 7200.0
"""Tinker may queue a request for long, and its SDK waits an hour for a bill to be paid."""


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
        from ratoon.backends.tinker.service import TinkerLink, TinkerService, hub_name

        if config.adapter:
            TinkerLink.read(config.adapter)
        self.machine = replace(self.machine, model=DEFAULT_MODEL, work=hardware.GPU_WORK)
        timeout = config.stated().get("remote_timeout", DEFAULT_TIMEOUT)
        self._service, self._config = TinkerService(timeout), config
        name = config.model and hub_name(config.model)  # all but Tinker know the model by this
        self._variant = config.model if config.model != name else None
        self.settled = {"remote_timeout": timeout, "model": name}

    def read_config(self, model: str) -> PreTrainedConfig:
        """The context is Tinker's, which may be shorter or longer than the model's own."""
        max_length, training = self._config.max_length, isinstance(self._config, TuningConfig)
        self._offered = self._service.find_model(self._variant or model, max_length, training)
        if self._offered.model_name != model:
            logger.info("On Tinker this is %s, which has its own price.", self._offered.model_name)
        shape = super().read_config(model)
        self._context = self._offered.max_context_length or loading.context_length(shape)
        shape.get_text_config().max_position_embeddings = self._context
        return shape

    def fitted(self, model: str, footprint: hardware.Footprint) -> hardware.Hardware:
        return self.machine

    def load(self, settings: TorchSettings, renderer: Renderer) -> Backend:
        from ratoon.backends.tinker.backend import TinkerBackend

        settings = replace(settings, model=str(self._offered.model_name))
        return TinkerBackend(self._service, settings, self._context, renderer.decode)
