"""A match is fair to both sides, whichever of them fails."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from benchmarks.error_rates import rates
from ratoon.evaluation import Evaluation, Trial
from ratoon.evaluation.comparison import Match

A = [3, 5, 4, 6, 2, 5, 4, 3, 6, 4]
MIRROR = {"better": "worse", "worse": "better", "inconclusive": "inconclusive"}


def evaluation(values, metric="mean reward"):
    return Evaluation(metric, tuple(Trial(str(n), value) for n, value in enumerate(values)))


def match(a, b, metric="mean reward"):
    return Match.of(evaluation(a, metric), evaluation(b, metric))


def shifted(gains):
    return [None if gain is None else a + gain for a, gain in zip(A, gains, strict=True)]


def test_without_failures_it_is_the_paired_t_test_of_b_less_a():
    b = shifted([1, 2] * 5)

    result = match(A, b)

    assert result.difference.interval == pytest.approx(stats.ttest_rel(b, A).confidence_interval())
    assert (result.difference.value, result.verdict, result.needed) == (1.5, "better", None)


@pytest.mark.parametrize(("metric", "sign"), [("mean reward", 1), ("loss per token", -1)])
def test_a_side_cannot_win_by_failing_where_it_would_have_lost(metric, sign):
    b = shifted([sign * 0.1, None, sign * 0.2] * 3 + [sign * 0.1])

    result = match(A, b, metric)

    assert result.difference.value > 0
    assert (result.verdict, result.n, result.needed) == ("inconclusive", 7, None)
    assert result.is_open_for_failures
    assert match(b, A, metric).verdict == "inconclusive"


def test_the_other_sides_failures_neither_deny_a_win_nor_make_one():
    a = [None, None, *A[2:]]

    assert match(a, shifted([1, 2] * 5)).verdict == "better"
    assert match(a * 10, A * 10).verdict == "inconclusive"


def test_a_clear_win_survives_a_failure():
    assert match(A * 3, [None, *(shifted([3] * 10) * 3)[1:]]).verdict == "better"


def test_what_both_failed_on_counts_against_neither():
    b = shifted([0.1, 0.2] * 5)

    assert match([None, *A], [None, *b]).difference == match(A, b).difference


def test_a_failed_answer_counts_as_wrong_even_if_no_wrong_one_was_seen():
    low, high = match([1] * 40, [1, None] * 20).difference.interval

    assert low < -0.5 < 0 < high


scores = st.none() | st.integers(-3, 3).map(float)


@given(st.lists(st.tuples(scores, scores), min_size=5, max_size=30))
def test_changing_places_mirrors_the_result(pairs):
    a, b = zip((2.0, 3.0), *pairs, strict=True)

    there, back = match(a, b), match(b, a)

    assert back.verdict == MIRROR[there.verdict]
    assert back.difference.value == pytest.approx(-there.difference.value)
    assert back.needed == pytest.approx(there.needed, abs=1)


def test_the_problems_needed_are_those_of_a_power_calculation():
    """A gain of 0.2 standard deviations needs 199 pairs, by the textbook."""
    result = match([5] * 50, [6.2, 4.2] * 25)

    assert result.verdict == "inconclusive"
    assert result.needed == pytest.approx(199, rel=0.1)
    assert match([5] * result.needed, ([6.2, 4.2] * 200)[: result.needed]).verdict == "better"


def test_no_number_of_problems_settles_a_tie_and_a_few_need_six():
    assert match(A, A).needed is None
    assert match([1, 2], [3, 5]).needed == 6


def test_a_loss_compares_across_tokenizers_and_an_unread_problem_is_a_failure():
    def losses(loss, tokens, count):
        trials = (Trial(str(n), loss, tokens) for n in range(count))
        return Evaluation("loss per token", tuple(trials))

    result = Match.of(losses(2.0, 10, 8), losses(1.0, 20, 7))

    assert (result.difference.value, result.n, result.b.failed) == (0, 7, 1)


def test_the_format_rate_is_paired_too():
    def formats(valid):
        trials = (Trial(str(n), 1.0, valid=n < valid) for n in range(50))
        return Evaluation("mean reward", tuple(trials))

    change = Match.of(formats(50), formats(30)).format_difference

    assert change.interval[0] < change.value == -0.4 < change.interval[1] < 0
    assert match(A, A).format_difference is None


@pytest.mark.parametrize(
    "name",
    [
        "equal, normal, 6 pairs",
        "equal, binary, 10 pairs",
        "equal, skewed, 10 pairs",
        "equal, opposed, 8 pairs",
    ],
)
def test_of_a_thousand_matches_of_equals_at_most_fifty_end_better(name):
    assert rates(name, 1000)["better"] <= 0.05


@pytest.mark.parametrize(
    "name", ["equal, families of 50 and 7 of 2", "equal, B fails its worst fifth of 100"]
)
def test_neither_one_large_family_nor_failures_make_a_winner(name):
    assert rates(name, 150)["better"] <= 0.05


def test_a_fifth_of_a_standard_deviation_is_mostly_found_on_250_pairs():
    assert rates("gain of 0.2, 250 pairs", 200)["better"] >= 0.8
