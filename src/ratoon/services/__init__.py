"""Clients of outside servers, and the programs that a run starts."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ratoon.services.bridge import BridgeClient as BridgeClient
else:

    def __getattr__(name: str) -> Any:
        """httpx is slow to import, and ``--help`` reads modules of this package."""
        if name == "BridgeClient":
            return import_module(f"{__name__}.bridge").BridgeClient
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
