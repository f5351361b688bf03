import random
from collections import Counter
from dataclasses import replace

import pytest

from benchmarks.agents import interval, measure, play
from ratoon.core.actions import Decision
from ratoon.core.observations import Observation, PerpQuote, PredictionQuote
from ratoon.market import AGENTS, World, scenario
from ratoon.market.fate import draw_course
from ratoon.market.scenarios import DIFFICULTIES
from tests.market.worlds import act, finish, world


@pytest.mark.parametrize("difficulty", DIFFICULTIES)
def test_informed_beats_waiting_and_waiting_beats_random(difficulty):
    profits, share = measure(difficulty, 200)
    assert interval(profits["informed"])[1] > 0
    assert 0 < interval(profits["last-news"])[1] < interval(profits["informed"])[0]
    assert set(profits["wait"]) == {0}
    assert interval(profits["random, in mirrored pairs"])[2] < 0
    assert interval(profits["informed, news shuffled"])[1] < 0
    assert share > 0.8


@pytest.mark.parametrize("name", ["informed", "momentum", "random"])
def test_expected_profit_is_the_realised_one_on_average(name):
    worlds = [play(name, f"hard-train-{seed:04}", seed) for seed in range(250)]
    _, low, high = interval([w.profit("agent") - w.expected_profit("agent") for w in worlds])
    assert low < 0 < high


def test_expected_profit_has_no_outcome_luck():
    easy = scenario("easy-train-0000")
    course = draw_course(easy, 0)
    results = []
    for outcome in (True, False):
        recording = replace(course, outcomes={"m1": outcome, "m2": outcome})
        game = World(replace(easy, recording=recording), 0, ["a"])
        act(game, "buy", "m1", 100)
        before = game.expected_profit("a")
        results.append((finish(game).profit("a"), game.expected_profit("a")))
    (won, if_won), (lost, if_lost) = results
    assert won > 0 > lost
    assert if_won == pytest.approx(if_lost) == pytest.approx(before)


@pytest.mark.parametrize("seed", range(10))
def test_on_easy_no_order_beats_the_best_expected_profit_and_one_attains_it(seed):
    game, profits = world(seed=seed), []
    for order in [
        (m, s, side) for m in ("m1", "m2") for s in (1, 50, 99, 100) for side in ("yes", "no")
    ]:
        fork = game.fork()
        act(fork, "buy", *order)
        profits.append(finish(fork).expected_profit("a"))
    assert max(profits) == pytest.approx(game.best_expected_profit)


def test_easy_news_is_right_about_88_times_in_100_and_shuffled_news_is_not():
    def accuracy(**options):
        verdicts = []
        for seed in range(1000):
            game = world(seed=seed, **options)
            receipt = game.act("a", AGENTS["informed"](game.observe("a"), random.Random(0)))
            verdicts.append(finish(game).in_hindsight(receipt).details["correct"])
        return sum(verdicts) / len(verdicts)

    assert 0.84 < accuracy() < 0.91
    assert 0.43 < accuracy(shuffled_news=True) < 0.54


def test_with_shuffled_news_no_order_is_worth_its_costs():
    assert {world(seed=seed, shuffled_news=True).best_expected_profit for seed in range(50)} == {0}


def test_random_spreads_evenly():
    seen, luck = world().observe("a"), random.Random(0)
    counts = Counter(AGENTS["random"](seen, luck) for _ in range(8000))
    assert counts.pop(Decision("wait")) == pytest.approx(1600, rel=0.1)
    assert {decision.amount for decision in counts} == {10, 25, 50, 100}
    assert [*counts.values()] == pytest.approx([400] * 16, rel=0.2)


def test_momentum_follows_the_largest_move():
    perps = (PerpQuote("UP", 10, 0.01), PerpQuote("DOWN", 10, -0.03))
    decision = AGENTS["momentum"](Observation(balance=1000, perps=perps), random.Random(0))
    assert (decision.target, decision.side) == ("DOWN", "short")


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_without_money_or_markets_waits(name):
    broke = Observation(balance=0, predictions=(PredictionQuote("q", "Will it rain?", 1.0),))
    for seen in (broke, Observation(balance=1000)):
        assert AGENTS[name](seen, random.Random(0)) == Decision("wait")
