"""What this machine can run."""

import platform
import shutil
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from ratoon.backends.torch import hardware
from ratoon.core.errors import ConfigError

MIN_FREE_GIB = 2


@dataclass(frozen=True)
class Check:
    """One finding. Where something is lacking, ``detail`` says how to get it."""

    name: str
    ok: bool
    detail: str


def doctor() -> list[Check]:
    """Look at the packages, the hardware and the disk. It uses no network."""
    machine = hardware.detect()
    packages = ", ".join(
        f"{name} {version(name)}" for name in ("ratoon", "torch", "transformers", "peft")
    )
    cached = isinstance(try_to_load_from_cache(machine.model, "config.json"), str)
    free = shutil.disk_usage(Path.cwd()).free / 2**30
    has_wandb = find_spec("wandb") is not None
    return [
        Check(
            "python",
            True,
            f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        ),
        Check("packages", True, packages),
        Check("cpu", True, _describe(hardware.detect("cpu"))),
        _cuda(),
        Check(
            "default model",
            True,
            f"{machine.model}, {'in the cache' if cached else 'downloaded on first use'}",
        ),
        Check(
            "disk", free >= MIN_FREE_GIB, f"{free:.1f} GiB free here; a run wants {MIN_FREE_GIB}"
        ),
        Check(
            "wandb", has_wandb, version("wandb") if has_wandb else "optional: uv sync --extra wandb"
        ),
    ]


def _cuda() -> Check:
    try:
        return Check("cuda", True, _describe(hardware.detect("cuda")))
    except ConfigError:
        return Check("cuda", False, "optional: needs an NVIDIA GPU and a CUDA build of torch")


def _describe(machine: hardware.Hardware) -> str:
    return f"{machine.description}; trains in {machine.precision}"
