"""Which turn gets the credit."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ratoon.core.backend import Update
from ratoon.core.episodes import Episode, Group, Outcome, Problem, Turn
from ratoon.core.errors import TaskError
from ratoon.rollout.sources import RecordedSource
from ratoon.training.algorithms.grpo import Grpo

EPISODE, RETURN, GAE = (
    {},
    {"credit": "return", "gamma": 1},
    {"credit": "gae", "gamma": 1, "gae_lambda": 1},
)
by_turn = pytest.mark.parametrize("credit", [RETURN, GAE], ids=["return", "gae"])


def played(said, *rewards):
    """An episode of one letter a turn, whose prompts hold all that it said before."""
    tokens = tuple(said.encode())
    turns = tuple(Turn((1, *tokens[:n]), tokens[n : n + 1], (-1.0,)) for n in range(len(said)))
    return Episode(turns, (), Outcome(sum(rewards), turn_rewards=rewards))


def scored(episode, reward, turn_rewards=()):
    return replace(episode, outcome=Outcome(reward, turn_rewards=turn_rewards))


def advantages(credit, *episodes, scale=False):
    return Grpo(**credit, scale_rewards=scale).credited(Group(Problem("only"), episodes)).advantages


def close(rows):
    return [pytest.approx(row) for row in rows]


# The second turn decides, R for right or W for wrong, and the fourth pays. The first earns noise,
# which here happens to favour those that go on to choose wrongly.
DELAYED = (
    played("aRxx", -4, 0, 0, 1),
    played("aRxx", -2, 0, 0, 1),
    played("aWxx", 2, 0, 0, 0),
    played("aWxx", 4, 0, 0, 0),
)


def deciding_turn(credit):
    return [row[1] for row in advantages(credit, *DELAYED)]


def test_credit_by_episode_blames_the_right_choice_for_earlier_noise():
    assert deciding_turn(EPISODE) == [-3.5, -1.5, 1.5, 3.5]


def test_the_return_gives_the_deciding_turn_its_discounted_reward_and_none_of_the_noise():
    assert deciding_turn(RETURN) == [0.5, 0.5, -0.5, -0.5]
    assert deciding_turn({"credit": "return", "gamma": 0.5}) == [0.125, 0.125, -0.125, -0.125]


@pytest.mark.parametrize("gae_lambda", [0, 0.95, 1])
def test_gae_credits_the_deciding_turn_and_not_the_turn_that_is_paid(gae_lambda):
    rows = advantages({"credit": "gae", "gamma": 1, "gae_lambda": gae_lambda}, *DELAYED)

    assert [row[1:] for row in rows] == close([[2 / 3, 0, 0]] * 2 + [[-2 / 3, 0, 0]] * 2)


@by_turn
def test_scaling_keeps_a_noisy_turn_from_drowning_the_deciding_one(credit):
    rows = advantages(credit, *DELAYED, scale=True)

    assert [row[1] for row in rows] == pytest.approx([0.75**0.5] * 2 + [-(0.75**0.5)] * 2)


def test_gae_has_the_textbook_value_with_the_others_returns_as_its_critic():
    first, _ = advantages(
        {"credit": "gae", "gamma": 0.5, "gae_lambda": 0.5}, played("ab", 1, 4), played("cd", 0, 2)
    )

    surprises = 1 + 0.5 * 2 - 1, 4 - 2  # the other's returns are 1 and 2
    assert first == pytest.approx([surprises[0] + 0.25 * surprises[1], surprises[1]])


def test_gae_prefers_members_at_the_same_state_to_those_at_the_same_turn():
    rows = advantages(GAE, played("ax", 0, 5), played("ay", 0, 3), played("bx", 0, 100))

    assert [row[1] for row in rows] == [5 - 3, 3 - 5, 100 - 4]


@by_turn
def test_one_turn_is_credited_as_an_episode_is(credit):
    group = played("a", 1), played("b", 3), played("c", 8)

    assert advantages(credit, *group, scale=True) == close(advantages(EPISODE, *group, scale=True))


def test_the_reward_that_no_turn_claims_falls_on_the_last():
    credit, other = {"credit": "return", "gamma": 0.5}, played("cd", 0, 0)

    assert advantages(credit, scored(played("ab"), 4), other)[0] == [1, 2]
    assert advantages(credit, scored(played("ab"), 6, (2, 0)), other)[0] == [2, 2]


@pytest.mark.parametrize(("credit", "lead"), [(RETURN, 0.5), (GAE, 1)])
def test_a_long_episode_counts_once_and_its_turns_without_a_peer_share_its_lead(credit, lead):
    assert advantages(credit, played("abc", 0, 0, 1), played("d", 0)) == [[lead] * 3, [-lead]]


@by_turn
def test_turns_without_a_peer_are_not_credited_with_what_came_before_the_last_peer(credit):
    long, _ = advantages(credit, played("abcd", 50, 0, 0, -1), played("ef", 0, 0), scale=True)

    assert long[0] > 0 > long[1] == long[2] == long[3]
    assert advantages(credit, played("abc", 0, 0, 1)) == [[0, 0, 0]]


@by_turn
def test_an_episode_without_a_score_is_in_no_baseline(credit):
    losers = played("ab", 0, -1), played("cd", 0, -1)

    assert advantages(credit, *losers, scored(played("ef"), None)) == [[0, 0], [0, 0], None]
    assert advantages(credit, scored(played("ef"), None)) == [None]


@by_turn
def test_rounding_is_not_scaled_up_into_a_signal(credit):
    group = [played("ab", 0.1, 0.35)] * 6 + [played("cd", 0.1, float(np.float32(0.35)))]

    assert advantages(credit, *group, scale=True) == [[0, 0]] * 7


@pytest.mark.parametrize(
    ("turn_rewards", "message"), [((1.0,), "1 turn_rewards for 2"), ((math.nan, 1), "finite")]
)
def test_turn_rewards_that_cannot_be_credited_are_refused(turn_rewards, message):
    with pytest.raises(TaskError, match=message):
        advantages(RETURN, scored(played("ab"), 1, turn_rewards))


@by_turn
@given(rewards=st.lists(st.lists(st.floats(-1e6, 1e6), max_size=4), min_size=1, max_size=6))
def test_scaled_advantages_are_small_whatever_the_lengths_and_rewards(credit, rewards):
    rows = advantages(credit, *(played("a" * len(row), *row) for row in rewards), scale=True)

    assert list(map(len, rows)) == list(map(len, rewards))
    assert all(abs(value) <= math.sqrt(len(rows)) for row in rows for value in row)


@pytest.mark.parametrize(("credit", "drawn", "tied"), [(EPISODE, 2, 0.5), (RETURN, 1, 0)])
def test_ties_and_refills_follow_the_credit(backend, credit, drawn, tied):
    equal_totals = played("ab", 1, 0), played("cd", 0, 1)
    groups = [Group(Problem("only"), episodes) for episodes in (equal_totals, DELAYED)]
    method = Grpo(kl_weight=0, **credit, refill_tied=1)

    step = method.step(backend, RecordedSource(groups, seed=0), 1, Update(1e-2))

    assert (len(step.groups), step.metrics["tied_share"], step.updated) == (drawn, tied, True)
