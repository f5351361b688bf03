import pytest


@pytest.fixture
def tiny(tiny_model):
    """The flags that choose the tiny model."""
    return ["--model", tiny_model, "--precision", "float32", "--max-tokens", "4"]


@pytest.fixture
def train(cli, tiny, chats):
    """Runs ``ratoon train`` on the chats, with further flags."""
    return lambda *flags: cli("train", "--task", "chat", "--data", chats, *tiny, *flags)
