import math

import pytest

from ratoon.core.episodes import Episode, Group, Outcome, Problem, Turn
from ratoon.evaluation.evaluator import preference


def score(*answers):
    """Each answer is a reward, a prompt, its tokens and the model's probability of them."""
    episodes, logprobs = [], {}
    for reward, prompt, tokens, probability in answers:
        turn = Turn((prompt,), tokens)
        episodes.append(Episode((turn,), (), Outcome(reward)))
        logprobs[turn] = (math.log(probability) / len(tokens),) * len(tokens)
    return preference(Group(Problem("only"), tuple(episodes)), logprobs).value


def test_a_pair_scores_the_chance_of_the_better_answer_whatever_its_length():
    assert score((1, 0, (5,) * 19, 0.3), (0, 0, (6,) * 67, 0.2)) == pytest.approx(0.6)


def test_an_answer_that_several_gave_counts_once_with_their_mean_standing():
    lucky, unlucky = (9, 0, (5,), 0.75), (2, 0, (5,), 0.75)
    assert score(lucky, unlucky, (1, 0, (6,), 0.25)) == pytest.approx(0.75 * 0.75)


def test_answers_to_different_prompts_gain_nothing_by_being_short():
    assert score((1, 0, (5,) * 4, 0.5**4), (0, 1, (6,), 0.5)) == pytest.approx(0.5)
    assert score((1, 0, (5,) * 4, 0.9**4), (0, 1, (6,), 0.5)) > 0.7
