"""The report is one inert file."""

import html
import re
from dataclasses import replace

from ratoon.evaluation.charts import charts
from ratoon.evaluation.evidence import START, Evidence
from ratoon.evaluation.report import Setting, render_report
from ratoon.evaluation.results import Evaluation, Trial

MARKUP = "</pre><script>alert(1)</script>"


def report(text):
    """A report with this text wherever a model or a user has a say."""
    messages = ({"role": "user", "content": text}, {"role": "assistant", "content": f"said {text}"})
    trial = Trial(text, 1.0, label=text, prediction=f"{text}!", messages=messages)
    kinds = [replace(trial, archetype=f"{text} {n}", level=text) for n in range(3)]
    result = Evaluation("balanced accuracy", tuple(kinds))
    metrics = [{"stage": "grpo", "step": n, "avg_score": n, f"reward/{text}": 0} for n in (1, 2)]
    evidence, settings = (
        Evidence({START: result, "grpo": result}),
        [Setting(text, text, True, text)],
    )
    return render_report(text, evidence, metrics, [text], settings)


def test_markup_from_a_model_or_a_user_is_shown_as_text():
    page = report(MARKUP)

    assert MARKUP not in page
    assert page.count(f"said {html.escape(MARKUP)}") == 2 * 3
    assert f"Archetype {html.escape(MARKUP)} 2" in page


def test_the_report_has_its_conclusion_and_curves_and_needs_no_other_file():
    page = report("plain")

    assert "No verdict: balanced accuracy went from 100.0% to 100.0%" in page
    assert page.count("<figure class") == 2
    assert re.findall(r"\b(?:src|href)=|url\(|@import|<link", page) == []


def test_curves_skip_missing_values():
    losses = {1: 4.0, 2: None, 3: 2.0}
    lines = [{"stage": "sft", "step": n, "train/loss": v, "kl": 0.0} for n, v in losses.items()]

    loss, kl = charts(lines)["sft"]

    assert loss.points == [(1, 4.0), (3, 2.0)]
    assert {y for _, y in kl.points} == {0.0}


def test_the_failure_rate_stands_beside_the_score():
    result = Evaluation("mean reward", (*(Trial(n, 2.0) for n in "abc"), Trial("d", None)))

    page = render_report("run", Evidence({START: result, "grpo": result}), [], [], [])

    assert "25.0% got no score" in page
    assert page.count(">1 (25.0%)</td>") == 2
