import pytest

from ratoon.store.store import Store
from tests.dashboard.dashboards import Reader


@pytest.fixture
def runs(tmp_path):
    return tmp_path / "runs"


@pytest.fixture
def local(tmp_path):
    with Store(f"sqlite:///{tmp_path / 'store.sqlite'}") as store:
        yield store


@pytest.fixture
def reader(local, runs):
    return Reader(local, runs)
