"""Intervals agree with the textbook's, and cover the truth as often as they claim."""

from statistics import fmean

import numpy as np
import pytest
from scipy import stats

from ratoon.evaluation.comparison import compare
from ratoon.evaluation.results import Evaluation, Trial
from ratoon.evaluation.statistics import Estimate, Observation, estimate

VALUES = [0.3, 1.2, -0.4, 2.2, 0.9, 0.1]
LABELS = np.array(["common"] * 60 + ["rare"] * 20)
RUNS = 600


def choices(right, labels=LABELS, families=None):
    """An evaluation of balanced accuracy, from which choices were right."""
    rows = zip(right, labels, families or [None] * len(labels), strict=True)
    trials = (Trial("", float(hit), label=label, family=family) for hit, label, family in rows)
    return Evaluation("balanced accuracy", tuple(trials))


def coverage(estimates, truth):
    return fmean(e.interval[0] <= truth <= e.interval[1] for e in estimates)


def test_a_plain_mean_gets_students_interval():
    result = estimate([Observation(value) for value in VALUES])

    assert result.value == pytest.approx(fmean(VALUES))
    assert result.interval == pytest.approx(stats.ttest_1samp(VALUES, 0).confidence_interval())


def test_strata_count_equally_and_get_welchs_interval():
    few = [5.0, 9.0, 4.0]
    seen = [Observation(v, stratum="many") for v in VALUES] + [Observation(v) for v in few]

    result = estimate(seen)

    welch = stats.ttest_ind(VALUES, np.negative(few), equal_var=False).confidence_interval()
    assert result.value == pytest.approx((fmean(VALUES) + 6) / 2)
    assert result.interval == pytest.approx([end / 2 for end in welch])


def test_weights_weigh_the_mean():
    assert estimate([Observation(1, weight=3), Observation(5, weight=1)]).value == 2


def test_one_observation_has_no_interval():
    assert estimate([Observation(0.3)]) == Estimate(0.3, None)


@pytest.mark.parametrize(("values", "extremes"), [(VALUES, None), ([1, 0, 1, 1, 1], (0, 1))])
def test_copies_within_a_cluster_do_not_narrow_the_interval(values, extremes):
    once = [Observation(value, cluster=str(n)) for n, value in enumerate(values)]

    assert estimate(once * 10, extremes).interval == pytest.approx(
        estimate(once, extremes).interval
    )


def test_all_right_is_not_certainty():
    result = Evaluation("mean reward", (Trial("", 1.0),) * 20)

    exact = stats.binomtest(20, 20).proportion_ci()
    assert result.score == 1
    assert result.interval == pytest.approx((exact.low, 1), abs=0.03)


def test_agreeing_on_every_problem_is_not_proof_of_no_difference():
    low, high = compare(choices([True] * 80), choices([True] * 80)).gain.interval

    assert 0.02 < high == -low < 0.1


@pytest.mark.parametrize(("common", "rare"), [(0.7, 0.5), (0.95, 0.8)])
def test_the_interval_of_balanced_accuracy_covers_the_truth_95_times_in_100(common, rare):
    right = np.random.default_rng(0).random((RUNS, 80)) < np.where(LABELS == "rare", rare, common)

    estimates = [choices(run).estimate for run in right]

    assert 0.93 <= coverage(estimates, (common + rare) / 2) <= 0.985


@pytest.mark.parametrize("gain", [0.0, 0.1])
def test_the_interval_of_a_paired_gain_covers_the_truth_95_times_in_100(gain):
    rng = np.random.default_rng(0)
    before, redrawn, changed = rng.random((3, RUNS, 80))
    after = np.where(changed < 0.4, redrawn, before)

    gains = [
        compare(choices(old < 0.6), choices(new < 0.6 + gain)).gain
        for old, new in zip(before, after, strict=True)
    ]

    assert 0.95 <= coverage(gains, gain) <= 0.995


def test_a_family_that_spans_labels_still_counts_as_one():
    """Each scene is asked once for each label, and the model gets it all right or all wrong."""
    labels, families = ["respond", "ignore", "stop"] * 30, [str(n // 3) for n in range(90)]
    scenes = np.random.default_rng(0).random((RUNS, 30)) < 0.6

    estimates = [choices(run.repeat(3), labels, families).estimate for run in scenes]

    assert coverage(estimates, 0.6) >= 0.92


def test_three_windows_that_agree_are_no_verdict_however_many_problems_they_hold():
    def windows(values):
        trials = (Trial("", value, family=str(n % 3)) for n, value in enumerate(values))
        return Evaluation("preference", tuple(trials))

    before, after = windows([0.5, 0.5, 0.5] * 20), windows([0.61, 0.62, 0.63] * 20)

    assert after.interval is None
    assert compare(before, after).verdict == "inconclusive"


def test_four_wins_of_four_are_no_verdict():
    before, after = (Evaluation("mean reward", (Trial("", value),) * 4) for value in (0.0, 1.0))

    assert compare(before, after).verdict == "inconclusive"
    assert after.interval[0] < 0.6


def test_one_heavy_cluster_does_not_hide_its_own_spread():
    weights = [50, *[2] * 7]
    runs = np.random.default_rng(0).normal(size=(RUNS, 8))

    estimates = [estimate(list(map(Observation, run, weights))) for run in runs]

    assert coverage(estimates, 0) >= 0.95


def test_a_few_equal_values_are_not_taken_for_certainty():
    assert estimate([Observation(0.5)] * 5).interval is None
    assert estimate([Observation(0.5)] * 6).interval == (0.5, 0.5)
