"""Bringing a store's tables up to date."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

from ratoon.store import BabylonTable, StoreError
from ratoon.workflows.settings.layers import overlay, validate
from ratoon.workflows.settings.logs import StoreConfig
from ratoon.workflows.setup.store import open_database


@dataclass(frozen=True)
class MigrateResult:
    """The schema's version before and after. 0 is a database without Ratoon's tables."""

    store: str
    before: int
    after: int
    refused: tuple[str, ...] = ()

    def summary(self) -> dict[str, Any]:
        return {"store": self.store, "before": self.before, "after": self.after}


def migrate(**settings: Any) -> MigrateResult:
    """Create the store's tables, or upgrade those of an older release.

    Args:
        **settings: Those of `StoreConfig`.

    Example:
        >>> ratoon.migrate(database_url="postgresql://localhost/ratoon").after
    """
    with closing(open_database(validate(StoreConfig, overlay(settings)))) as store:
        if isinstance(store, BabylonTable):
            raise StoreError(
                f"{store.name} is Babylon's database, whose schema Ratoon never alters. "
                "It needs no migration to be trained from."
            )
        before = store.version
        store.migrate()
        return MigrateResult(store.name, before, store.version)
