import pytest

from ratoon.store.store import Store


@pytest.fixture
def store(database_url, tmp_path, monkeypatch):
    """An empty store of each kind. Adapters from PostgreSQL are unpacked in the test's folder."""
    monkeypatch.chdir(tmp_path)
    with Store(database_url) as store:
        yield store
