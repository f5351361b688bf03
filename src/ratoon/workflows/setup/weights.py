"""From what a user gives as ``--model`` and ``--adapter`` to where the weights are."""

from pathlib import Path
from typing import TypeVar

from ratoon.core.errors import ModelError
from ratoon.workflows.registry.names import find_registered, names_version
from ratoon.workflows.running.folder import weights_in
from ratoon.workflows.settings.logs import StoreConfig
from ratoon.workflows.settings.model import ModelConfig

Config = TypeVar("Config", bound=ModelConfig)


def with_adapter_found(config: Config) -> Config:
    """The settings with a PEFT folder in place of a run's folder or a registered version."""
    if config.adapter is None:
        return config
    store = config if isinstance(config, StoreConfig) else StoreConfig()
    if version := find_registered(str(config.adapter), store):
        found = {"model": config.model or version.base, "adapter": version.adapter}
        return config.model_copy(update=found)
    folder = weights_in(config.adapter)
    if (folder / "config.json").is_file() and not is_adapter(folder):
        raise ModelError(f"{config.adapter} holds a whole model. Pass it as --model.")
    return config.model_copy(update={"adapter": folder})


def locate_model(model: str) -> str:
    """The absolute path of a folder, or of the whole model in a run's. A hub name as it is."""
    path = weights_in(model)
    if is_adapter(path) or names_version(model):
        raise ModelError(f"{model} is an adapter. Pass it as --adapter.")
    if path.is_dir():
        return str(path.resolve())
    if path.exists():
        raise ModelError(f"{model} is a file. A model is a folder, or a name on the hub.")
    if path.is_absolute() or model.startswith((".", "~")) or len(path.parts) > 2:
        raise ModelError(f"The model folder {model} does not exist.")
    return model


def is_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").is_file()
