"""Calling Tinker with a timeout, and downloading its adapters as PEFT folders."""

import difflib
import os
import shutil
import tarfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from pathlib import Path
from typing import Any, Literal

import httpx
import tinker
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError

from ratoon.backends.tinker.adapters import make_stock
from ratoon.backends.torch.loading import ADAPTER_WEIGHTS
from ratoon.core.errors import ConfigError, ModelError, ServiceError
from ratoon.core.servers import quote, read_token
from ratoon.services.json_server import patiently

KEY_VARIABLE = "TINKER_API_KEY"
FIRST_CONTACT_SECONDS = 30
_SECRET_VAR = "CLOUDFLARE_ACCESS_CLIENT_SECRET"

LINK_FILE = "tinker.json"
_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_FILES = (_ADAPTER_CONFIG, ADAPTER_WEIGHTS)


class TinkerService:
    """A connection, whose every failure is a `ServiceError`.

    The SDK retries what is safe to retry, so nothing is sent twice from here. After one failure
    nothing is sent at all, since a gradient may or may not have been applied.
    """

    def __init__(self, timeout: float) -> None:
        self._key = read_token(KEY_VARIABLE)
        if not self._key:
            raise ConfigError(f"--backend tinker needs {KEY_VARIABLE}. Set it, or put it in .env.")
        os.environ.setdefault("TINKER_TELEMETRY", "0")
        self.is_hosted = not os.environ.get("TINKER_BASE_URL")
        if self.is_hosted and os.environ.get(_SECRET_VAR):
            raise ConfigError(
                f"Tinker's SDK would send {_SECRET_VAR} to the hosted service. Set it to an empty "
                "text for this command, or name the server that it is for as TINKER_BASE_URL."
            )
        self._failure: ServiceError | None = None
        self.timeout = min(timeout, FIRST_CONTACT_SECONDS)
        self.client: tinker.ServiceClient = self.call("connect", tinker.ServiceClient)
        offered = self.call("list its models", self.client.get_server_capabilities)
        self._models: list[str] = [model.model_name for model in offered.supported_models]
        self.timeout = timeout

    def check_model(self, model: str) -> None:
        """Refuse a model that the server does not offer."""
        if model not in self._models:
            near = difflib.get_close_matches(model, self._models, n=5, cutoff=0)
            raise ModelError(f"Tinker does not offer {model}. Its nearest: {', '.join(near)}.")

    def call(self, purpose: str, request: Callable[[], Any]) -> Any:
        """Call ``request`` with a timeout, and wait for the future or futures that it returns.

        It runs in a thread, because some SDK versions block in calls that take no timeout.
        """
        if self._failure:
            raise self._failure
        outcome: Future[Any] = Future()

        def work() -> None:
            try:
                outcome.set_result(self._awaited(request()))
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        try:
            return outcome.result(self.timeout)
        except TimeoutError:
            problem = f"no answer came within {self.timeout:g} s"
        except tinker.AuthenticationError:
            problem = f"it refuses the key in {KEY_VARIABLE}"
        except (tinker.TinkerError, OSError, RuntimeError, ValueError) as error:
            problem = quote(error, self._key, 400)
        self._failure = ServiceError(f"Tinker could not {purpose}: {problem}.")
        raise self._failure

    def _awaited(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._awaited(each) for each in value]
        return value.result(self.timeout) if hasattr(value, "result") else value


class TinkerLink(BaseModel):
    """Tinker's paths of the weights with their optimizer, and of each frozen version."""

    version: Literal[1] = 1
    state: str
    versions: dict[str, str]

    @staticmethod
    def read(folder: Path) -> "TinkerLink":
        try:
            return TinkerLink.model_validate_json((folder / LINK_FILE).read_bytes())
        except FileNotFoundError:
            raise ModelError(
                f"{folder} was not trained on Tinker, and Ratoon cannot upload an adapter. "
                "Use another --backend."
            ) from None
        except ValidationError:
            raise ModelError(f"{folder / LINK_FILE} is damaged, or from a newer Ratoon.") from None

    def write(self, folder: Path) -> None:
        (folder / LINK_FILE).write_text(self.model_dump_json(indent=2))


def download(service: TinkerService, trainer: Any, name: str, model: str, folder: Path) -> None:
    """Save the trainer's weights under a name, and fetch them."""
    rest: Any = service.call("connect", service.client.create_rest_client)
    purpose = "hand over the adapter"
    try:
        if hasattr(trainer, "save_weights_external"):
            path = service.call(purpose, lambda: trainer.save_weights_external(name)).path
            urls = service.call(purpose, lambda: rest.get_external_weights_urls(path)).urls
            for file in _ADAPTER_FILES:
                _fetch(urls[file], folder / file, service.timeout)
        else:  # older SDKs have only an archive
            service.call(purpose, lambda: trainer.save_weights_for_sampler(name))
            run = trainer.model_id
            url = service.call(purpose, lambda: rest.get_checkpoint_archive_url(run, name)).url
            _fetch(url, folder / "archive", service.timeout)
            _unpack(folder / "archive", folder)
        make_stock(folder, model)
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
            if name in _ADAPTER_FILES and (content := tar.extractfile(member)):
                with closing(content), (folder / name).open("wb") as output:
                    shutil.copyfileobj(content, output)
    archive.unlink()
