import pytest

from tests.export.models import make_adapter, make_family


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    import torch

    return make_family(tmp_path_factory.mktemp("base"), "smollm", dtype=torch.bfloat16)


@pytest.fixture(scope="session")
def adapter(tmp_path_factory, base):
    """Tests must leave it as it is."""
    return make_adapter(tmp_path_factory.mktemp("adapter"), base)


@pytest.fixture
def output(tmp_path):
    """A path in a folder that holds nothing else."""
    (tmp_path / "exports").mkdir()
    return tmp_path / "exports" / "out"
