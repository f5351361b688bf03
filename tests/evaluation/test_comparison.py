"""A comparison tests the mean, and is fair to both sides, whichever of them fails."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.error_rates import rates
from ratoon.evaluation.comparison import Match, compare
from ratoon.evaluation.results import Evaluation, Trial

A = [3, 5, 4, 6, 2, 5, 4, 3, 6, 4] * 20
MIRROR = {"better": "worse", "worse": "better", "inconclusive": "inconclusive"}


def match(a, b, metric="mean reward", stated=None):
    sides = (tuple(Trial(str(n), value) for n, value in enumerate(side)) for side in (a, b))
    return compare(*(Evaluation(metric, trials, stated) for trials in sides))


def shifted(*gains):
    gains = (gains * len(A))[: len(A)]
    return [None if gain is None else a + gain for a, gain in zip(A, gains, strict=True)]


def test_a_steady_lead_on_few_problems_counts_only_within_a_known_range():
    a, b = A[:40], shifted(3, 4)[:40]

    open_ended, beyond = match(a, b), match(a, b, stated=(0, 5))

    assert match(a, b, stated=(0, 10)).verdict == "better"
    assert "extreme outcomes rarer than 1.8%" in match(A, shifted(3, 4)).missing
    assert (open_ended.gain.interval, open_ended.needed) == (None, 183)
    assert "183 unrelated problems" in open_ended.missing
    assert "--reward-range" in open_ended.missing
    assert (beyond.verdict, "from 2 to 10, beyond" in beyond.missing) == ("inconclusive", True)


@pytest.mark.parametrize(("metric", "sign"), [("mean reward", 1), ("loss per token", -1)])
def test_a_side_cannot_win_by_failing_where_it_would_have_lost(metric, sign):
    b = shifted(sign * 0.5, None, sign * 0.6, sign * 0.5)

    result = match(A, b, metric, (0, 10))

    assert result.gain.value > 0
    assert (result.verdict, result.n, result.needed) == ("inconclusive", 150, None)
    assert "only one side failed" in result.missing
    assert match(b, A, metric, (0, 10)).verdict == match(A, b, metric).verdict == "inconclusive"


def test_the_other_sides_failures_neither_deny_a_win_nor_make_one():
    a = [None] * 10 + A[10:]

    assert match(a, shifted(1, 2)).verdict == "better"
    assert match(a, A).verdict == "inconclusive"


def test_a_clear_win_survives_a_failure():
    assert match(A, [None, *shifted(3)[1:]], stated=(0, 10)).verdict == "better"


def test_what_both_failed_on_counts_against_neither():
    b = shifted(0.1, 0.2)

    assert match([None, *A], [None, *b]).gain == match(A, b).gain


def test_a_failed_answer_counts_as_wrong_even_if_no_wrong_one_was_seen():
    low, high = match([1] * 40, [1, None] * 20, "accuracy").gain.interval

    assert low < -0.5 < 0 < high


def test_answers_to_unrelated_prompts_give_no_verdict():
    def preferring(value):
        trials = (Trial(str(n), value, unrelated=True) for n in range(500))
        return Evaluation("preference", tuple(trials))

    result = compare(preferring(0.5), preferring(0.9))

    assert (result.verdict, "no evidence" in result.missing) == ("inconclusive", True)


scores = st.none() | st.integers(-3, 3).map(float)


@given(st.lists(st.tuples(scores, scores), min_size=5, max_size=30))
def test_changing_places_mirrors_the_result(pairs):
    a, b = zip((2.0, 3.0), *pairs, strict=True)

    there, back = match(a, b, stated=(-3, 3)), match(b, a, stated=(-3, 3))

    assert back.verdict == MIRROR[there.verdict]
    assert back.gain.value == pytest.approx(-there.gain.value)


def test_the_problems_needed_are_about_those_of_a_power_calculation():
    """A gain of 0.1 standard deviations needs 787 pairs, by the textbook."""
    result = match([5] * 200, [6.1, 4.1] * 100)

    assert result.verdict == "inconclusive"
    assert result.needed == pytest.approx(787, rel=0.15)
    assert match([5] * 800, [6.1, 4.1] * 400).verdict == "better"


def test_no_number_of_problems_settles_a_tie_and_a_few_need_six():
    assert match(A, A).needed is None
    assert match([1, 2], [3, 5], stated=(0, 5)).needed == 6


def test_a_loss_compares_across_tokenizers_and_an_unread_problem_is_a_failure():
    def losses(loss, tokens, count):
        trials = (Trial(str(n), loss, tokens) for n in range(count))
        return Evaluation("loss per token", tuple(trials))

    result = Match.of(losses(2.0, 10, 8), losses(1.0, 20, 7))

    assert (result.comparison.gain.value, result.comparison.n, result.b.failed) == (0, 7, 1)


def test_the_format_rate_is_paired_too():
    def formats(valid):
        trials = (Trial(str(n), 1.0, valid=n < valid) for n in range(50))
        return Evaluation("mean reward", tuple(trials))

    change = Match.of(formats(50), formats(30)).format_difference

    assert change.interval[0] < change.value == -0.4 < change.interval[1] < 0


@pytest.mark.parametrize(
    "name",
    [
        "equal, opposed, 6 pairs, range",
        "equal, families of 50 and 7 of 2, range",
        "B fails its worst 70 %, range",
        "disasters, 40 pairs",
        "disasters, 40 pairs, range",
        "lopsided, 250 pairs",
    ],
)
def test_a_candidate_that_is_no_better_is_rarely_called_so(name):
    assert rates(name, 100)["better"] <= 0.05


def test_a_fifth_of_a_standard_deviation_is_mostly_found_on_250_pairs():
    assert rates("gain of 0.2, 250 pairs", 100)["better"] >= 0.75
