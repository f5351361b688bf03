"""The interface that checks and loads a model on a backend, and its PyTorch implementation."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import ClassVar, Literal, cast

from transformers import PreTrainedConfig

from ratoon.backends.settings import ModelConfig
from ratoon.backends.torch import hardware, loading
from ratoon.backends.torch.architecture import stays_quantised
from ratoon.backends.torch.backend import TorchBackend
from ratoon.backends.torch.live import TorchLiveSampler
from ratoon.backends.torch.loading import TorchSettings
from ratoon.config.plugins import BACKENDS, load, require_extra
from ratoon.config.settings import Limits
from ratoon.core.backend import Backend, LiveSampler
from ratoon.core.errors import ConfigError, ModelError
from ratoon.tokens import Renderer


class BackendBuilder(ABC):
    """Checks that a model can run on a backend, and then loads it there.

    Attributes:
        machine: The default model, precision and memory budgets that suit the backend.
        settled: The settings that the backend has filled in or rewritten.
    """

    limits: ClassVar[Limits | None] = None
    """Settings that the backend fixes. A run that changes one is refused before loading."""
    is_hosted: ClassVar[bool] = False
    """The weights and the optimizer are at a service that bills for tokens."""
    settled: Mapping[str, object] = MappingProxyType({})

    def __init__(self, config: ModelConfig) -> None:
        if config.qlora:
            raise ConfigError("--qlora is for --backend cuda or cpu. MLX takes quantised models.")
        self.machine = hardware.detect("cpu")

    def read_config(self, model: str) -> PreTrainedConfig:
        """The configuration of a model that can run here."""
        config = loading.read_config(model)
        if getattr(config, "quantization", None):
            raise ModelError(f"{model} is quantised for MLX. Add --backend mlx.")
        return config

    def fitted(self, model: str, footprint: hardware.Footprint) -> hardware.Hardware:
        """The hardware with memory budgets set for this model. Raises if it cannot fit."""
        config = footprint.skeleton.config
        # The shapes of a model that comes quantised do not tell its size.
        if not (getattr(config, "quantization", None) or stays_quantised(config)):
            self.machine.check_fits(model, footprint)
        return self.machine.fitted(footprint)

    @abstractmethod
    def load(self, settings: TorchSettings, renderer: Renderer) -> Backend:
        """Read the weights."""

    def live(self, settings: TorchSettings, max_length: int) -> LiveSampler:
        """Read the base model's weights for a server, which then loads the versions it needs."""
        raise ConfigError("serve runs on --backend cpu or cuda, with an adapter from any.")


class TorchBuilder(BackendBuilder):
    """PyTorch on the device that is named, or else on the best one present."""

    def __init__(self, config: ModelConfig) -> None:
        if config.qlora:
            require_extra("qlora", "--qlora")
        self.machine = hardware.detect(cast(Literal["cpu", "cuda"] | None, config.backend))

    def load(self, settings: TorchSettings, renderer: Renderer) -> Backend:
        return TorchBackend(settings)

    def live(self, settings: TorchSettings, max_length: int) -> LiveSampler:
        return TorchLiveSampler(settings, max_length)


def backend_builder(config: ModelConfig) -> type[BackendBuilder]:
    """The builder class that ``--backend`` selects."""
    return load(BACKENDS, config.backend) if config.backend else TorchBuilder
