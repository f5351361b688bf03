"""Training to play an archetype."""

from collections import Counter
from dataclasses import replace
from itertools import product
from statistics import fmean

import pytest

from ratoon.core.errors import ConfigError
from ratoon.rewards import load_archetypes
from ratoon.tasks.trading.task import Roles
from tests.tasks.trading.players import WAIT, Saying, buy, play, trading


def roles(text):
    return Roles.parse(text, load_archetypes())


def mean_rewards(task, *scripts):
    groups = [play(task, *(Saying(*s) for s in scripts), seed=seed) for seed in range(20)]
    return [fmean(outcome.reward for outcome in own) for own in zip(*groups, strict=True)]


@pytest.mark.parametrize("measure", ["expected", "realised"])
def test_a_degen_prefers_big_and_frequent_bets(measure):
    task = trading("medium", roles=roles("degen"), profit=measure)

    big, small, seldom, idle = mean_rewards(
        task, [buy(amount=100)] * 3, [buy(amount=10)] * 3, [buy(amount=100)], [WAIT]
    )

    assert big > small > idle
    assert big > seldom > idle


def best_stakes(name, **options):
    """Of all the replies that an easy world allows, the stake of the best, or 0 for waiting."""
    task, stakes = trading(profit="expected", roles=roles(name), **options), set()
    orders = [*product(("yes", "no"), (10, 25, 50, 100), ("m1", "m2"))]
    for seed in range(10):
        group = play(task, Saying(), *(Saying(buy(*order)) for order in orders), seed=seed)
        stakes.add(max(group, key=lambda outcome: outcome.reward).parts.get("stake", 0))
    return stakes


def test_on_good_news_a_trader_stakes_half_of_what_a_degen_does():
    assert (best_stakes("trader"), best_stakes("degen")) == ({50}, {100})


def test_without_evidence_a_trader_waits_and_a_degen_bets_all_it_may():
    assert best_stakes("trader", shuffled_news=True) == {0}
    assert best_stakes("degen", shuffled_news=True) == {100}


def test_a_role_with_no_other_weight_is_rewarded_with_its_profit_less_the_charge_for_its_bet():
    weights = {"pnl": 1, "format": 0, "reasoning": 0, "behaviour": 0}
    miser = replace(load_archetypes()["trader"], weights=weights)

    (outcome,) = play(
        trading(profit="expected", roles=Roles((miser,), (1,), named=False)), Saying(buy(amount=50))
    )

    assert outcome.reward == pytest.approx(outcome.parts["expected_profit"] / 100 - 0.3)


def test_a_trader_would_rather_wait_than_lose_and_a_degen_would_not():
    for seed in range(10):
        ranks = {}
        for name in ("trader", "degen"):
            policies = Saying(buy("yes", 50)), Saying(buy("no", 50)), Saying()
            *bets, waited = play(
                trading(profit="expected", roles=roles(name)), *policies, seed=seed
            )
            wrong, right = sorted(bets, key=lambda outcome: outcome.parts["expected_profit"])
            ranks[name] = right.reward > waited.reward, wrong.reward > waited.reward

        assert ranks == {"trader": (True, False), "degen": (True, True)}


def test_a_social_butterfly_prefers_talk_to_trade():
    talk = [f'{{"action":"send_dm","recipient":"{to}","content":"Hi"}}' for to in ("Ada", "Ben")]

    talked, traded = mean_rewards(trading("medium", roles=roles("social-butterfly")), talk, [buy()])

    assert talked > traded


def test_a_roles_reward_comes_with_the_last_turn_and_the_profit_stays_money():
    policies = Saying(buy()), Saying()

    outcome, _ = play(trading("medium", roles=roles("degen")), *policies)

    assert outcome.turn_rewards == (0, 0, outcome.reward)
    assert outcome.profit == play(trading("medium"), Saying(buy()))[0].profit
    assert outcome.attained is None  # it would tell a curriculum of profit, and not of the role
    assert outcome.parts.keys() >= {"behaviour", "pnl", "stake", "trades", "refusals"}
    assert "degen" not in policies[0].asked[0][0]["content"]


def test_a_mix_draws_by_weight_and_rewards_the_role_that_the_prompt_names():
    mixed, named = trading(roles=roles("Trader:3, degen")), Counter()

    for seed in range(120):
        policy = Saying(buy())
        outcomes = play(mixed, policy, Saying(), seed=seed)
        (name,) = (n for n in ("trader", "degen") if f"the {n}" in policy.asked[0][0]["content"])
        named[name] += 1
        assert outcomes == play(trading(roles=roles(name)), Saying(buy()), Saying(), seed=seed)

    assert 75 < named["trader"] < 105


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trader:0", "above 0"),
        ("trader:nan", "above 0"),
        ("trader:", "above 0"),
        ("trader:1,whale:1", "no archetype 'whale'"),
        (" , ", "needs a name"),
        ("all", "ratoon sweep"),
    ],
)
def test_a_wrong_mix_is_refused(text, message):
    with pytest.raises(ConfigError, match=message):
        roles(text)
