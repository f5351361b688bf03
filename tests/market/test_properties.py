import math
from collections import defaultdict
from dataclasses import replace
from statistics import fmean, stdev

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ratoon.core.actions import Decision
from ratoon.market import World, scenario
from ratoon.market.fate import draw_course
from tests.market.worlds import act, all_about, finish

HARD = scenario("hard-train-0003")
AGENTS = ("a", "b")
MARKETS = st.sampled_from(["m1", "m2"])
TICKERS = st.sampled_from([perp.id for perp in HARD.perps])
PEOPLE = st.sampled_from(["Ada", *AGENTS])
AMOUNTS = st.sampled_from([0.01, 10, 100, 100, math.nan, -1, True]) | st.floats(0, 120)
SIDES, DIRECTIONS = st.sampled_from(["yes", "no"]), st.sampled_from(["long", "short"])
DECISIONS = st.one_of(
    st.builds(Decision, st.sampled_from(["buy", "sell"]), MARKETS, AMOUNTS, SIDES),
    st.builds(Decision, st.just("open_perp"), TICKERS, AMOUNTS, DIRECTIONS, st.floats(1, 10)),
    st.builds(Decision, st.just("close_perp"), TICKERS, AMOUNTS),
    st.builds(Decision, st.sampled_from(["close_position", "research"]), MARKETS | TICKERS),
    st.builds(Decision, st.sampled_from(["tip", "request_info", "post"]), PEOPLE, AMOUNTS),
    st.just(Decision("join_group", "insiders")),
)
MOVES = st.tuples(st.sampled_from(AGENTS), DECISIONS)
TICK = None
PLAYS = st.lists(st.one_of(MOVES, MOVES, MOVES, st.just(TICK)), min_size=8, max_size=40)
SEEDS = st.integers(0, 2**63)
quickly = settings(max_examples=40, derandomize=True, deadline=None)


def history(world, plays):
    record = []
    for play in plays:
        if play is TICK and not world.finished:
            world.tick()
        record.append((play and world.act(*play), all_about(world)))
    return record


@quickly
@given(SEEDS, PLAYS)
def test_money_only_changes_hands_and_no_balance_falls_below_zero(seed, plays):
    world = World(HARD, seed, AGENTS)
    for play in plays:
        history(world, [play])
        balances = [world.observe(agent).balance for agent in AGENTS]
        assert min(balances) >= 0
        assert sum(balances) + world.house == pytest.approx(2000)
    assert sum(finish(world).profit(agent) for agent in AGENTS) == pytest.approx(-world.house)


@quickly
@given(SEEDS, st.lists(MOVES, min_size=8, max_size=40))
def test_while_no_news_comes_no_sequence_of_actions_mints_money(seed, moves):
    world = World(HARD, seed, AGENTS)
    history(world, moves)
    assert sum(map(world.profit, AGENTS)) <= 1e-9
    for agent in AGENTS:
        for holding in world.observe(agent).holdings:
            act(world, "close_position", holding.id, agent=agent)
    assert world.house >= -1e-9


@quickly
@given(SEEDS, PLAYS, PLAYS)
def test_one_seed_gives_one_history_and_forks_are_independent(seed, before, after):
    world, alone = World(HARD, seed, AGENTS), World(HARD, seed, AGENTS)
    assert history(world, before) == history(alone, before)
    fork = world.fork()
    history(world.fork(), before + after)
    assert history(world, after) == history(fork, after) == history(alone, after)


@quickly
@given(SEEDS, PLAYS)
def test_whatever_agents_do_they_meet_the_same_news_and_outcomes(seed, plays):
    busy, idle = (World(HARD, seed, [*AGENTS, "c"]) for _ in range(2))
    forecasts = [idle.act("c", Decision("predict", topic.id)) for topic in HARD.questions]
    for play in plays:
        history(busy, [play])
        history(idle, [] if play else [TICK])
        assert busy.observe("c").news == idle.observe("c").news
        assert busy.observe("c").messages == idle.observe("c").messages
    verdicts = [[*map(finish(world).in_hindsight, forecasts)] for world in (busy, idle)]
    assert verdicts[0] == verdicts[1]


@quickly
@given(SEEDS, PLAYS)
def test_no_observation_or_receipt_holds_the_future(seed, plays):
    """With other outcomes, other later prices and news, and no beliefs, all looks the same."""
    plays = [play for play in plays if play is not TICK]
    plays.insert(len(plays) // 2, TICK)
    course, other = draw_course(HARD, seed), draw_course(HARD, seed + 1)
    past = [replace(frame, beliefs=defaultdict(float)) for frame in course.frames[:2]]
    outcomes = {market: not outcome for market, outcome in course.outcomes.items()}
    rewritten = replace(course, frames=(*past, *other.frames[2:]), outcomes=outcomes)
    real, fake = (World(replace(HARD, recording=c), seed, AGENTS) for c in (course, rewritten))
    for play in plays:
        receipts = [w.act(*play) if play else w.tick() for w in (real, fake)]
        assert receipts[0] == receipts[1]
        assert [*map(real.observe, AGENTS)] == [*map(fake.observe, AGENTS)]
        assert real.state("a") == fake.state("a")


def test_seeds_differ():
    assert len({World(HARD, seed).observe("agent").news for seed in range(20)}) == 20


@pytest.mark.parametrize("shuffled", [False, True])
def test_beliefs_come_true_as_often_as_they_say(shuffled):
    bins = defaultdict(list)
    for seed in range(1500):
        course = draw_course(scenario(f"medium-train-{seed:04}", shuffled_news=shuffled), seed)
        frame = course.frames[seed % 3]
        for market, outcome in course.outcomes.items():
            bins[int(frame.chance(market) * 3)].append(outcome - frame.chance(market))
    assert len(bins) == 3
    for errors in bins.values():
        assert abs(fmean(errors)) < 4 * stdev(errors) / len(errors) ** 0.5
