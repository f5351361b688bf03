"""The data of the charts in the report and the dashboard, which ``charts.js`` draws."""

import json
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any

from markupsafe import Markup

from ratoon.evaluation.markup import TEMPLATES

MAX_POINTS = 400

Point = tuple[int, float]

_PART = "reward/"
_TITLES = {
    "avg_score": "Mean reward",
    "validation/score": "Validation score",
    "train/loss": "Loss",
    "margin": "Margin of the better answers",
    "kl": "KL from the stage's start",
    "entropy": "Entropy",
    "tied_share": "Share of tied groups",
    "train/grad_norm": "Gradient norm",
    "train/learning_rate": "Learning rate",
}


@dataclass(frozen=True)
class Chart:
    """Curves that share their axes, at least one of which has a point."""

    title: str
    lines: Mapping[str, Sequence[Point]]
    """By name, each in order of x. An empty one keeps its colour from the next."""
    unit: str = "step"
    """What x counts. With "time", it is seconds since 1970, and is shown in UTC."""
    percent: bool = False
    """Whether the values are shares."""

    @property
    def is_single(self) -> bool:
        """Whether it has one curve, which needs no name."""
        return [*self.lines] == [""]

    @property
    def points(self) -> Sequence[Point]:
        """Those of the first curve."""
        return next(filter(None, self.lines.values()))

    @property
    def last(self) -> float:
        return self.points[-1][1]

    @property
    def last_in_words(self) -> str:
        if self.percent:
            return f"{self.last:.1%}"
        return f"{self.last:,.0f}" if 1000 <= abs(self.last) < 1e9 else f"{self.last:z.3g}"

    @property
    def json(self) -> str:
        lines = [
            {"name": name, "place": place, "points": [(x, float(f"{y:.6g}")) for x, y in points]}
            for place, (name, points) in enumerate(self.lines.items())
            if points
        ]
        chart = {"unit": self.unit, "percent": self.percent, "lines": lines}
        return json.dumps(chart, separators=(",", ":"))

    @property
    def html(self) -> Markup:
        return Markup(TEMPLATES.get_template("chart.html").render(chart=self))


class Plots:
    """The curves of a run, in memory that does not grow with its length."""

    def __init__(self) -> None:
        self._stages: dict[str, dict[str, list[Point]]] = defaultdict(lambda: defaultdict(list))
        self._not_finite: Counter[tuple[str, str]] = Counter()

    def add(self, line: Mapping[str, Any]) -> None:
        """Take the next line of ``metrics.jsonl``."""
        curves = self._stages[line["stage"]]
        for key, value in line.items():
            if value is None or not (key in _TITLES or key.startswith(_PART)):
                continue
            if not (isinstance(value, int | float) and abs(value) <= sys.float_info.max):
                self._not_finite[line["stage"], key] += 1
                continue
            curves[key].append((line["step"], value))
            if len(curves[key]) % (5 * MAX_POINTS) == 0:
                curves[key] = _thinned(curves[key])

    def charts(self) -> dict[str, list[Chart]]:
        return {
            stage: [
                chart(self._title(stage, key), curves[key])
                for key in (*_TITLES, *sorted(curves.keys() - _TITLES))
                if key in curves
            ]
            for stage, curves in self._stages.items()
        }

    def _title(self, stage: str, key: str) -> str:
        title = _TITLES.get(key, f"Reward: {key.removeprefix(_PART)}")
        count = self._not_finite[stage, key]
        return f"{title} ({count} not finite)" if count else title


def charts(metrics: Sequence[Mapping[str, Any]]) -> dict[str, list[Chart]]:
    """The curves of each stage, from the lines of ``metrics.jsonl``."""
    plots = Plots()
    for line in metrics:
        plots.add(line)
    return plots.charts()


def chart(
    title: str,
    series: Sequence[Point] | Mapping[str, Sequence[Point]],
    unit: str = "step",
    *,
    percent: bool = False,
) -> Chart:
    """A chart of one curve, or of several by name, thinned to what a screen can show."""
    lines = series if isinstance(series, Mapping) else {"": series}
    return Chart(title, {name: _thinned(line) for name, line in lines.items()}, unit, percent)


def _thinned(series: Sequence[Point]) -> list[Point]:
    """Downsample to the ends and each span's lowest and highest points, so no spike is lost."""
    if len(series) <= MAX_POINTS:
        return list(series)
    first, *middle, last = series
    # A power of two, so that a later and wider span is made of whole earlier ones.
    width = 1 << ((last[0] - first[0]) // (MAX_POINTS // 2 - 2)).bit_length()
    spans = (list(span) for _, span in groupby(middle, lambda point: point[0] // width))
    extremes = {pick(span, key=itemgetter(1)) for span in spans for pick in (min, max)}
    return [first, *sorted(extremes), last]
