"""Finding the weights to export, from a folder or a registry version."""

import shutil
from pathlib import Path

from ratoon.backends.model import ModelSetup
from ratoon.backends.settings import ModelConfig
from ratoon.backends.torch.loading import MLX_ADAPTER_WEIGHTS
from ratoon.core.errors import ConfigError, ModelError
from ratoon.export.exporter import Trained
from ratoon.export.folders import to_peft
from ratoon.export.settings import ExportConfig
from ratoon.store.runs import Registered, RunFolder, find_numbered, is_adapter, weights_in
from ratoon.store.store import open_store

_OTHER_WEIGHTS = shutil.ignore_patterns("*.safetensors")


def find_trained(source: str | Path | int, config: ExportConfig, scratch: Path) -> Trained:
    """A version of the registry, or a run's, an adapter's or a whole model's folder.

    An adapter of mlx-lm is first converted into ``scratch``.
    """
    if registered := find_numbered(source, config):
        return _version(registered, config)
    folder = weights_in(str(source)).resolve()
    runs = (RunFolder(parent) for parent in folder.parents[:2])
    settings = next((run.settings() for run in runs if run.holds_run and run.manifest()), {})
    stop = tuple(settings.get("stop", ()))
    if (folder / MLX_ADAPTER_WEIGHTS).is_file():
        converted = shutil.copytree(folder, scratch / "peft", ignore=_OTHER_WEIGHTS)
        to_peft(folder, converted, config.model)
        return _adapted(converted, config.model, stop)
    if is_adapter(folder):
        return _adapted(folder, config.model, stop)
    if (folder / "config.json").is_file():
        setup = ModelSetup(ModelConfig(model=str(folder), backend="cpu"))
        untrained = config.model or settings.get("model")
        return Trained(str(folder), None, setup.renderer, untrained, stop)
    problem = "holds no run, adapter or model" if folder.exists() else "does not exist"
    raise ModelError(
        f"{source} {problem}. Give a run's folder, a PEFT folder, a whole model's folder, "
        "or a version in the registry, such as default@live."
    )


def _version(registered: Registered, config: ExportConfig) -> Trained:
    if registered.adapter is None:
        raise ConfigError(
            f"{registered.label} is the base model, {registered.base}, and has no adapter. "
            "`ratoon models` lists the other versions."
        )
    with open_store(config) as store:
        settings = store.registry.version(registered.name, registered.number).details.get("config")
    stop = tuple((settings or {}).get("stop", ()))
    return _adapted(registered.adapter, config.model or registered.base, stop)


def _adapted(adapter: Path, model: str | None, stop: tuple[str, ...]) -> Trained:
    setup = ModelSetup(ModelConfig(model=model, adapter=adapter, backend="cpu"))
    base = str(setup.config.model)
    return Trained(base, adapter, setup.renderer, base, stop)
