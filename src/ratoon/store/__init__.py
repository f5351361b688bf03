"""Trajectories and verdicts in SQL: Ratoon's own tables, and Babylon's."""

from ratoon.store.babylon import BabylonTable, is_babylon
from ratoon.store.database import LOCAL_URL, Database, StoreError
from ratoon.store.entries import Entry
from ratoon.store.store import Store
from ratoon.store.verdicts import Verdicts

__all__ = [
    "LOCAL_URL",
    "BabylonTable",
    "Database",
    "Entry",
    "Store",
    "StoreError",
    "Verdicts",
    "is_babylon",
]
