from contextlib import closing

import pytest

from ratoon.backends.torch.backend import TorchBackend
from ratoon.backends.torch.loading import TorchSettings
from ratoon.core.backend import Sampling
from ratoon.core.episodes import Problem
from ratoon.core.task import EventLoop
from ratoon.rollout.player import Player
from ratoon.rollout.sources import LiveSource, ProblemSampler
from ratoon.tokens import Renderer
from tests.rollout.scripted import QUESTION, TOKENIZER, Played


@pytest.fixture
def make_backend(tiny_model):
    return lambda: TorchBackend(TorchSettings(model=tiny_model))


@pytest.fixture
def backend(make_backend):
    return make_backend()


async def speak_ascii(problem, policy):
    """About half of the tokens are ASCII, so a random model's groups are rarely tied."""
    text = (await policy(QUESTION)).text
    return sum(letter.isascii() for letter in text) / 4


@pytest.fixture
def live():
    """Builds a source on which a backend plays `speak_ascii`."""
    with closing(EventLoop()) as loop:

        def make(backend, temperature=1.0):
            sampling = Sampling(4, temperature)
            player = Player(Played(speak_ascii), backend, Renderer(TOKENIZER), sampling, 100, loop)
            return LiveSource(
                player, ProblemSampler([Problem(str(n)) for n in range(6)], 0), group_size=8
            )

        yield make
