"""The canary's test may be read after every request."""

import itertools
import math

import numpy as np
import pytest

from benchmarks.error_rates import canary
from ratoon.evaluation.sequential import LEVEL, CanaryTest


def fed(rewards, share=0.5):
    test = CanaryTest(share)
    for user, reward, is_canary in rewards:
        test.add(user, reward, canary=is_canary)
    return test


def split(users, live, new):
    return [(str(n), new if n % 2 else live, bool(n % 2)) for n in range(users)]


def test_it_says_nothing_until_both_sides_have_a_user():
    test = fed([("ada", 1.0, True)] * 3)

    assert test.summary() == {
        "verdict": "inconclusive",
        "difference": None,
        "p_value": 1.0,
        "live": {"users": 0, "rewards": 0, "mean": None},
        "canary": {"users": 1, "rewards": 3, "mean": 1.0},
    }


@pytest.mark.parametrize(("live", "new", "verdict"), [(0, 1, "better"), (1, 0, "worse")])
@pytest.mark.parametrize("unit", [1e-9, 1, 1e12])
def test_a_clear_gap_shows_with_few_users_in_any_unit(live, new, verdict, unit):
    test = fed(split(16, live * unit, new * unit))

    assert (test.verdict, test.difference) == (verdict, pytest.approx((new - live) * unit))


def test_equal_rewards_never_settle_it():
    assert fed(split(500, 0.35, 0.35)).p_value == 1


def test_a_few_users_settle_nothing_however_often_they_return():
    test = fed(split(4, 0, 1) * 500)

    assert (test.verdict, test.summary()["canary"]["users"]) == ("inconclusive", 2)


def test_rewards_without_a_user_count_one_by_one():
    assert fed((None, reward, arm) for _, reward, arm in split(16, 0, 1)).verdict == "better"


def test_a_users_later_rewards_count_too():
    assert fed(split(24, 0, 0) + split(24, 0, 1) * 3).verdict == "better"


def test_a_lead_that_a_catastrophe_has_undone_is_no_win():
    assert fed([*split(30, 0, 1), ("unlucky", -1000, True)]).verdict == "inconclusive"


@pytest.mark.parametrize("share", [0.5, 0.2])
def test_over_every_possible_draw_the_chance_of_a_false_win_is_within_the_level(share):
    rewards = [0, 0, 1, 0, 1, 0, 0, 1, 0, 40]
    chance = 0.0
    for arms in itertools.product([False, True], repeat=len(rewards)):
        test, ever = CanaryTest(share), False
        for reward, arm in zip(rewards, arms, strict=True):
            test.add(None, reward, canary=arm)
            ever |= test.verdict == "better"
        chance += ever * math.prod(share if arm else 1 - share for arm in arms)

    assert chance <= LEVEL


def test_of_a_thousand_equal_canaries_checked_after_every_request_at_most_fifty_win():
    rng = np.random.default_rng(0)
    traffic = [{}, {"shape": "skewed", "share": 0.1}, {"users": 30}, {"drift": 3.0}] * 250

    assert [canary(rng, requests=150, **kind) for kind in traffic].count("better") <= 50


def test_half_a_standard_deviation_is_mostly_found_with_400_users():
    rng = np.random.default_rng(0)

    assert [canary(rng, requests=400, gain=0.5) for _ in range(40)].count("better") >= 32


@pytest.mark.parametrize("share", [0, 1, math.nan])
def test_a_share_that_leaves_one_side_empty_is_refused(share):
    with pytest.raises(ValueError, match="between 0 and 1"):
        CanaryTest(share)
