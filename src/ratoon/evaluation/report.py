"""A run's report: one HTML file that needs nothing else."""

import base64
import hashlib
import json
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any, NamedTuple

from markupsafe import Markup

from ratoon.config.settings import Settings
from ratoon.evaluation import charts
from ratoon.evaluation.breakdowns import label_tables
from ratoon.evaluation.cases import Cases
from ratoon.evaluation.evidence import Evidence
from ratoon.evaluation.markup import TEMPLATES

MAX_WRONG_CASES = 1000
WORST_CASES, BEST_CASES = 20, 4


class Setting(NamedTuple):
    """One of a run's settings, as text."""

    name: str
    value: str
    is_changed: bool
    default: str | None
    """None if Ratoon has none, or chooses one for each run."""


def listed(config: Settings) -> list[Setting]:
    """The settings that a run saves, in order of name."""
    changed, defaults = config.changed(), type(config).model_construct().saved()
    return [
        Setting(name, _text(value), name in changed, _text(defaults.get(name, "")) or None)
        for name, value in sorted(config.saved().items())
        if name != "output"
    ]


def render_report(
    title: str,
    evidence: Evidence,
    metrics: Sequence[Mapping[str, Any]],
    warnings: Sequence[str],
    settings: Sequence[Setting],
) -> str:
    """The page. Whatever a model or a user wrote is shown as text."""
    cases = Cases(evidence)
    worst = cases.worst()[: MAX_WRONG_CASES if cases.have_answers else WORST_CASES]
    shown = {case.number for case in worst}
    best = [case for case in cases.all[::-1] if case.number not in shown and case.after.messages]
    script = Markup(f"/*\n{_assets('uplot.LICENSE.txt')}*/\n{_assets('uplot.min.js', 'charts.js')}")
    return TEMPLATES.get_template("report.html").render(
        title=title,
        evidence=evidence,
        warnings=warnings,
        cases=cases,
        worst=worst,
        best=[case for case in best if not cases.is_wrong(case.after)][:BEST_CASES],
        label_tables=label_tables(evidence.last),
        curves=charts.charts(metrics),
        settings=settings,
        styles=_assets("style.css", "runs.css", "uplot.min.css", "charts.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _assets(*names: str) -> Markup:
    """Files that the dashboard serves, and that a report holds."""
    folder = files("ratoon") / "dashboard" / "static"
    return Markup("\n".join((folder / name).read_text("utf-8") for name in names))
