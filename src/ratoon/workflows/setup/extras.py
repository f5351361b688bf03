"""The packages that only some runs need."""

from importlib.metadata import version
from importlib.util import find_spec

from ratoon.core.errors import ConfigError

_MODULES = {"mlx": "mlx_lm", "qlora": "bitsandbytes"}


def has_extra(extra: str) -> bool:
    return find_spec(_MODULES.get(extra, extra)) is not None


def extra_version(extra: str) -> str:
    return version(_MODULES.get(extra, extra))


def how_to_get(extra: str) -> str:
    return f"pip install 'ratoon[{extra}]', or in a clone uv sync --extra {extra}"


def require_extra(extra: str, purpose: str) -> None:
    """Refuse to go on without an extra, and say how to get it."""
    if not has_extra(extra):
        raise ConfigError(f"For {purpose}, run: {how_to_get(extra)}")
