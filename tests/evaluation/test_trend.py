"""The trend across a suite's evaluations."""

import numpy as np
import pytest
from scipy import stats

from ratoon.evaluation.comparison import compare, trend
from ratoon.evaluation.results import Evaluation, Trial


def evaluations(values, metric="mean reward"):
    """One for each row, with a problem for each column."""
    return [
        Evaluation(metric, tuple(Trial(str(index), value) for index, value in enumerate(row)))
        for row in values
    ]


@pytest.mark.parametrize("runs", [3, 4, 5])
def test_the_trend_is_the_mean_slope_of_the_problems(runs):
    rng = np.random.default_rng(runs)
    hardness = 100 * rng.normal(size=200)  # which pairing takes out
    values = hardness + 0.5 * np.arange(runs)[:, None] + rng.normal(size=(runs, 200))
    slopes = np.polyfit(np.arange(runs), values, 1)[0]

    found = trend(evaluations(values.tolist()))

    assert found.gain.value == pytest.approx(slopes.mean())
    assert found.gain.interval == pytest.approx(
        stats.ttest_1samp(slopes, 0).confidence_interval(), abs=0.04
    )
    assert found.verdict == "better"


def test_a_rising_loss_is_a_decline():
    losses = [[run + problem / 7 for problem in range(200)] for run in range(3)]

    assert trend(evaluations(losses, "loss per token")).verdict == "worse"


def test_a_problem_that_failed_in_any_run_is_left_out():
    found = trend(evaluations([[1, 90, 1], [2, None, 2], [3, 0, 3]]))

    assert (found.gain.value, found.n) == (1, 2)


def test_problems_are_paired_by_name_when_one_model_skipped_some():
    before, after = evaluations([[10, 20, 30], [11, 21, 31]], "preference")

    found = compare(before, Evaluation("preference", after.trials[1:]))

    assert (found.gain.value, found.n) == (1, 2)
