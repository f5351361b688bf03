"""From the settings to a store."""

from contextlib import ExitStack

from ratoon.store import LOCAL_URL, BabylonTable, Database, Store, is_babylon
from ratoon.workflows.settings.logs import StoreConfig


def open_database(config: StoreConfig) -> Store | BabylonTable:
    """Whichever of the two the settings lead to. The caller closes it."""
    database = Database(config.database_url)
    with ExitStack() as on_failure:
        on_failure.callback(database.close)
        opened = BabylonTable(database) if is_babylon(database) else Store(database)
        on_failure.pop_all()
    return opened


def open_store(config: StoreConfig) -> Store:
    """A store that may be written to: the local one, if the settings lead to Babylon's database.

    Example:
        >>> with open_store(config) as store:
        ...     store.verdicts.put(key, verdict)
    """
    opened = open_database(config)
    if isinstance(opened, Store):
        return opened
    opened.close()
    return Store(LOCAL_URL)
