"""Trajectories, models and evidence in SQL, and the folders that runs leave."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ratoon.store.database import NotFoundError as NotFoundError
    from ratoon.store.store import Store as Store
else:

    def __getattr__(name: str) -> Any:
        """SQLAlchemy is slow to import, and reading this package's settings needs none of it."""
        if module := {"NotFoundError": "database", "Store": "store"}.get(name):
            return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
