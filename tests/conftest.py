import os
from functools import cache

import pytest
from hypothesis import settings

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    """Maps an architecture's name to the folder of a tiny model."""
    from tests.models import make_model

    return cache(lambda name: make_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def tiny_model(tiny_models):
    return tiny_models("llama")
