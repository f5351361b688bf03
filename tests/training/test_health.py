"""Which metrics make a warning, and which do not."""

import pytest

from ratoon.training.metrics import diagnose

HEALTHY = {"tied_share": 0.25, "cut_off_share": 0.1, "entropy": 0.8}
TIED = HEALTHY | {"tied_share": 1.0}


@pytest.mark.parametrize(
    ("symptom", "trouble", "remedy"),
    [
        ({"tied_share": 1.0}, "tied", "--group-size"),
        ({"cut_off_share": 0.75}, "cut off", "--max-tokens"),
        ({"entropy": 0.001, "tied_share": 0.95}, "entropy", "--entropy-bonus"),
    ],
)
def test_a_lasting_symptom_is_named_with_its_remedy(symptom, trouble, remedy):
    troubles = diagnose([HEALTHY] + [HEALTHY | symptom] * 3)

    assert list(troubles) == [trouble]
    assert remedy in troubles[trouble]


@pytest.mark.parametrize(
    "lines",
    [
        pytest.param([HEALTHY] * 3, id="healthy"),
        pytest.param([TIED, TIED, HEALTHY, TIED], id="passing ties"),
        pytest.param([HEALTHY | {"entropy": 0.001}] * 3, id="confident but still learning"),
        pytest.param([dict.fromkeys(HEALTHY)] * 3, id="supervised"),
    ],
)
def test_a_run_that_can_learn_gets_no_warning(lines):
    assert diagnose(lines) == {}


def test_a_short_stage_is_judged_only_once_it_has_finished():
    assert diagnose([TIED]) == {}
    assert list(diagnose([TIED], finished=True)) == ["tied"]
