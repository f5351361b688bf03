"""A task's schema, from its call of the policy to the update, on a model with random weights."""

import json

import pytest

from ratoon.backends.torch.backend import TorchBackend
from ratoon.backends.torch.loading import TorchSettings
from ratoon.core.backend import Sampling, Update
from ratoon.core.episodes import Problem
from ratoon.rollout.player import Player
from ratoon.tokens import Renderer
from tests.rollout.scripted import QUESTION, TOKENIZER, Played, scripted_player

SCHEMA = {
    "type": "object",
    "properties": {"side": {"enum": ["yes", "no"]}, "why": {"type": "string", "maxLength": 3}},
    "required": ["side", "why"],
    "additionalProperties": False,
}


async def two_orders(problem, policy):
    first = await policy(QUESTION, schema=SCHEMA)
    second = await policy([*QUESTION, first.message, *QUESTION], schema=SCHEMA)
    return [float(json.loads(reply.text)["side"] == "yes") for reply in (first, second)]


def test_replies_fit_their_schema_and_are_trained_at_a_ratio_of_one(loop, tiny_model):
    backend, renderer = TorchBackend(TorchSettings(model=tiny_model)), Renderer(TOKENIZER)
    sampling = Sampling(60, 1.5, stop=(",",), stop_tokens=renderer.stop_tokens)
    player = Player(Played(two_orders), backend, renderer, sampling, 200, loop)

    (group,) = player.play([Problem("order")], group_size=12, seed=0)

    assert {episode.error for episode in group.episodes} == {None}
    assert len({episode.reward for episode in group.episodes}) > 1
    turns = [turn for episode in group.episodes for turn in episode.turns]
    assert {turn.tokens[-1] for turn in turns} == {TOKENIZER.eos_token_id}
    result = backend.train_step([t.example(1.0, 1.0) for t in turns], Update(0.0, temperature=1.5))
    for turn, logprobs in zip(turns, result.logprobs, strict=True):
        assert logprobs == pytest.approx(turn.logprobs, abs=1e-4)


def test_a_bad_schema_fails_its_own_episode_and_no_other(loop):
    async def play(problem, policy):
        await policy(QUESTION, schema={"type": problem.id})
        return 1.0

    bad, good = scripted_player(loop, Played(play)).play([Problem("text"), Problem("string")], 1, 0)

    assert bad.episodes[0].error == "the reply's JSON schema cannot be used: Invalid type: text"
    assert good.episodes[0].reward == 1
