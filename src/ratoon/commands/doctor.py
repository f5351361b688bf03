"""What this machine can run."""

import os
import platform
import shutil
from contextlib import closing, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from ratoon.backends.torch import hardware
from ratoon.config.plugins import extra_version, has_extra, how_to_get
from ratoon.core.errors import ConfigError, RatoonError
from ratoon.integrations.servers import HOW_TO_GET
from ratoon.store.schema import LATEST
from ratoon.store.settings import StoreConfig
from ratoon.store.store import Store, open_database

MIN_FREE_GIB = 2


@dataclass(frozen=True)
class Check:
    """One finding. Where something is lacking, ``detail`` says how to get it."""

    name: str
    ok: bool
    detail: str


def doctor() -> list[Check]:
    """Look at the packages, the hardware, the disk, the database and the keys.

    Only a database that is named is contacted. No key is shown or tried.
    """
    machine = hardware.detect()
    packages = ", ".join(
        f"{name} {version(name)}" for name in ("ratoon", "torch", "transformers", "peft")
    )
    cached = isinstance(try_to_load_from_cache(machine.model, "config.json"), str)
    free = shutil.disk_usage(Path.cwd()).free / 2**30
    return [
        Check(
            "python",
            True,
            f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        ),
        Check("packages", True, packages),
        Check("cpu", True, _describe(hardware.detect("cpu"))),
        _cuda(),
        _mlx(),
        _tinker(),
        _program("atropos", "run-api"),
        _program("vllm", "vllm"),
        Check(
            "default model",
            True,
            f"{machine.model}, {'in the cache' if cached else 'downloaded on first use'}",
        ),
        Check(
            "disk", free >= MIN_FREE_GIB, f"{free:.1f} GiB free here; a run wants {MIN_FREE_GIB}"
        ),
        _database(),
        *map(_extra, ("gguf", "qlora", "ray", "wandb")),
        _key("OPENAI_API_KEY", "a judge at OpenAI"),
        _key("WANDB_API_KEY", "sending metrics, which otherwise stay offline"),
    ]


def _cuda() -> Check:
    try:
        return Check("cuda", True, _describe(hardware.detect("cuda")))
    except ConfigError:
        return Check("cuda", False, "optional: needs an NVIDIA GPU and a CUDA build of torch")


def _mlx() -> Check:
    if not has_extra("mlx"):
        return _extra("mlx")
    from ratoon.backends.mlx.model import detect

    return Check("mlx", True, f"{version('mlx')} on {_describe(detect())}")


def _tinker() -> Check:
    if not (found := _extra("tinker")).ok:
        return found
    from ratoon.backends.tinker.service import has_credentials

    key = _key("TINKER_API_KEY", "--backend tinker")
    with suppress(ConfigError):
        if not key.ok and has_credentials():
            return Check("tinker", True, f"SDK {found.detail}; has a login or a credential command")
    return Check("tinker", key.ok, f"SDK {found.detail}; {key.name} {key.detail}")


def _program(name: str, program: str) -> Check:
    path = shutil.which(program)
    return Check(name, bool(path), path or f"optional: {HOW_TO_GET[program]}")


def _database() -> Check:
    try:
        with closing(open_database(StoreConfig(), must_exist=True)) as store:
            if not isinstance(store, Store):
                return Check("database", True, f"{store.name}, which is {store.owner}'s")
            if 0 < store.version < LATEST:
                return Check("database", False, f"{store.name} is older. Run: ratoon migrate")
            state = f"at version {store.version}" if store.version else "made on first use"
            return Check("database", True, f"{store.name}, {state}")
    except RatoonError as error:
        return Check("database", False, str(error))


def _extra(name: str) -> Check:
    found = has_extra(name)
    return Check(name, found, extra_version(name) if found else f"optional: {how_to_get(name)}")


def _key(variable: str, purpose: str) -> Check:
    found = bool(os.environ.get(variable, "").strip())
    return Check(
        variable, found, "is set" if found else f"is not set: put it in .env for {purpose}"
    )


def _describe(machine: hardware.Hardware) -> str:
    return f"{machine.description}; trains in {machine.precision}"
