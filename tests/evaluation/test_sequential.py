"""The canary's test may be read after every request."""

import pytest

from benchmarks.error_rates import rates
from ratoon.evaluation.verdicts import LOOKS, CanaryTest


def fed(rewards, stated=(0, 1)):
    test = CanaryTest(stated)
    for user, reward, is_canary in rewards:
        test.add(user, reward, canary=is_canary)
    return test


def split(users, live, new):
    return [(str(n), new if n % 2 else live, bool(n % 2)) for n in range(users)]


def test_it_says_nothing_until_both_sides_have_a_user():
    assert fed([("ada", 1.0, True)] * 30).summary() == {
        "verdict": "inconclusive",
        "difference": None,
        "interval": None,
        "missing": None,
        "live": {"users": 0, "rewards": 0, "mean": None},
        "canary": {"users": 1, "rewards": 30, "mean": 1.0},
    }


@pytest.mark.parametrize(("live", "new", "verdict"), [(0, 1, "better"), (1, 0, "worse")])
@pytest.mark.parametrize("unit", [1e-15, 1, 1e12])
def test_a_clear_gap_shows_with_few_users_in_any_unit(live, new, verdict, unit):
    test = fed(split(40, live * unit, new * unit), (0, unit))

    assert (test.verdict, test.difference) == (verdict, pytest.approx((new - live) * unit))


def test_without_a_range_a_loss_shows_soon_and_a_win_waits_for_rare_disasters():
    early = fed(split(200, 0, 1), None)

    assert (early.verdict, "--reward-range" in early.missing) == ("inconclusive", True)
    assert fed(split(400, 0, 1), None).verdict == "better"
    assert fed(split(40, 1, 0), None).verdict == "worse"


def test_a_reward_beyond_the_stated_range_ends_the_trust_in_it():
    test = fed([("unlucky", -3, False), *split(200, 0, 1)])

    assert (test.verdict, "-3 lay outside" in test.missing) == ("inconclusive", True)


def test_equal_rewards_end_it_at_the_last_look_with_no_verdict():
    test = fed(split(2 * LOOKS[-1], 0.35, 0.35))

    assert (test.verdict, test.is_over) == ("inconclusive", True)


def test_a_few_users_settle_nothing_however_often_they_return():
    test = fed(split(4, 0, 1) * 500)

    assert (test.verdict, test.summary()["canary"]["users"]) == ("inconclusive", 2)


def test_rewards_without_a_user_count_one_by_one():
    assert fed((None, reward, arm) for _, reward, arm in split(40, 0, 1)).verdict == "better"


def test_a_users_later_rewards_count_too():
    assert fed(split(80, 0, 0) + split(80, 0, 1) * 3).verdict == "better"


@pytest.mark.parametrize(
    "name", ["disasters", "heavy users lose, range", "twice the spread, share 0.1"]
)
def test_another_shape_is_not_taken_for_another_mean(name):
    assert rates(f"canary, {name}", 40)["better"] <= 0.05


def test_half_a_standard_deviation_is_mostly_found_with_600_users():
    assert rates("canary, gain of 0.5, 600 users", 40)["better"] >= 0.75
