"""Laying out a run's curves for the report's SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

WIDTH, HEIGHT = 300, 120
MAX_POINTS = 400

_TITLES = {
    "validation/score": "Validation score",
    "train/loss": "Loss",
    "avg_score": "Mean reward",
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


def charts(metrics: Sequence[Mapping[str, Any]]) -> dict[str, list[Chart]]:
    """The curves of each stage, from the lines of ``metrics.jsonl``."""
    stages: dict[str, list[Chart]] = {line["stage"]: [] for line in metrics}
    for stage, drawn in stages.items():
        lines = [line for line in metrics if line["stage"] == stage]
        parts = sorted({key for line in lines for key in line if key.startswith("reward/")})
        titles = _TITLES | {key: f"Reward: {key.removeprefix('reward/')}" for key in parts}
        for key, title in titles.items():
            if series := [(line["step"], line[key]) for line in lines if line.get(key) is not None]:
                drawn.append(_chart(title, series))
    return stages


def _chart(title: str, series: list[tuple[int, float]]) -> Chart:
    steps = series[0][0], series[-1][0]
    values = min(value for _, value in series), max(value for _, value in series)
    points = [
        (round(WIDTH * _share(step, *steps), 1), round(HEIGHT * (1 - _share(value, *values)), 1))
        for step, value in series[:: math.ceil(len(series) / MAX_POINTS)]
    ]
    return Chart(title, points, steps, values)


def _share(value: float, low: float, high: float) -> float:
    return (value - low) / (high - low) if high > low else 0.5
