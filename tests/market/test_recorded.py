import json
import random
from dataclasses import replace

import pytest

from ratoon.core.actions import Decision
from ratoon.core.errors import ConfigError, DataError
from ratoon.core.observations import Notice, PerpQuote, PredictionQuote
from ratoon.core.trajectories import Action, Step, Trajectory
from ratoon.market import AGENTS, World, read_snapshot, scenario_like
from tests.market.worlds import act, finish, replay, snapshot, state


def test_a_snapshot_shows_each_tick_as_it_was_recorded(tmp_path):
    post = {"authorName": "Eve", "content": "Clouds."}
    record = snapshot(state(0.4) | {"posts": [post]}, state(0.7, 105) | {"posts": [post]}, state())
    record["ticks"][0]["events"] = [{"type": "post:created", "data": post | {"content": "Drops."}}]
    game, seen = replay(tmp_path, record), []
    while not game.finished:
        seen.append(game.observe("a"))
        game.tick()
    assert [(s.predictions[0].yes_price, s.perps[0].price, s.posts) for s in seen] == [
        (0.4, 100, (Notice("Eve", "Clouds."),)),
        (0.7, 105, (Notice("Eve", "Drops."),)),
    ]


def test_a_market_that_resolves_or_a_perp_that_vanishes_is_settled_then(tmp_path):
    ended = state(resolved=True) | {"perpetualMarkets": []}
    game = replay(tmp_path, snapshot(state(), state(price=110), ended, ended))
    act(game, "buy", "q", 100)
    act(game, "open_perp", "X", 100, "long")
    game.tick()
    game.tick()
    assert game.observe("a").holdings == ()
    assert game.observe("a").balance == pytest.approx(1097, abs=1)
    assert game.expected_profit("a") == pytest.approx(game.profit("a"))


def test_a_snapshot_invents_no_reports_and_cannot_be_shuffled(tmp_path):
    game = replay(tmp_path, snapshot(state(), state()))
    assert "no analyst" in game.act("a", Decision("research")).refusal
    with pytest.raises(ConfigError, match="cannot be shuffled"):
        replace(game.scenario, shuffled_news=True)


def test_a_snapshot_as_others_save_it_reads_the_same(tmp_path):
    clean = replay(tmp_path, snapshot(state(0.4), state())).scenario
    record = snapshot(state(40, "100", noPrice=60) | {"posts": None}, state(), outcome="YES")
    record["ground_truth"] = record.pop("groundTruth")
    (tmp_path / "game.json").write_text(json.dumps(record, indent=1), "utf-8-sig", newline="\r\n")
    assert read_snapshot(tmp_path / "game.json") == clean


def test_a_price_of_one_cent_is_not_taken_for_a_certainty(tmp_path):
    game = replay(tmp_path, snapshot(state(1), state(40), state(60)))
    assert game.observe("a").predictions[0].yes_price == 0.02


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ("{\n[", "Invalid JSON.* line 2"),
        ("[" * 100_000, "recursion limit"),
        ([], "must be an object"),
        ({"ticks": []}, "initialState: is missing"),
        (snapshot(state()), "ticks: is empty"),
        (snapshot({}, state()), "initialState: has no open predictionMarkets"),
        (snapshot(state(), state(-1)), r"ticks\[0\].state.predictionMarkets\[0\].yesPrice: "),
        (snapshot(state(price=0), state()), r"initialState.perpetualMarkets\[0\].price: "),
        (snapshot(state(float("nan")), state()), "yesPrice: .*finite"),
        (snapshot(state(), state(), outcome="maybe"), "groundTruth.marketOutcomes.q: "),
        (snapshot(state(id="r"), state()), "marketOutcomes: has no outcome for 'r'"),
        (snapshot(state(id="X"), state()), "two markets are called 'X'"),
        (snapshot(state(), state(resolved=True), state(), state()), r"ticks\[1\].* opens again"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_snapshot_is_refused_with_its_file_and_field(tmp_path, record, message):
    path = tmp_path / "game.json"
    path.write_text(record if isinstance(record, str) else json.dumps(record))
    with pytest.raises(DataError, match=f"game.json: .*{message}"):
        read_snapshot(path)


def test_a_missing_snapshot_is_named(tmp_path):
    with pytest.raises(DataError, match=r"none\.json: cannot be read"):
        read_snapshot(tmp_path / "none.json")


def logged(*steps):
    hindsight = {"gameKnowledge": {"actualOutcomes": {"7": True}}}
    return Trajectory(id="t1", agent_id="a", window_id="w", steps=steps, metadata=hindsight)


MARKETS = {
    "predictionMarkets": [{"id": 7, "title": "Will it rain?", "yesPrice": 30, "noPrice": 70}],
    "perpMarkets": [{"ticker": "BTC", "currentPrice": 65000}],
}
LOOK = Step(number=0, state={"agentBalance": 500}, extra={"providerAccesses": [{"data": MARKETS}]})
BET = Step(number=1, action=Action(type="BUY_SHARES", parameters={"marketId": "ferry"}))


def test_a_log_gives_its_balance_and_markets_and_says_what_it_cannot():
    like = scenario_like(logged(LOOK, BET), "medium")
    seen = World(like).observe("agent")
    assert (seen.balance, seen.max_stake) == (500, 50)
    assert seen.predictions == (
        PredictionQuote("7", "Will it rain?", 0.3),
        PredictionQuote("ferry", "Will ferry resolve YES?", 0.5),
    )
    assert replace(seen.perps[0], change=0) == PerpQuote("BTC", pytest.approx(65000), 0)
    assert "simulated" in like.caveats[0]
    assert "no price for ferry" in like.caveats[1]
    assert "Only 2 of the log's 3" in scenario_like(logged(LOOK, BET)).caveats[2]


def test_skill_pays_in_a_scenario_from_a_log():
    like, profits = scenario_like(logged(LOOK, BET)), []
    for seed in range(100):
        game = World(like, seed, ["a"])
        game.act("a", AGENTS["informed"](game.observe("a"), random.Random(0)))
        profits.append(finish(game).profit("a"))
    assert sum(profits) > 1000


def test_a_log_without_a_balance_or_a_market_is_refused():
    with pytest.raises(DataError, match="trajectory t1: agentBalance: "):
        scenario_like(logged(BET))
    with pytest.raises(DataError, match="no step records a market"):
        scenario_like(logged(replace(LOOK, extra={})))
