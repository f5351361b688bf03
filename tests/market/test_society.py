import random
from statistics import fmean

import pytest

from ratoon.core.actions import Decision
from ratoon.core.observations import Notice
from ratoon.core.trajectories import Action, Step, Trajectory
from ratoon.market import AGENTS
from ratoon.rewards.metrics import behaviour_metrics
from tests.market.worlds import act, finish, world


def record(game, agent):
    """A trajectory from nothing but the world's states and receipts."""
    moves = []
    while not game.finished:
        decision = agent(game.observe("a"))
        moves.append((game.state("a"), decision, game.act("a", decision)))
        game.tick()
    steps = []
    for number, (state, decision, receipt) in enumerate(moves):
        details = game.in_hindsight(receipt).details
        action = Action(
            type=decision.action, parameters=details, success=not receipt.refusal, result=details
        )
        steps.append(Step(number=number, state=state, action=action, extra=details))
    return Trajectory(
        id="t",
        agent_id="a",
        window_id="w",
        steps=tuple(steps),
        final_pnl=game.profit("a"),
        metrics=game.state("a"),
    )


def test_every_behaviour_metric_can_move():
    luck = random.Random(0)
    measured = [
        behaviour_metrics(record(world(level, seed), lambda seen: AGENTS["random"](seen, luck)))
        for seed in range(100)
        for level in ("medium", "hard")
    ]
    still = [name for name in measured[0] if len({m[name] for m in measured} - {None}) < 2]
    assert still == []


def test_words_and_tips_reach_other_agents_at_the_next_tick():
    game = world("hard", agents=("a", "b", "c"))
    act(game, "join_group", "lounge", agent="c")
    act(game, "post", "Buy\nm1!")
    act(game, "group_message", "lounge", content="Sell m2.")
    act(game, "tip", "b", 25, content="Thanks.")
    assert game.observe("b").messages == ()
    game.tick()
    b, c = game.observe("b"), game.observe("c")
    assert Notice("a", "Buy m1!") in set(b.posts) & set(c.posts) - set(game.observe("a").posts)
    assert Notice("a", "A tip of 25. Thanks.") in set(b.messages) - set(c.messages)
    assert Notice("a in lounge", "Sell m2.") in set(c.messages) - set(b.messages)
    assert (game.profit("a"), game.profit("b"), game.house) == (-25, 25, 0)
    assert b.contacts == ("Ada", "Ben", "Max", "c", "a")


def test_a_repeated_gesture_costs_reputation():
    game, changes = world("hard"), []
    for person in ("Ada", "Ada", "Ben", "Ada"):
        changes.append(act(game, "mention", person)["reputationDelta"])
        game.tick()
    assert changes == [1, -1, 1, 1]
    assert game.observe("a").reputation == game.state("a")["reputationDelta"] == 2


def test_messages_that_do_not_fit_wait_for_the_next_tick():
    game, heard = world("hard", agents=("a", "b")), []
    for number in range(5):
        act(game, "send_dm", "b", content=str(number))
    for _ in range(2):
        game.tick()
        heard.append([note.text for note in game.observe("b").messages if note.source == "a"])
    assert heard == [["0", "1", "2"], ["3", "4"]]


@pytest.mark.parametrize(
    ("decision", "source"),
    [
        (Decision("research", "m1"), "Analyst"),
        (Decision("request_info", "Ada"), "Ada"),
        (Decision("join_group", "insiders"), "insiders"),
    ],
)
def test_private_reports_pay(decision, source):
    """An agent that reads only this source makes money, and its expected profit shows it."""
    realised, expected = [], []
    for seed in range(600):
        game = world("medium", seed)
        game.act("a", decision)
        game.tick()
        seen = game.observe("a")
        reports = tuple(message for message in seen.messages if message.source == source)
        assert len(reports) == 1
        narrow = type(seen)(balance=1000, predictions=seen.predictions, messages=reports)
        game.act("a", AGENTS["informed"](narrow, random.Random(0)))
        expected.append(game.expected_profit("a"))
        realised.append(finish(game).profit("a"))
    assert fmean(expected) > 10
    assert fmean(realised) == pytest.approx(fmean(expected), abs=12)


def test_asking_twice_is_no_more_evidence_than_asking_once():
    profits = []
    for times in (0, 1, 3):
        game = world("medium")
        act(game, "buy", "m1", 100)
        for _ in range(times):
            act(game, "research", "m1")
        game.tick()
        profits.append(game.expected_profit("a"))
    assert profits[0] != profits[1] == profits[2]
