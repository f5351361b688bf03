"""Trajectories, models and evidence in SQL: Ratoon's own tables, and Babylon's."""

from ratoon.store.babylon import BabylonTable, is_babylon
from ratoon.store.captures import Capture, Captures, Rewarded
from ratoon.store.database import LOCAL_URL, ConflictError, Database, NotFoundError, StoreError
from ratoon.store.entries import Entry
from ratoon.store.evidence import Evidence, Saved
from ratoon.store.history import BASE, Change, State, Version
from ratoon.store.ledger import Ledger, Round
from ratoon.store.registry import Registry
from ratoon.store.store import Store
from ratoon.store.verdicts import Verdicts

__all__ = [
    "BASE",
    "LOCAL_URL",
    "BabylonTable",
    "Capture",
    "Captures",
    "Change",
    "ConflictError",
    "Database",
    "Entry",
    "Evidence",
    "Ledger",
    "NotFoundError",
    "Registry",
    "Rewarded",
    "Round",
    "Saved",
    "State",
    "Store",
    "StoreError",
    "Verdicts",
    "Version",
    "is_babylon",
]
