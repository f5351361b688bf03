"""How often `compare` and the canary's test are wrong, and how often they find a real gain.

uv run benchmarks/error_rates.py [--runs 1000]

Simulated scores go through the product's own `Match` and `CanaryTest`. Exits 1 if a target is
missed. The seeds are fixed, so the figures are the same on any machine.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from ratoon.core.seeds import derive_seed
from ratoon.core.task import Metric
from ratoon.evaluation import Evaluation, Trial
from ratoon.evaluation.comparison import Match
from ratoon.evaluation.sequential import CanaryTest

Draw = Callable[[Generator, int], np.ndarray]

SHAPES: dict[str, Draw] = {
    "normal": lambda rng, n: rng.normal(size=n),
    "binary": lambda rng, n: 1.0 * (rng.random(n) < 0.7),
    "rare": lambda rng, n: 1.0 * (rng.random(n) < 0.03),
    "skewed": lambda rng, n: rng.lognormal(0, 1.5, n),
    "two-peaked": lambda rng, n: rng.choice([0.1, 0.9], n) + rng.normal(0, 0.01, n),
}
normal = SHAPES["normal"]


def judge(
    a: np.ndarray,
    b: np.ndarray,
    families: Iterable[int] | None = None,
    metric: Metric = "mean reward",
) -> str:
    """The verdict on B. NaN stands for a rollout that failed."""
    names = list(map(str, range(len(a)) if families is None else families))

    def evaluation(values: np.ndarray) -> Evaluation:
        trials = (
            Trial(str(index), None if np.isnan(value) else value, family=names[index])
            for index, value in enumerate(values.tolist())
        )
        return Evaluation(metric, tuple(trials))

    return Match.of(evaluation(a), evaluation(b)).verdict


def equal(rng: Generator, shape: str, n: int) -> str:
    return judge(SHAPES[shape](rng, n), SHAPES[shape](rng, n))


def opposed(rng: Generator, n: int) -> str:
    """On each problem one side, as likely either, is clearly ahead: the hardest for a t test."""
    a = SHAPES["two-peaked"](rng, n)
    return judge(a, 1 - a, metric="preference")


def clustered(rng: Generator, sizes: list[int]) -> str:
    """Each side has its own luck with each family, which all of its problems share."""
    families = np.repeat(np.arange(len(sizes)), sizes)
    a, b = (normal(rng, len(sizes))[families] + 0.3 * normal(rng, len(families)) for _ in "ab")
    return judge(a, b, families)


def failing(rng: Generator, n: int) -> str:
    """B fails on its worst fifth, which leaving failures out would reward."""
    a, b = normal(rng, n), normal(rng, n)
    return judge(a, np.where(b < np.quantile(b, 0.2), np.nan, b))


def lopsided(rng: Generator, n: int) -> str:
    """Equal means, but B is mostly a little ahead and now and then far behind."""
    a = normal(rng, n)
    return judge(a, a + np.exp(0.5) - rng.lognormal(size=n))


def gaining(rng: Generator, n: int, gain: float) -> str:
    """The gain is in standard deviations of a pair's difference."""
    a = normal(rng, n)
    return judge(a, a + gain + normal(rng, n))


def canary(
    rng: Generator,
    shape: str = "normal",
    *,
    requests: int = 1000,
    users: int | None = None,
    share: float = 0.5,
    gain: float = 0.0,
    drift: float = 0.0,
    spread: float = 1.0,
) -> str:
    """The first verdict of a canary that is checked after every request.

    Given ``users``, they come back, a few of them very often, and each has a bias as large as the
    noise. ``spread`` multiplies the canary's rewards.
    """
    who = np.arange(requests)
    rewards = SHAPES[shape](rng, requests) + np.linspace(0, drift, requests)
    if users:
        habits = rng.lognormal(size=users)
        who = rng.choice(users, requests, p=habits / habits.sum())
        rewards += normal(rng, users)[who]
    arms = (rng.random(users or requests) < share)[who]
    rewards = np.where(arms, spread * rewards + gain, rewards)

    test = CanaryTest(share)
    for user, arm, reward in zip(who.tolist(), arms.tolist(), rewards.tolist(), strict=True):
        test.add(str(user), reward, canary=arm)
        if (verdict := test.verdict) != "inconclusive":
            return verdict
    return "inconclusive"


class Case(NamedTuple):
    play: Callable[[Generator], str]
    least: float = 0.0
    most: float = 0.05
    """The bounds on the share of runs that end ``better``."""


NO_TARGET = (0.0, 1.0)
CASES = {
    "equal, normal, 250 pairs": Case(partial(equal, shape="normal", n=250)),
    "equal, normal, 6 pairs": Case(partial(equal, shape="normal", n=6)),
    "equal, binary, 100 pairs": Case(partial(equal, shape="binary", n=100)),
    "equal, binary, 10 pairs": Case(partial(equal, shape="binary", n=10)),
    "equal, skewed, 100 pairs": Case(partial(equal, shape="skewed", n=100)),
    "equal, skewed, 10 pairs": Case(partial(equal, shape="skewed", n=10)),
    **{f"equal, opposed, {n} pairs": Case(partial(opposed, n=n)) for n in (3, 6, 8)},
    "equal, 20 families of 5": Case(partial(clustered, sizes=[5] * 20)),
    "equal, families of 50 and 7 of 2": Case(partial(clustered, sizes=[50, *[2] * 7])),
    "equal, B fails its worst fifth of 100": Case(partial(failing, n=100)),
    "equal means, lopsided, 30 pairs": Case(partial(lopsided, n=30), *NO_TARGET),
    "equal means, lopsided, 250 pairs": Case(partial(lopsided, n=250), *NO_TARGET),
    "gain of 0.2, 250 pairs": Case(partial(gaining, n=250, gain=0.2), 0.8, 1.0),
    "canary, equal, normal": Case(canary),
    "canary, equal, rare, share 0.1": Case(partial(canary, shape="rare", share=0.1)),
    "canary, equal, skewed, share 0.1": Case(partial(canary, shape="skewed", share=0.1)),
    "canary, equal, 60 users who return": Case(partial(canary, users=60)),
    "canary, equal, drifting": Case(partial(canary, drift=3.0)),
    "canary, equal means, twice the spread": Case(partial(canary, spread=2, share=0.1), *NO_TARGET),
    "canary, gain of 0.2, 2,500 users": Case(partial(canary, gain=0.2, requests=2500), 0.8, 1.0),
    "canary, gain of 0.5, 400 users": Case(partial(canary, gain=0.5, requests=400), 0.8, 1.0),
    "canary, gain of 0.5, share 0.1": Case(partial(canary, gain=0.5, share=0.1), *NO_TARGET),
}


def rates(name: str, runs: int) -> dict[str, float]:
    """The share of a case's runs that end in each verdict."""
    rng = np.random.default_rng(derive_seed(name))
    verdicts = Counter(CASES[name].play(rng) for _ in range(runs))
    return {verdict: verdicts[verdict] / runs for verdict in ("better", "worse")}


def main() -> None:
    parser = argparse.ArgumentParser(description="Simulate comparisons and canaries.")
    parser.add_argument("--runs", type=int, default=1000)
    runs, missed = parser.parse_args().runs, False
    print(f"{f'Of {runs} runs':44}better   worse")
    for name, case in CASES.items():
        found = rates(name, runs)
        holds = case.least <= found["better"] <= case.most
        missed |= not holds
        note = "" if holds else "  misses its target"
        print(f"{name:44}{found['better']:6.1%}  {found['worse']:6.1%}{note}", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
