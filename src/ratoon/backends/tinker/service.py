"""Calling Tinker with a timeout, and downloading its adapters as PEFT folders."""

import difflib
import logging
import math
import os
import shutil
import tarfile
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import closing
from pathlib import Path
from typing import Any, Literal

import httpx
import tinker
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from tinker.lib.retryable_exception import RetryableException
from tinker.types import SupportedModel

from ratoon.backends.tinker.adapters import make_stock
from ratoon.backends.torch.loading import ADAPTER_WEIGHTS
from ratoon.core.errors import ConfigError, ModelError, ServiceError
from ratoon.core.servers import quote, read_address, read_token
from ratoon.services.json_server import patiently

logger = logging.getLogger(__name__)

KEY_VARIABLE = "TINKER_API_KEY"
HOSTED_DOMAIN = ".thinkingmachines.dev"
FIRST_CONTACT_SECONDS = 30
REPORT_SECONDS = 300
ATTEMPTS = 3
"""How often a request is made if its result expires before it is fetched."""
DOWNLOAD_TTL_SECONDS = 24 * 3600
_SECRET_VAR = "CLOUDFLARE_ACCESS_CLIENT_SECRET"
_FAILURES = (tinker.TinkerError, httpx.HTTPError, OSError, RuntimeError, ValueError)

LINK_FILE = "tinker.json"
_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_FILES = (_ADAPTER_CONFIG, ADAPTER_WEIGHTS)


def is_hosted() -> bool:
    """Whether the SDK talks to Tinker's own service. Any other server is taken for SkyRL."""
    if not (url := os.environ.get("TINKER_BASE_URL")):
        return True
    address = read_address(url, "TINKER_BASE_URL", "http://localhost:8000", KEY_VARIABLE)
    return address.host.endswith(HOSTED_DOMAIN)


def has_credentials() -> bool:
    """A stored login and a credential command count only for the hosted service."""
    if read_token(KEY_VARIABLE):
        return True
    return is_hosted() and hasattr(tinker, "auth") and tinker.auth.tinker_has_credentials()


def hub_name(model: str) -> str:
    """A model's name without the ending of a variant, such as ``:peft:262144``."""
    return model if Path(model).exists() else model.partition(":")[0]


class TinkerService:
    """A connection, whose every failure is a `ServiceError`.

    The SDK retries what is safe to retry, except when a result has expired. After a timeout or a
    failed update nothing is sent at all, since a gradient may or may not have been applied.
    """

    def __init__(self, timeout: float) -> None:
        if not has_credentials():
            raise ConfigError(
                f"--backend tinker needs {KEY_VARIABLE}. Set it, or put it in .env. "
                "The hosted service also takes `tinker auth login`."
            )
        os.environ.setdefault("TINKER_TELEMETRY", "0")
        self.is_hosted = is_hosted()
        if self.is_hosted and os.environ.get(_SECRET_VAR):
            raise ConfigError(
                f"Tinker's SDK would send {_SECRET_VAR} to the hosted service. Set it to an empty "
                "text for this command, or name the server that it is for as TINKER_BASE_URL."
            )
        self._key = read_token(KEY_VARIABLE)
        self._failure: ServiceError | None = None
        self.timeout = min(timeout, FIRST_CONTACT_SECONDS)
        if hasattr(tinker, "auth"):
            self._key = tinker.auth.get_tinker_token() or ""
            # Any other request would wait out an unpaid bill, and end as a timeout.
            self.call("connect", tinker.auth.raise_if_tinker_not_accessible)
        self.client: tinker.ServiceClient = self.call("connect", tinker.ServiceClient)
        stands_alone = hasattr(getattr(tinker, "RestClient", None), "get_server_capabilities")
        self.rest: tinker.RestClient = self.call(
            "connect", tinker.RestClient if stands_alone else self.client.create_rest_client
        )
        lister = self.rest if stands_alone else self.client
        offered = self.call("list its models", lister.get_server_capabilities)
        self._models: list[SupportedModel] = offered.supported_models
        self.timeout = timeout

    def find_model(self, model: str, max_length: int, training: bool) -> SupportedModel:
        """The variant that is named, or else the shortest one that can read ``max_length``."""
        names = [str(offered.model_name) for offered in self._models]
        pairs = zip(names, self._models, strict=True)
        variants = [offered for name, offered in pairs if model in (name, hub_name(name))]
        if not variants:
            near = difflib.get_close_matches(model, names, n=5, cutoff=0)
            raise ModelError(f"Tinker does not offer {model}. Its nearest: {', '.join(near)}.")
        needs = {"sampleable": "sample"} | ({"trainable": "train"} if training else {})
        for ability, verb in needs.items():
            variants = [one for one in variants if getattr(one, ability, None) is not False]
            if not variants:
                raise ModelError(f"Tinker lists {model}, but cannot {verb} it. Choose another.")
        variants.sort(key=_context)
        return next((one for one in variants if _context(one) >= max_length), variants[-1])

    def call(self, purpose: str, request: Callable[[], Any], *, updates: bool = False) -> Any:
        """Call ``request`` with a timeout, and wait for the future or futures that it returns.

        A request that ``updates`` the weights is never made twice.
        """
        if self._failure:
            raise self._failure
        is_fatal = updates
        for _ in range(1 if updates else ATTEMPTS):
            try:
                return self._result(purpose, request)
            except RetryableException:
                problem = "its result expired before it was fetched"
                continue
            except TimeoutError:
                problem, is_fatal = f"no answer came within {self.timeout:g} s", True
            except tinker.AuthenticationError:
                problem = f"it refuses the key. Check {KEY_VARIABLE}, or log in again"
            except _FAILURES as error:
                problem = quote(error, self._key, 400)
            break
        failure = ServiceError(f"Tinker could not {purpose}: {problem}.")
        self._failure = failure if is_fatal else None
        raise failure

    def _result(self, purpose: str, request: Callable[[], Any]) -> Any:
        """Runs in a thread, because some SDK versions block in calls that take no timeout."""
        outcome: Future[Any] = Future()

        def work() -> None:
            try:
                outcome.set_result(self._awaited(request()))
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        left, deadline = self.timeout, time.monotonic() + self.timeout
        while left > REPORT_SECONDS and not wait([outcome], REPORT_SECONDS).done:
            left = deadline - time.monotonic()
            logger.warning(
                "Tinker has yet to %s. It may be short of capacity. The wait ends in %d minutes "
                "(--remote-timeout).",
                *(purpose, math.ceil(left / 60)),
            )
        return outcome.result(max(left, 0))

    def _awaited(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._awaited(each) for each in value]
        return value.result(self.timeout) if hasattr(value, "result") else value


def _context(model: SupportedModel) -> float:
    return model.max_context_length or math.inf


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


def new_name() -> str:
    return f"ratoon-{uuid.uuid4().hex}"


def download(service: TinkerService, trainer: Any, model: str, folder: Path) -> None:
    """Save the trainer's weights for a short while, and fetch them."""
    rest: Any = service.rest
    purpose, ttl = "hand over the adapter", DOWNLOAD_TTL_SECONDS
    try:
        if hasattr(trainer, "save_weights_external"):
            path = service.call(
                purpose, lambda: trainer.save_weights_external(new_name(), ttl)
            ).path
            urls = service.call(purpose, lambda: rest.get_external_weights_urls(path)).urls
            for file in _ADAPTER_FILES:
                _fetch(urls[file], folder / file, service.timeout)
        else:  # older SDKs have only an archive
            saved = service.call(purpose, lambda: trainer.save_weights_for_sampler(new_name(), ttl))
            run, name = trainer.model_id, saved.path.rpartition("/")[2]
            url = service.call(purpose, lambda: rest.get_checkpoint_archive_url(run, name)).url
            _fetch(url, folder / "archive", service.timeout)
            _unpack(folder / "archive", folder)
        make_stock(folder, hub_name(model))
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
