"""The order in which problems are met."""

from itertools import groupby

from hypothesis import given
from hypothesis import strategies as st

from ratoon.core.episodes import Problem
from ratoon.rollout.sources import EpochSampler

PROBLEMS = [Problem(str(n)) for n in range(10)]


def test_each_epoch_deals_every_problem_once_and_ends_with_a_short_hand():
    epochs = EpochSampler(PROBLEMS, seed=0)

    for _ in range(2):
        batches = [epochs.sample(4) for _ in range(3)]
        assert [len(indices) for indices in batches] == [4, 4, 2]
        assert sorted(index for indices in batches for index in indices) == list(range(10))


def test_each_seed_and_each_epoch_has_its_own_order():
    samplers = [EpochSampler(PROBLEMS, seed) for seed in (0, 1)]

    assert len({tuple(epochs.sample(10)) for epochs in samplers for _ in range(2)}) == 4


def test_a_family_is_dealt_in_a_row():
    problems = [Problem(str(n), family="xyz"[n % 3]) for n in range(12)]

    families = [problems[index].family for index in EpochSampler(problems, seed=0).sample(12)]

    assert [len(list(run)) for _, run in groupby(families)] == [4, 4, 4]


@given(batches=st.integers(0, 12), size=st.integers(1, 12))
def test_the_count_dealt_is_all_that_another_deck_needs_to_go_on(batches, size):
    epochs, resumed = EpochSampler(PROBLEMS, seed=0), EpochSampler(PROBLEMS, seed=0)
    for _ in range(batches):
        epochs.sample(size)

    resumed.drawn = epochs.drawn

    assert [resumed.sample(size) for _ in range(5)] == [epochs.sample(size) for _ in range(5)]
