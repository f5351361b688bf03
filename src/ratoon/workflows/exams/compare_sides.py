"""From what a user calls a side of a comparison to where its answers come from."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ratoon.core.errors import ConfigError, ModelError
from ratoon.rewards.chat_models import OPENAI_URL
from ratoon.workflows.registry.names import find_registered
from ratoon.workflows.running.folder import RunFolder
from ratoon.workflows.settings.logs import StoreConfig

BASE_OF_THE_OTHER = "base"

_BARE_ADDRESS = re.compile(r"[\w.-]+:[0-9]+(/|#|$)")


@dataclass(frozen=True)
class Weights:
    """A side that runs in this process."""

    name: str
    model: str | None
    """By default the base of its adapter or, if it has none, that of the other side."""
    adapter: Path | None = None


@dataclass(frozen=True)
class Served:
    """A side behind an OpenAI-compatible endpoint."""

    name: str
    url: str
    model: str
    """Empty for the only one there."""


Side = Weights | Served


def find_sides(
    a: str | Path, b: str | Path, model: str | None, store: StoreConfig
) -> tuple[Side, Side]:
    """Both sides. ``model`` takes the place of the base that an adapter names."""
    sides = _find(str(a), model, store), _find(str(b), model, store)
    adapted = any(isinstance(side, Weights) and side.adapter for side in sides)
    if BASE_OF_THE_OTHER in (str(a), str(b)):
        if not (adapted or model):
            for side in sides:
                if isinstance(side, Weights) and side.name == side.model:
                    _check_is_folder(side.name)
            raise ConfigError(
                f"{BASE_OF_THE_OTHER!r} is the base model of the other side's adapter, and there "
                "is no adapter. Give the model's name or folder in its place."
            )
    elif model and not adapted:
        raise ConfigError("--model is the base of an adapter, and neither side is one.")
    return sides


def key_for(letter: str, url: str) -> str:
    """An endpoint's key. OpenAI's goes only to the server that it is meant for."""
    meant_for = os.environ.get("OPENAI_BASE_URL") or OPENAI_URL
    shared = os.environ.get("OPENAI_API_KEY", "") if _origin(url) == _origin(meant_for) else ""
    key = os.environ.get(f"RATOON_KEY_{letter}", shared).strip()
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"The key for {url} has characters that no request can carry.")
    return key


def _find(name: str, model: str | None, store: StoreConfig) -> Side:
    if not name.strip():
        raise ConfigError("A side of a comparison cannot be empty.")
    if name == BASE_OF_THE_OTHER:
        return Weights(name, model)
    if "://" in name:
        return _served(name)
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - the method raises on an unknown user
    if (run := RunFolder(path)).holds_run:
        if not run.finished:
            raise ModelError(
                f"The run in {name} has not finished. Resume it, or give one of its checkpoints."
            )
        path = run.weights(lora=run.weights(lora=True).exists())
    if (path / "adapter_config.json").is_file():
        return Weights(name, model, path)
    if path.exists():
        if not (path / "config.json").is_file():
            raise ModelError(f"{name} is not the folder of a run, an adapter or a model.")
        return Weights(name, str(path))
    if version := find_registered(name, store):
        return Weights(version.label, model or version.base, version.adapter)
    if _BARE_ADDRESS.match(name):
        raise ConfigError("An endpoint's address begins with http:// or https://.")
    return Weights(name, name)


def _check_is_folder(name: str) -> None:
    """A mistyped run looks like a hub name, and beside ``base`` no hub name is of use."""
    if not Path(name).is_dir():
        raise ConfigError(
            f"There is no folder {name}. If it is a model on the hub, it has no adapter, so give "
            f"a model's name or folder in place of {BASE_OF_THE_OTHER!r}."
        )


def _served(name: str) -> Served:
    url, _, model = name.partition("#")
    if not _origin(url):
        # The address is not repeated, since what is wrong with it may be a password.
        raise ConfigError(
            "An endpoint is given like http://localhost:8080/v1#MODEL, with no password or query. "
            "Its key goes in RATOON_KEY_A or RATOON_KEY_B."
        )
    return Served(name, url, unquote(model))


def _origin(url: str) -> tuple[str, str, int | None] | None:
    """The scheme, host and port of a plain web address."""
    try:
        parts = urlsplit(url)
        plain = url.isprintable() and not parts.query and "@" not in parts.netloc
        if plain and parts.hostname and parts.scheme in ("http", "https"):
            return parts.scheme, parts.hostname, parts.port
    except ValueError:
        pass
    return None
