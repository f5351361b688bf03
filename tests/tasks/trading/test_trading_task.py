"""Playing the market as a conversation."""

import json
from collections import Counter
from dataclasses import replace
from statistics import fmean

import pytest

from ratoon.core.replies import parse_reply
from ratoon.core.seeds import derive_seed
from ratoon.market import World, scenario
from ratoon.tasks.trading.seat import LONGEST_CONVERSATION, REFUSAL_COST
from ratoon.tasks.trading.task import TradingTask
from tests.tasks.trading.players import WAIT, Saying, buy, play, trading


def test_the_members_of_a_group_meet_one_world_and_do_not_disturb_each_other():
    yes, again, no = Saying(buy("yes")), Saying(buy("yes")), Saying(buy("no"))

    first, second, opposite = play(trading(), yes, again, no)

    assert yes.asked == no.asked
    assert first == second
    assert first.profit * opposite.profit < 0


def test_another_seed_brings_other_news():
    policies = [Saying() for _ in range(2)]
    for seed, policy in enumerate(policies):
        play(trading(), policy, seed=seed)

    assert policies[0].asked != policies[1].asked


def test_an_episode_is_one_conversation():
    policy = Saying(buy(), WAIT)

    play(trading("medium"), policy)

    first, second, third = policy.asked
    assert [message["role"] for message in first] == ["system", "user"]
    assert second[:3] == [*first, {"role": "assistant", "content": buy()}]
    assert third[:4] == second
    assert "Held m1-yes: m1 yes 100" in second[-1]["content"]


def test_a_long_episode_begins_a_new_conversation_before_it_outgrows_the_context():
    long = replace(scenario("easy-train-0000"), ticks=LONGEST_CONVERSATION + 2)
    policy = Saying()

    play(TradingTask({"train": [long]}), policy)

    assert [len(asked) for asked in policy.asked[-3:]] == [2 * LONGEST_CONVERSATION, 2, 4]


@pytest.mark.parametrize(
    ("reply", "reason", "valid"),
    [
        (buy(market="m9"), "there is no market 'm9'", True),
        (buy(amount=5000), "more than your balance", True),
        (buy(amount=True), "amount: must be a number above 0", False),
        (buy(amount=float("nan")), "amount: must be a number above 0", False),
        ("I would rather not.", "there is no action", False),
        (
            f"<decisions>{'<decision><action>hold</action></decision>' * 2}</decisions>",
            "one",
            False,
        ),
    ],
)
def test_a_refused_reply_is_worse_than_waiting_and_its_reason_is_shown_once(reply, reason, valid):
    policy = Saying(reply)

    (outcome,) = play(trading("medium", constrain=False), policy)

    second, third = (asked[-1]["content"].splitlines()[0] for asked in policy.asked[1:])
    assert second.startswith("Refused:")
    assert reason in second
    assert third.startswith("Cash 1000")
    assert outcome.turn_rewards == (-REFUSAL_COST, 0, 0)
    assert (outcome.reward, outcome.profit, outcome.valid) == (-REFUSAL_COST, 0, valid)
    assert (outcome.parts["refusals"], outcome.parts["trades"]) == (1, 0)
    assert "stake" not in outcome.parts


def test_a_free_reply_has_no_schema_and_may_think_first():
    policy = Saying(f"<think>Not {buy('no')}.</think>{buy('yes', 30)}")

    (outcome,) = play(trading(constrain=False), policy)

    assert policy.schemas == [None]
    assert outcome.parts["stake"] == 30


@pytest.mark.parametrize(
    ("measure", "part"), [("expected", "expected_profit"), ("realised", "profit")]
)
def test_turns_rewards_add_up_to_the_chosen_profit_in_units_of_the_stake_limit(measure, part):
    policy = Saying(buy("yes", 50), WAIT, buy("no", 100, "m2"))

    (outcome,) = play(trading("medium", profit=measure), policy)

    assert len(outcome.turn_rewards) == 3
    assert sum(outcome.turn_rewards) == pytest.approx(outcome.reward)
    assert outcome.reward == pytest.approx(outcome.parts[part] / 100)
    assert outcome.profit == outcome.parts["profit"] != outcome.parts["expected_profit"]
    assert (outcome.parts["trades"], outcome.parts["stake"]) == (2, 75)


def test_a_late_payout_is_credited_to_the_bet_that_won_it():
    task = trading("medium")
    first, last = Saying(buy("yes")), Saying(WAIT, WAIT, buy("no", 50, "m2"))

    both, *alone = play(task, Saying(buy("yes"), WAIT, buy("no", 50, "m2")), first, last)

    assert both.turn_rewards == pytest.approx((alone[0].profit / 100, 0, alone[1].profit / 100))
    assert both.attained is None  # the best expected profit is the simulator's secret
    assert task.defaults["credit"] == "return"


def test_the_best_order_attains_nearly_all_and_waiting_nothing():
    orders = [Saying(buy(side, market=id)) for id in ("m1", "m2") for side in ("yes", "no")]

    *traded, waited = play(trading(profit="expected"), *orders, Saying())

    assert 0.9 < max(outcome.attained for outcome in traded) <= 1
    assert min(outcome.attained for outcome in traded) == waited.attained == 0


def test_a_baseline_meets_the_world_of_the_policy():
    task = trading(profit="expected")
    for seed in range(5):
        orders = [Saying(buy(side, market=id)) for id in ("m1", "m2") for side in ("yes", "no")]
        best = max(play(task, *orders, seed=seed), key=lambda outcome: outcome.reward)

        baselines = task.baselines(replace(task.problems("train")[0], seed=seed))

        assert baselines["informed"] == pytest.approx(best.profit)
        assert baselines["wait"] == 0


def test_the_warm_start_teaches_every_action_and_knows_no_right_one():
    problems = trading(count=1000).problems("train")
    shown = [parse_reply(p.demonstration.messages[-1]["content"]).decisions[0] for p in problems]
    gains = []
    for problem, decision in zip(problems, shown, strict=True):
        world = World(scenario(problem.id), derive_seed(problem.id, "shown"))
        assert world.observe("agent").news[0].text in problem.demonstration.messages[1]["content"]
        world.act("agent", decision)
        gains.append(world.expected_profit("agent"))

    counts = Counter((decision.target, decision.side) for decision in shown)
    assert len(counts) == 5
    assert min(counts.values()) > 150
    assert 0.45 < fmean(gain > 0 for gain in gains if gain) < 0.55


def test_the_warm_start_is_the_same_whatever_the_news_says():
    def demonstrations(shuffled):
        listed = [scenario(f"easy-train-{n:04}", shuffled_news=shuffled) for n in range(30)]
        problems = TradingTask({"train": listed}).problems("train")
        return zip(*(problem.demonstration.messages[1:] for problem in problems), strict=True)

    (news, replies), (other_news, other_replies) = demonstrations(False), demonstrations(True)

    assert news != other_news
    assert replies == other_replies
    assert list(json.loads(max((r["content"] for r in replies), key=len))) == [
        *("action", "market", "side", "amount")
    ]
