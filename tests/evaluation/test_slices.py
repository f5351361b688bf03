"""Figures for each archetype and difficulty."""

import pytest

from ratoon.core.episodes import Problem
from ratoon.evaluation.breakdowns import placed, slice_figures, slice_table
from ratoon.evaluation.results import Evaluation, Trial


def evaluation(**values):
    """Trials of each level, with these values."""
    trials = [
        Trial(f"{level}-{index}", value, level=level)
        for level, listed in values.items()
        for index, value in enumerate(listed)
    ]
    return Evaluation("mean reward", tuple(trials))


def test_each_difficulty_has_its_own_score_interval_and_failures():
    found = slice_figures(evaluation(easy=range(1, 8), hard=[-2, None], lost=[None]))

    easy, hard, lost = found["by_difficulty"].values()
    assert (easy["score"], easy["n"], easy["failure_rate"]) == (4, 7, 0)
    assert easy["interval"] == pytest.approx((2.002, 5.998), abs=1e-3)  # Student's t, by hand
    assert (hard["score"], hard["interval"], hard["failure_rate"]) == (-2, None, 0.5)
    assert (lost["score"], lost["failed"]) == (None, 1)
    assert found["by_archetype"] == {}


def test_a_gain_on_easy_problems_does_not_hide_a_loss_on_hard_ones():
    before = evaluation(easy=[2] * 200, hard=[2] * 200, lost=[2])
    after = evaluation(easy=[5] * 200, hard=[1] * 200, lost=[None])

    header, easy, hard, lost = slice_table(after, before)

    gain = header.index("Paired gain")
    assert (easy[gain][:7], hard[gain][:7]) == ("+3 (+2.", "-1 (-1.")
    assert lost == ["Difficulty lost", "no score", "", "0", "1"]


def test_problems_of_one_kind_need_no_table():
    assert slice_table(evaluation(easy=[1, 2])) == []


@pytest.mark.parametrize(
    ("problem", "expected"),
    [
        (Problem("a", {"difficulty": "x"}, level="hard", archetype="degen"), ("degen", "hard")),
        (Problem("a", {"archetype": "degen", "difficulty": 3}), ("degen", "3")),
        (Problem("a", {"messages": [], "fields": {"difficulty": "easy"}}), (None, "easy")),
        (Problem("a", {"archetype": ["not", "a", "name"]}), (None, None)),
    ],
)
def test_a_problem_or_its_data_row_says_where_it_belongs(problem, expected):
    trial = placed(Trial("a", 1.0), problem)

    assert (trial.archetype, trial.level) == expected
