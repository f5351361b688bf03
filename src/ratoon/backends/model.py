"""From settings to a checked model: its renderer, its size, and the backend that runs it."""

import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar

from transformers import PreTrainedModel

from ratoon.backends.builder import backend_builder
from ratoon.backends.settings import ModelConfig, TuningConfig
from ratoon.backends.torch import loading
from ratoon.backends.torch.architecture import check_quantisation, expert_weights
from ratoon.backends.torch.hardware import Footprint
from ratoon.backends.torch.loading import TorchSettings
from ratoon.backends.torch.targets import new_adapter
from ratoon.core.backend import Backend, LiveSampler, Sampling
from ratoon.core.errors import ModelError
from ratoon.core.files import read_text
from ratoon.store.runs import find_registered, is_adapter, locate_model, weights_in
from ratoon.store.settings import StoreConfig
from ratoon.tokens import Renderer

logger = logging.getLogger(__name__)


Config = TypeVar("Config", bound=ModelConfig)

_HARDWARE_SETTINGS = ("precision", "token_budget", "cache_tokens")


@dataclass(frozen=True)
class Capacity:
    """Facts about the model and the hardware, from which a run's defaults are chosen."""

    tokens: float
    """How many tokens the model can be trained on in about twenty minutes on this machine."""
    width: int
    on_cpu: bool


class ModelSetup(Generic[Config]):
    """Checks all that can be checked of a model without reading its weights.

    Args:
        runs_here: False if another program holds the weights, so they need not fit this machine.

    Attributes:
        config: The given config, with hardware defaults filled in and paths made absolute.
        renderer: The model's tokenizer and chat template.
        vocabulary: The number of token ids.
        is_hosted: Whether the weights are at a service, and not in this process.
        capacity: What a run's defaults are fitted to.
    """

    def __init__(self, config: Config, *, runs_here: bool = True) -> None:
        config = _with_adapter_found(config)
        self._builder = backend_builder(config)(config)
        config = config.model_copy(update=self._builder.settled)
        self.is_hosted, machine = self._builder.is_hosted, self._builder.machine
        name = config.backend or machine.device
        adapter = loading.read_adapter(config.adapter) if config.adapter else None
        model = locate_model(
            config.model or (adapter and adapter.base_model_name_or_path) or machine.model
        )
        shape = self._builder.read_config(model)
        outline = loading.skeleton(shape)
        self.vocabulary: int = shape.get_text_config().vocab_size
        self._layers: int = getattr(shape.get_text_config(), "num_hidden_layers", 1)
        precision = config.precision or machine.precision
        full = isinstance(config, TuningConfig) and not config.lora
        footprint = Footprint(outline, precision, full, config.qlora)
        if isinstance(config, TuningConfig) and not self.is_hosted:
            _check_tuning(config, outline)
        if runs_here:
            machine = self._builder.fitted(model, footprint)
        tokens = machine.work / footprint.skeleton.num_parameters()
        self.capacity = Capacity(tokens, shape.get_text_config().hidden_size, name == "cpu")
        if config.adapter:
            loading.check_adapter(config.adapter, model)

        self.renderer = Renderer.load(
            model,
            adapter=config.adapter,
            template=read_text(config.chat_template) if config.chat_template else None,
            template_args=config.chat_template_args,
        )
        self._settings = settings = TorchSettings(
            model=model,
            adapter=config.adapter,
            tuning="none",
            device=machine.device,
            precision=precision,
            qlora=config.qlora,
            prefix_tree=config.prefix_tree,
            cuda_graphs=config.cuda_graphs,
            token_budget=config.token_budget or machine.token_budget,
            cache_tokens=config.cache_tokens or machine.cache_tokens,
            seed=config.seed,
        )
        self.config = config.model_copy(
            update=_absolute_paths(config)
            | {key: getattr(settings, key) for key in _HARDWARE_SETTINGS if not self.is_hosted}
            | {
                "model": model,
                "backend": name,
                "max_length": min(config.max_length, loading.context_length(shape)),
            }
        )
        self.adapter_shape = (
            {"lora_rank": adapter.r, "lora_alpha": adapter.lora_alpha} if adapter else {}
        )

    def share_trained(self, training: TuningConfig) -> float:
        """The share of the layers that the backward pass goes through."""
        return min((training.lora_layers or math.inf) / self._layers, 1.0)

    def sampling(self, temperature: float) -> Sampling:
        config = self.config
        stop_tokens = self.renderer.stop_tokens
        return Sampling(config.max_tokens, temperature, config.top_p, config.stop, stop_tokens)

    def load(self, training: TuningConfig | None = None) -> Backend:
        """Read the weights, ready to be trained as ``training`` says if it is given."""
        settings = self._settings
        if training:
            settings = replace(
                settings,
                tuning="lora" if training.lora else "full",
                lora_rank=training.lora_rank,
                lora_alpha=training.lora_alpha or 2 * training.lora_rank,
                lora_layers=training.lora_layers,
                lora_targets=training.lora_targets,
                optimizer=training.optimizer,
                reset_adapter=training.reset_adapter,
            )
        self._announce()
        return self._builder.load(settings, self.renderer)

    def live(self) -> LiveSampler:
        self._announce()
        return self._builder.live(self._settings, self.config.max_length)

    def _announce(self) -> None:
        config = self.config
        precision = f" in {config.precision}" if config.precision else ""
        logger.info("Loading %s on %s%s.", config.model, config.backend, precision)


def _check_tuning(config: TuningConfig, model: PreTrainedModel) -> None:
    check_quantisation(model.config, lora=config.lora, qlora=config.qlora)
    if config.lora and not config.adapter:
        new_adapter(model, config.lora_targets, config.lora_rank, 1.0, config.lora_layers)
        if expert_weights(model) and not config.lora_targets:
            logger.info(
                "The routed experts stay as they are. To adapt them too, which takes more memory "
                "and time, add --lora-targets all-linear --lora-targets experts."
            )


def _absolute_paths(config: ModelConfig) -> dict[str, Path | tuple[Path, ...]]:
    paths: dict[str, Path | tuple[Path, ...]] = {}
    for name, value in config:
        if isinstance(value, Path):
            paths[name] = value.resolve()
        elif isinstance(value, tuple) and value and isinstance(value[0], Path):
            paths[name] = tuple(path.resolve() for path in value)
    return paths


def _with_adapter_found(config: Config) -> Config:
    """The settings with a PEFT folder in place of a run's folder or a registered version."""
    if config.adapter is None:
        return config
    store = config.part(StoreConfig)
    if version := find_registered(str(config.adapter), store):
        found = {"model": config.model or version.base, "adapter": version.adapter}
        return config.model_copy(update=found)
    folder = weights_in(config.adapter)
    if (folder / "config.json").is_file() and not is_adapter(folder):
        raise ModelError(f"{config.adapter} holds a whole model. Pass it as --model.")
    return config.model_copy(update={"adapter": folder})
