"""Profit as a headline, and its standing among scripted agents."""

import random
from statistics import fmean

import pytest

from ratoon.core.episodes import Outcome, Problem
from ratoon.core.errors import TaskError
from ratoon.evaluation.breakdowns import baselines_in_words, standing
from ratoon.evaluation.evaluator import Evaluator
from ratoon.evaluation.results import Evaluation, Trial
from tests.rollout.scripted import Played, scripted_player


def evaluation(rows):
    """From rows of the profits of the policy, wait and informed."""
    trials = (Trial("", own, baselines={"wait": w, "informed": i}) for own, w, i in rows)
    return Evaluation("mean profit", tuple(trials))


def evaluate(loop, outcome):
    async def play(problem, policy):
        return outcome

    player = scripted_player(loop, Played(play, "mean profit"))
    return Evaluator(player, [Problem(str(n)) for n in range(8)], seed=0).evaluate()


def test_the_headline_is_the_money_and_not_the_reward(loop):
    result = evaluate(loop, Outcome(0.5, {"stake": 25}, profit=-12))

    assert (result.score, result.parts["stake"].value) == (-12, 25)
    assert standing(result) is None


def test_a_task_that_reports_no_profit_is_told_so(loop):
    with pytest.raises(TaskError, match="mean profit needs an Outcome with a profit"):
        evaluate(loop, Outcome(0.5))


def test_always_waiting_is_not_read_as_always_being_wrong(loop):
    assert evaluate(loop, Outcome(0, profit=0)).interval == (0, 0)


def test_a_failed_episode_is_left_out_of_the_baselines_too():
    found = standing(evaluation([(6, 1, 11), (7, 2, 12), (8, 3, 13)] * 2 + [(None, 0, 900)]))

    assert found.baselines["informed"].value == 12
    assert found.over_wait.interval == (5, 5)
    assert found.share_of_informed.interval == pytest.approx((0.5, 0.5))


def test_there_is_no_share_of_a_profit_that_may_be_nothing():
    result = evaluation([(5, 0, 100), (5, 0, -98)] * 10)

    assert standing(result).share_of_informed is None
    assert "informed has no measurable profit" in baselines_in_words(result)[0]


def test_the_interval_of_the_share_covers_the_truth_95_times_in_100():
    luck = random.Random(0)

    def covers():
        expert = [luck.choices([80, -100], [0.88, 0.12])[0] for _ in range(100)]
        rows = [(gain if luck.random() < 0.6 else 0, 0, gain) for gain in expert]
        low, high = standing(evaluation(rows)).share_of_informed.interval
        return low < 0.6 < high

    assert 0.92 < fmean(covers() for _ in range(300)) < 0.98
