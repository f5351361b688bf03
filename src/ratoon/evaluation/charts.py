"""Laying out a run's curves for the SVG of the report and the dashboard."""

import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any

WIDTH, HEIGHT = 300, 120
MAX_POINTS = 400

_Point = tuple[int, float]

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
    """One curve, scaled into a box of `WIDTH` by `HEIGHT` whose origin is at the top left."""

    title: str
    points: list[tuple[float, float]]
    steps: tuple[int, int]
    values: tuple[float, float]
    last: float


class Plots:
    """The curves of a run, in memory that does not grow with its length."""

    def __init__(self) -> None:
        self._stages: dict[str, dict[str, list[_Point]]] = defaultdict(lambda: defaultdict(list))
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


def chart(title: str, series: Sequence[_Point]) -> Chart:
    """The curve through at least one step and its value."""
    steps = series[0][0], series[-1][0]
    values = min(value for _, value in series), max(value for _, value in series)
    points = [
        (round(WIDTH * _share(step, *steps), 1), round(HEIGHT * (1 - _share(value, *values)), 1))
        for step, value in _thinned(series)
    ]
    return Chart(title, points, steps, values, series[-1][1])


def _thinned(series: Sequence[_Point]) -> list[_Point]:
    """Downsample to the ends and each span's lowest and highest points, so no spike is lost."""
    if len(series) <= MAX_POINTS:
        return list(series)
    first, *middle, last = series
    # A power of two, so that a later and wider span is made of whole earlier ones.
    width = 1 << ((last[0] - first[0]) // (MAX_POINTS // 2 - 2)).bit_length()
    spans = (list(span) for _, span in groupby(middle, lambda point: point[0] // width))
    extremes = {pick(span, key=itemgetter(1)) for span in spans for pick in (min, max)}
    return [first, *sorted(extremes), last]


def _share(value: float, low: float, high: float) -> float:
    return (value - low) / (high - low) if high > low else 0.5
