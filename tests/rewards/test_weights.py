"""The weights that an outcome shows are those that made its reward."""

import pytest

from ratoon.rewards import load_archetypes, score_trajectories
from ratoon.rewards.answers import score_answer
from tests.rewards.players import REASONS, trades


@pytest.mark.parametrize("role", load_archetypes().values(), ids=load_archetypes())
def test_weighted_parts_add_up_to_the_reward(role):
    cohort = [trades([12, 10], amount=50), trades([400, -500], amount=900)]
    answer = score_answer(f'<think>{REASONS}</think>{{"action":"wait"}}', role)

    for outcome in (*score_trajectories(cohort, role), answer):
        terms = [outcome.weights.get(name, 0) * part for name, part in outcome.parts.items()]
        assert sum(terms) == pytest.approx(outcome.reward)
