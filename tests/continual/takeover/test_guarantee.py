"""Calibration and audits, on simulated models whose true agreement is known."""

import numpy as np
import pytest

from ratoon.continual.takeover.guarantee import Audit, Refrains, Trial, find_threshold
from ratoon.evaluation.verdicts import level_of

GRID = np.linspace(0, 1, 2001)
MODELS = {
    "calibrated": GRID**0.25,
    "just short everywhere": np.full_like(GRID, 0.949),
    "wrong where it is surest": np.where(GRID > 0.9, 0.8, 0.97),
}
"""The chance of agreeing at each confidence, which is uniform."""


def calibrate(chances, draw):
    places = draw.integers(1, len(GRID), 625)
    trials = [*map(Trial, GRID[places], draw.random(len(places)) < chances[places])]
    return find_threshold(trials[:125], [trials[125:]], 0.95, level_of(1))


@pytest.mark.parametrize("name", MODELS)
def test_true_agreement_is_seldom_below_the_level(name):
    chances, draw = MODELS[name], np.random.default_rng(0)
    found = filter(None, (calibrate(chances, draw) for _ in range(300)))
    assert sum(chances[t.confidence <= GRID].mean() < 0.95 for t in found) <= 15


def test_a_good_model_takes_over_most_calls_and_one_without_answers_none():
    found = calibrate(np.where(GRID > 0.2, 0.995, 0.3), np.random.default_rng(0))
    assert 0.7 < found.share < 0.85
    assert find_threshold([Trial(0, False)] * 9, [[Trial(0, False)] * 99], 0.95, 0.025) is None


def test_audits_bear_the_level_and_fail_soon_below_it():
    audit = Audit(0.95)
    for draw in np.random.default_rng(0).random(5000):
        audit.add(draw < 0.96)
        assert not audit.has_failed
    audit, seen = Audit(0.95), []
    while not audit.has_failed:
        audit.add(False)
        seen.append(audit.is_suspicious)
    assert seen == [False] + [True] * 10


def test_a_perfect_model_passes_whatever_the_pilot_and_each_sample_must_pass():
    pilot, trials = [Trial(0.999, True)] * 5, [Trial(0.99, True)] * 72
    assert find_threshold(pilot, [trials], 0.95, 0.025).share == 1
    assert find_threshold(pilot, [trials, [*trials, Trial(1, False)]], 0.95, 0.025) is None


def test_a_text_beside_a_slot_shows_as_a_run_and_a_retry_does_not():
    refrains = Refrains()
    runs = [refrains.add([f"{n} is late. In French."]) for n in (1, 2, 2, 3)]
    assert runs == [[1, 1], [1, 2], [0, 0], [1, 3]]
