import json
import random
from contextlib import closing

import pytest

from ratoon.core.backend import Sampling
from ratoon.core.errors import ServiceError
from ratoon.core.task import EventLoop
from ratoon.integrations.babylon.trading import BridgedTradingTask
from ratoon.rollout.player import Player
from ratoon.services import BridgeClient
from ratoon.tasks.trading.seat import LONGEST_CONVERSATION, REFUSAL_COST
from ratoon.tokens import Renderer
from tests.bridges import Earlier, Later, mock_server, own_server
from tests.rollout.scripted import TOKENIZER, ScriptedSampler

WAIT = '{"action":"wait"}'
LIMIT = 1000
"""A tenth of the stand-ins' balance."""


def bet(side, market="q1"):
    return json.dumps({"action": "buy", "market": market, "side": side, "amount": 100})


def play(url, replies, problems=1, ticks=None, max_length=9000):
    """Member n of each group always gives reply n."""
    task = BridgedTradingTask(BridgeClient(url), ticks, constrain=False)
    sampler = ScriptedSampler(lambda request: replies[sampler.batches[-1].index(request)])
    with closing(EventLoop()) as loop:
        player = Player(task, sampler, Renderer(TOKENIZER), Sampling(80), max_length, loop)
        return task, player.play(task.problems("train")[:problems], len(replies), seed=0)


def test_each_member_is_rewarded_with_its_own_wealth_and_not_the_servers_pnl():
    with mock_server(Earlier(drift=0.1)) as url:
        task, (group,) = play(url, [bet("yes"), WAIT, bet("no"), "Hm"], ticks=2)
    outcomes = [episode.outcome for episode in group.episodes]
    assert [outcome.profit for outcome in outcomes] == [30, 0, -30, 0]
    rewards = [(10 / LIMIT, 20 / LIMIT), (0, 0), (-10 / LIMIT, -20 / LIMIT), (-REFUSAL_COST,) * 2]
    assert [outcome.turn_rewards for outcome in outcomes] == rewards
    assert (outcomes[0].parts["stake"], outcomes[0].parts["trades_per_turn"]) == (100, 1)
    assert [outcome.valid for outcome in outcomes] == [True, True, True, False]
    assert "Refused: there is no action" in group.episodes[3].messages[-2]["content"]
    assert "turns left 1" in group.episodes[0].messages[-2]["content"]
    assert not task.warnings


def test_worlds_are_played_one_at_a_time_with_an_npc_for_each_member():
    with mock_server(bridge := Earlier()) as url:
        play(url, [bet("yes")] * 3, problems=2, ticks=1)
    posts = [path for path, body in bridge.requests if body is not None]
    one_world = ["/init", *["/execute"] * 3, "/tick", *["/execute"] * 3]
    assert posts == one_world * 2
    assert [(body["numNPCs"], body["seed"]) for body in bridge.sent("/init")] == [(3, 0), (3, 1)]


def test_a_size_that_includes_borrowed_money_is_no_profit():
    class Leveraged(Earlier):
        def scenario(self, npc):
            seen = super().scenario(npc)
            return seen | {"positions": [p | {"size": 5 * p["size"]} for p in seen["positions"]]}

    with mock_server(Leveraged()) as url:
        _, (group,) = play(url, [bet("yes")], ticks=2)
    assert group.episodes[0].outcome.profit == 0


def test_a_server_that_lists_no_positions_is_an_error():
    with mock_server(Later()) as url, pytest.raises(ServiceError, match="lists no position"):
        play(url, [bet("yes")])


def test_a_balance_that_is_made_up_anew_is_an_error():
    class MadeUp(Earlier):
        def scenario(self, npc):
            return super().scenario(npc) | {"balance": random.uniform(10_000, 15_000)}

    with mock_server(MadeUp()) as url, pytest.raises(ServiceError, match="another balance"):
        play(url, [WAIT, WAIT], problems=3)


def test_a_world_without_money_is_an_error():
    class Poor(Earlier):
        def scenario(self, npc):
            return super().scenario(npc) | {"balance": 0}

    with mock_server(Poor()) as url, pytest.raises(ServiceError, match="no money"):
        play(url, [WAIT])


def test_a_long_episode_begins_a_new_conversation():
    with mock_server(Earlier()) as url:
        _, (group,) = play(url, [WAIT], ticks=LONGEST_CONVERSATION + 1)
    assert [m["role"] for m in group.episodes[0].messages] == ["system", "user", "assistant"]


def test_a_prompt_that_is_too_long_fails_its_group_and_frees_the_world():
    with mock_server(bridge := Earlier()) as url:
        _, groups = play(url, [WAIT, WAIT], problems=2, max_length=50)
    assert all("--max-length" in e.error for group in groups for e in group.episodes)
    assert len(bridge.sent("/init")) == 2


def test_at_our_server_an_episode_is_a_round_whose_markets_resolve():
    with own_server() as url:
        _, (group,) = play(url, [bet("yes", "m1"), bet("no", "m1")])
    loser, winner = sorted(episode.outcome.profit for episode in group.episodes)
    assert loser == pytest.approx(-100)
    assert winner > 0
    assert [len(episode.turns) for episode in group.episodes] == [1, 1]


def test_the_splits_share_no_seed_and_every_seed_fits_31_bits():
    task = BridgedTradingTask(BridgeClient("http://127.0.0.1"))
    seeds = [p.row["seed"] for s in ("train", "validation", "test") for p in task.problems(s)]
    assert len(set(seeds)) == len(seeds)
    assert max(seeds) < 2**31
