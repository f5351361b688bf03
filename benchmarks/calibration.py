"""How often a calibration promises too much, and how soon audits notice a fall in agreement.

    uv run benchmarks/calibration.py

A simulated model's confidence is uniform, and its chance of agreeing at each confidence is known.
"""

from statistics import median

import numpy as np
from numpy.random import Generator

from ratoon.continual.takeover.guarantee import Audit, Trial, find_threshold
from ratoon.evaluation.verdicts import level_of

LEVEL, RUNS, AUDIT_SHARE = 0.95, 1000, 0.05
GRID = np.linspace(0, 1, 2001)
MODELS = {
    "92 % right, and calibrated": 1 - 0.4 * (1 - GRID) ** 4,
    "just short at every confidence": np.full_like(GRID, 0.949),
    "wrong where it is surest": np.where(GRID > 0.9, 0.8, 0.97),
}


def falls_short(chances: np.ndarray, calls: int, attempt: int, draw: Generator) -> bool:
    """Whether a round on so many held-out calls takes over with true agreement below the level."""
    places = draw.integers(1, len(GRID), calls)
    agreed = draw.random(calls) < chances[places]
    trials = [*map(Trial, GRID[places].tolist(), agreed.tolist())]
    found = find_threshold(trials[: calls // 5], [trials[calls // 5 :]], LEVEL, level_of(attempt))
    return bool(found and chances[found.confidence <= GRID].mean() < LEVEL)


def calls_until_handed_back(agreement: float, draw: Generator) -> int:
    audit, calls = Audit(LEVEL), 0
    while not audit.has_failed:
        calls += 1 if audit.is_suspicious else draw.geometric(AUDIT_SHARE)
        audit.add(draw.random() < agreement)
    return calls


def main() -> None:
    draw = np.random.default_rng(0)
    for name, chances in MODELS.items():
        once = sum(falls_short(chances, 2000, 1, draw) for _ in range(RUNS))
        rounds = [(n, round(400 * 1.5**n)) for n in range(1, 5)]
        ever = sum(any(falls_short(chances, c, n, draw) for n, c in rounds) for _ in range(RUNS))
        print(f"{name}: short in {once / RUNS:.1%}, and in any of four rounds in {ever / RUNS:.1%}")
    for agreement, runs in ((0, RUNS), (0.5, RUNS), (0.8, RUNS), (0.9, RUNS), (LEVEL, 50)):
        calls = median(calls_until_handed_back(agreement, draw) for _ in range(runs))
        print(f"At {agreement:.0%} agreement, handed back after a median of {calls:,.0f} calls")


if __name__ == "__main__":
    main()
