"""A run's report: one HTML file that needs nothing else."""

from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from ratoon.evaluation import charts
from ratoon.evaluation.breakdowns import label_tables, mistakes
from ratoon.evaluation.evidence import Evidence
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
    environment = Environment(
        loader=PackageLoader(__package__, "templates"), autoescape=True, undefined=StrictUndefined
    )
    return environment.get_template("report.html").render(
        title=title,
        evidence=evidence,
        curves=charts.charts(metrics),
        box=(charts.WIDTH, charts.HEIGHT),
        label_tables=label_tables(evidence.last),
        mistakes=mistakes(evidence.last),
        max_mistakes=MAX_MISTAKES,
        samples=_samples(evidence),
        warnings=warnings,
        config=config,
    )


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
