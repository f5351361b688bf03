"""A run's report: one HTML file that needs nothing else."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

from markupsafe import Markup

from ratoon.evaluation import charts
from ratoon.evaluation.breakdowns import label_tables, mistakes
from ratoon.evaluation.evidence import Evidence
from ratoon.evaluation.markup import TEMPLATES
from ratoon.evaluation.results import Trial, direction

BEST_SAMPLES, WORST_SAMPLES = 4, 4
MAX_MISTAKES = 1000


def render_report(
    title: str,
    evidence: Evidence,
    metrics: Sequence[Mapping[str, Any]],
    warnings: Sequence[str],
    config: str,
) -> str:
    """The page. Whatever a model or a user wrote is shown as text."""
    script = Markup(f"/*\n{_assets('uplot.LICENSE.txt')}*/\n{_assets('uplot.min.js', 'charts.js')}")
    return TEMPLATES.get_template("report.html").render(
        styles=_assets("uplot.min.css", "charts.css"),
        script=script,
        script_hash=f"sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}",
        title=title,
        evidence=evidence,
        curves=charts.charts(metrics),
        label_tables=label_tables(evidence.last),
        mistakes=mistakes(evidence.last),
        max_mistakes=MAX_MISTAKES,
        samples=_samples(evidence),
        warnings=warnings,
        config=config,
    )


def _assets(*names: str) -> Markup:
    """Files that the dashboard serves, and that a report holds."""
    folder = files("ratoon") / "dashboard" / "static"
    return Markup("\n".join((folder / name).read_text("utf-8") for name in names))


def _samples(evidence: Evidence) -> list[tuple[Trial, Trial]]:
    """Before and after, for the problems that the trained model did best and worst on."""
    sign = direction(evidence.last.metric)
    pairs = [
        (before, after)
        for before, after in zip(evidence.first.trials, evidence.last.trials, strict=True)
        if before.messages and after.messages and after.value is not None
    ]
    pairs.sort(key=lambda pair: -sign * (pair[1].value or 0))
    return pairs[:BEST_SAMPLES] + pairs[BEST_SAMPLES:][-WORST_SAMPLES:]
