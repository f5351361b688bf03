"""A sampler whose answers a test dictates, and a player to go with it."""

from ratoon.core.backend import Completion, Sampling
from ratoon.core.task import Task
from ratoon.rollout.player import Player
from ratoon.tokens import Renderer
from tests.models import make_tokenizer

TOKENIZER = make_tokenizer()
QUESTION = ({"role": "user", "content": "Q"},)


class ScriptedSampler:
    """Answers ``script(request)``, a character a token, and remembers each batch."""

    def __init__(self, script):
        self.batches = []
        self._script = script

    def sample(self, requests, sampling):
        self.batches.append(list(requests))
        return [self._complete(request) for request in requests]

    def _complete(self, request):
        text = [token for letter in self._script(request) for token in TOKENIZER.encode(letter)]
        tokens = (*text, TOKENIZER.eos_token_id)
        return Completion(tokens, (-0.5,) * len(tokens), cut_off=False)


class Played(Task):
    """A task made of one function."""

    def __init__(self, play, metric="mean reward"):
        self._play, self.metric = play, metric

    def problems(self, split):
        return []

    async def play(self, problem, policy):
        return await self._play(problem, policy)


def scripted_player(loop, task, script=lambda request: "ab"):
    return Player(task, ScriptedSampler(script), Renderer(TOKENIZER), Sampling(8), 200, loop)
