import math
from statistics import mean, stdev

import pytest
from scipy.special import logit

from ratoon.rewards import RunningNormaliser, preference_scores, rank_scores


@pytest.mark.parametrize(
    ("rewards", "ranks"),
    [
        ([3, -9, 100], [0.5, 0, 1]),
        ([1, 1, 5], [0.25, 0.25, 1]),
        ([-1, -1, None], [0.5, 0.5, None]),
        ([7], [0.5]),
        ([], []),
    ],
)
def test_ties_share_a_rank_and_no_score_has_none(rewards, ranks):
    assert rank_scores(rewards) == ranks


def test_the_fit_recovers_the_strengths_behind_the_results():
    strengths = {"a": 4, "b": 2, "c": 1}
    games = [(x, y) for x in strengths for y in strengths if x != y] * 200
    scores = preference_scores(game for game in games for _ in range(strengths[game[0]]))
    odds = [math.exp(logit(scores[name]) - logit(scores["c"])) for name in strengths]
    assert odds == pytest.approx([4, 2, 1], rel=1e-3)


def test_beating_the_strong_counts_for_more_at_the_same_win_rate():
    scores = preference_scores([("strong", "weak")] * 5 + [("x", "strong"), ("y", "weak")])
    assert 1 > scores["x"] > scores["y"] > scores["weak"] > 0
    assert preference_scores([]) == {}


def fed(rewards):
    normaliser = RunningNormaliser()
    for reward in rewards:
        normaliser.update(reward)
    return normaliser


def test_the_normaliser_gives_true_standard_scores_of_small_rewards_and_can_be_restored():
    rewards = [0.001, 0.004, -0.002]
    restored = RunningNormaliser(**vars(fed(rewards)))
    assert restored.normalise(0.01) == pytest.approx((0.01 - mean(rewards)) / stdev(rewards))


@pytest.mark.parametrize("rewards", [[], [5], [0, 0], [0.35] * 6 + [0.35 + 1e-8]])
def test_without_a_spread_nothing_stands_out(rewards):
    assert fed(rewards).normalise(1) == 0
