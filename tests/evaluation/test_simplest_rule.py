"""A verdict is set beside a rule that reads no prompt."""

import pytest

from ratoon.evaluation.evidence import START, Evidence
from ratoon.evaluation.results import Evaluation, Trial

LABELS = ["spam", "ham", "ham"] * 40


def labelled(answers):
    return [
        Trial(str(n), float(label == answer), label=label, prediction=answer)
        for n, (label, answer) in enumerate(zip(LABELS, answers, strict=True))
    ]


def scoring(value, **fields):
    return [Trial(str(n), value + n % 2 / 100, **fields) for n in range(200)]


@pytest.mark.parametrize(
    ("metric", "start", "hollow", "real"),
    [
        ("accuracy", labelled("?" * 120), labelled(["ham"] * 120), labelled(LABELS)),
        ("balanced accuracy", labelled("?" * 120), labelled(["spam"] * 120), labelled(LABELS)),
        ("preference", scoring(0.1), scoring(0.45), scoring(0.9)),
        ("mean profit", *(scoring(v, baselines={"wait": 0, "informed": 9}) for v in (-5, -1, 3))),
    ],
)
def test_a_gain_that_only_catches_up_with_the_rule_is_no_plain_better(metric, start, hollow, real):
    caught_up, ahead = (
        Evidence({START: Evaluation(metric, (*start,)), "sft": Evaluation(metric, (*end,))})
        for end in (hollow, real)
    )

    assert caught_up.conclusion.startswith("Better, but not measurably above the simplest rule:")
    assert ahead.conclusion.startswith("Better:")
    assert [each.tone(is_warned=False) for each in (caught_up, ahead)] == ["warning", "better"]
    assert ahead.tone(is_warned=True) == "warning"
