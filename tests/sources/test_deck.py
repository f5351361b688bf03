"""The order in which problems are met."""

from itertools import groupby

from hypothesis import given
from hypothesis import strategies as st

from ratoon.core.episodes import Problem
from ratoon.sources.deck import Deck

PROBLEMS = [Problem(str(n)) for n in range(10)]


def test_each_epoch_deals_every_problem_once_and_ends_with_a_short_hand():
    deck = Deck(PROBLEMS, seed=0)

    for _ in range(2):
        hands = [deck.deal(4) for _ in range(3)]
        assert [len(hand) for hand in hands] == [4, 4, 2]
        assert sorted(index for hand in hands for index in hand) == list(range(10))


def test_each_seed_and_each_epoch_has_its_own_order():
    decks = [Deck(PROBLEMS, seed) for seed in (0, 1)]

    assert len({tuple(deck.deal(10)) for deck in decks for _ in range(2)}) == 4


def test_a_family_is_dealt_in_a_row():
    problems = [Problem(str(n), family="xyz"[n % 3]) for n in range(12)]

    families = [problems[index].family for index in Deck(problems, seed=0).deal(12)]

    assert [len(list(run)) for _, run in groupby(families)] == [4, 4, 4]


@given(hands=st.integers(0, 12), size=st.integers(1, 12))
def test_the_count_dealt_is_all_that_another_deck_needs_to_go_on(hands, size):
    deck, resumed = Deck(PROBLEMS, seed=0), Deck(PROBLEMS, seed=0)
    for _ in range(hands):
        deck.deal(size)

    resumed.dealt = deck.dealt

    assert [resumed.deal(size) for _ in range(5)] == [deck.deal(size) for _ in range(5)]
