"""Bringing an adapter from Tinker into a PEFT folder."""

import json
import shutil
import tarfile
from contextlib import closing
from pathlib import Path
from typing import Any

import httpx
from safetensors import SafetensorError, safe_open

from ratoon.backends.tinker.service import TinkerService
from ratoon.backends.torch.loading import ADAPTER_WEIGHTS
from ratoon.core.errors import ServiceError
from ratoon.services.retries import patiently

_CONFIG = "adapter_config.json"
_FILES = (_CONFIG, ADAPTER_WEIGHTS)


def download(service: TinkerService, trainer: Any, name: str, model: str, folder: Path) -> None:
    """Save the trainer's weights under a name, and fetch them."""
    rest: Any = service.call("connect", service.client.create_rest_client)
    purpose = "hand over the adapter"
    try:
        if hasattr(trainer, "save_weights_external"):
            path = service.call(purpose, lambda: trainer.save_weights_external(name)).path
            urls = service.call(purpose, lambda: rest.get_external_weights_urls(path)).urls
            for file in _FILES:
                _fetch(urls[file], folder / file, service.timeout)
        else:  # older SDKs have only an archive
            service.call(purpose, lambda: trainer.save_weights_for_sampler(name))
            run = trainer.model_id
            url = service.call(purpose, lambda: rest.get_checkpoint_archive_url(run, name)).url
            _fetch(url, folder / "archive", service.timeout)
            _unpack(folder / "archive", folder)
        _complete(folder, model)
    except httpx.HTTPError as error:  # its text holds the signed link
        raise ServiceError(f"Tinker could not {purpose}: {type(error).__name__}.") from None
    except (KeyError, FileNotFoundError, ValueError, SafetensorError, tarfile.TarError) as error:
        raise ServiceError(f"What Tinker handed over is no PEFT adapter: {error!r}") from error


@patiently((httpx.TransportError,))
def _fetch(url: str, file: Path, timeout: float) -> None:
    with httpx.stream("GET", url, timeout=timeout, follow_redirects=True) as response:
        response.raise_for_status()
        with file.open("wb") as output:
            output.writelines(response.iter_bytes())


def _unpack(archive: Path, folder: Path) -> None:
    with tarfile.open(archive) as tar:
        for member in tar:
            name = Path(member.name).name
            if name in _FILES and (content := tar.extractfile(member)):
                with closing(content), (folder / name).open("wb") as output:
                    shutil.copyfileobj(content, output)
    archive.unlink()


def _complete(folder: Path, model: str) -> None:
    """The config may name no target modules, and PEFT would then load only some tensors."""
    with safe_open(folder / ADAPTER_WEIGHTS, "np") as file:
        targets = {key.partition(".lora_")[0].rpartition(".")[2] for key in list(file.keys())}
    config = json.loads((folder / _CONFIG).read_bytes())
    config |= {"target_modules": sorted(targets), "base_model_name_or_path": model}
    (folder / _CONFIG).write_text(json.dumps(config, indent=2))
