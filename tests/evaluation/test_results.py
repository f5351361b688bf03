"""Scores, verdicts, and the words that they are given in."""

import pytest

from ratoon.core.errors import TaskError
from ratoon.evaluation.comparison import compare
from ratoon.evaluation.evidence import START, Evidence
from ratoon.evaluation.results import Evaluation, Trial

LOW, HIGH = [10, 20, 30, 40, 20, 30] * 40, [11, 22, 31, 42, 21, 32] * 40


def evaluation(values, metric="mean reward"):
    return Evaluation(metric, tuple(Trial(str(n), value) for n, value in enumerate(values)))


def test_pairing_finds_a_gain_that_is_small_beside_the_spread_of_the_problems():
    gain = compare(evaluation(LOW), evaluation(HIGH)).gain

    assert gain.value == 1.5
    assert gain.interval == pytest.approx((1.5, 1.5), abs=0.1)


@pytest.mark.parametrize(
    ("before", "after", "metric", "verdict"),
    [
        (LOW, HIGH, "mean reward", "better"),
        (HIGH, LOW, "mean reward", "worse"),
        (HIGH, LOW, "loss per token", "better"),
        (LOW, [15, 18, 33, 36, 22, 27] * 40, "mean reward", "inconclusive"),
        ([10], [99], "mean reward", "inconclusive"),
    ],
)
def test_a_verdict_needs_an_interval_clear_of_zero(before, after, metric, verdict):
    assert compare(evaluation(before, metric), evaluation(after, metric)).verdict == verdict


def test_only_problems_with_both_scores_are_compared():
    comparison = compare(evaluation([None, 2, 3, 4]), evaluation([9, None, 4, 6]))

    assert (comparison.n, comparison.gain.value) == (2, 1.5)
    with pytest.raises(TaskError, match="nothing to compare"):
        compare(evaluation([None, 2]), evaluation([2, None]))


def test_confusion_shows_unknown_predictions_and_pools_the_rarest():
    predictions = ["YES", "YES", "REPLY", "REPLY", *"abcdefg"]
    trials = tuple(Trial("", 0.0, label="YES", prediction=choice) for choice in predictions)

    confusion = Evaluation("balanced accuracy", trials).confusion

    assert confusion == {"YES": {"YES": 2, "REPLY": 2, **dict.fromkeys("abcde", 1), "(other)": 2}}


def test_each_stage_is_held_against_the_one_before_and_the_run_against_its_start():
    stages = {START: LOW, "sft": HIGH, "grpo": [12, 21, 32, 41, 22, 31] * 40}

    evidence = Evidence({name: evaluation(values) for name, values in stages.items()})

    assert [row[-1] for row in evidence.table()] == ["Verdict", "", "better", "no measurable gain"]
    assert evidence.conclusion.startswith(
        "Better: mean reward went from 25 to 26.5 on 240 test problems, a gain of +1.5 (+1.4"
    )
