import pytest

from tests.serve.support import parroting


@pytest.fixture(scope="module")
def shared_url(tmp_path_factory):
    """The store of the servers that a module's tests share."""
    return f"sqlite:///{tmp_path_factory.mktemp('store') / 'store.sqlite'}"


@pytest.fixture(scope="module")
def parroted(tiny_model, shared_url):
    with parroting(tiny_model, database_url=shared_url, max_queue=4) as both:
        yield both


@pytest.fixture
def served(parroted):
    return parroted[0]


@pytest.fixture
def parrot(parroted):
    parroted[1].go_on.clear()
    return parroted[1]


@pytest.fixture
def store_url(tmp_path):
    return f"sqlite:///{tmp_path / 'store.sqlite'}"
