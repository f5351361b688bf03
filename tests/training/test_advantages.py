"""Credit within a group."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ratoon.training.credit import group_advantages


def test_an_advantage_is_the_distance_from_the_mean_in_deviations_or_in_reward():
    assert group_advantages([1, 3, 5]) == [-1, 0, 1]
    assert group_advantages([1, 3, 5], scale=False) == [-2, 0, 2]


@pytest.mark.parametrize(
    "rewards",
    [[0.35] * 7, [0.35] * 6 + [float(np.float32(0.35))], [0.1 + 0.2 - 0.3, 0.0], [1.0]],
    ids=["equal", "rounded to float32", "rounded near zero", "alone"],
)
def test_a_spread_that_is_only_rounding_gives_no_advantage(rewards):
    assert group_advantages(rewards) == [0] * len(rewards)


def test_rewards_on_a_small_scale_are_not_taken_for_rounding():
    assert group_advantages([1e-7, 2e-7, 3e-7]) == pytest.approx([-1, 0, 1])


def test_a_missing_score_is_not_a_zero_that_beats_negative_rewards():
    assert group_advantages([-1, -1, None]) == [0, 0, None]
    assert group_advantages([-1, None, -3], scale=False) == [1, None, -1]


@given(st.lists(st.floats(-1e6, 1e6), min_size=2, max_size=16))
def test_advantages_are_centred_small_and_in_the_order_of_the_rewards(rewards):
    advantages = group_advantages(sorted(rewards))

    assert sum(advantages) == pytest.approx(0, abs=1e-6)
    assert max(map(abs, advantages)) <= math.sqrt(len(rewards))
    assert advantages == sorted(advantages)
