"""The data of the charts in the report and the dashboard, which ``charts.js`` draws."""

import json
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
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
    "unscored_share": "Episodes without a score",
    "cut_off_share": "Answers cut off",
    "validation/score": "Validation score",
    "train/loss": "Loss",
    "margin": "Margin of the better answers",
    "kl": "KL from the stage's start",
    "entropy": "Entropy",
    "tied_share": "Tied groups",
    "train/grad_norm": "Gradient norm",
    "train/learning_rate": "Learning rate",
}
_DRAWN_UNLESS_ZERO = ("unscored_share", "cut_off_share")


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
    note: str = ""
    """What a reader must know of the last value."""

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
        self._latest: dict[tuple[str, str], Mapping[str, Any]] = {}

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
            self._latest[line["stage"], key] = line
            if len(curves[key]) % (5 * MAX_POINTS) == 0:
                curves[key] = _thinned(curves[key])

    def charts(self) -> dict[str, list[Chart]]:
        return {
            stage: [
                self._chart(stage, key)
                for key in (*_TITLES, *sorted(curves.keys() - _TITLES))
                if key in curves
                and (key not in _DRAWN_UNLESS_ZERO or any(value for _, value in curves[key]))
            ]
            for stage, curves in self._stages.items()
        }

    def _chart(self, stage: str, key: str) -> Chart:
        part, line, notes = key.removeprefix(_PART), self._latest[stage, key], []
        unscored, weight = line.get("unscored_share"), line.get(f"weight/{part}")
        if key == "avg_score" and isinstance(unscored, float) and unscored:
            notes.append(f"The last is from only the {1 - unscored:.0%} of episodes with a score.")
        if isinstance(weight, float):
            notes.append(f"Before its weight of {weight:.3g}.")
        if count := self._not_finite[stage, key]:
            notes.append(f"Values that are not finite, and are left out: {count}.")
        title = _TITLES.get(key, f"Reward: {part}")
        is_share = key in _TITLES and key.endswith("_share")
        drawn = chart(title, self._stages[stage][key], percent=is_share)
        return replace(drawn, note=" ".join(notes))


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
