"""How often `compare` and the canary's test are wrong, and how often they find a real gain.

uv run benchmarks/error_rates.py [--runs 1000]

Simulated scores go through the product's own `compare` and `CanaryTest`. Exits 1 if a target is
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
from ratoon.evaluation.comparison import compare
from ratoon.evaluation.results import Evaluation, Trial
from ratoon.evaluation.verdicts import LEVEL, CanaryTest, Range, level_of

Draw = Callable[[Generator, int], np.ndarray]

SHAPES: dict[str, Draw] = {
    "normal": lambda rng, n: rng.normal(size=n),
    "binary": lambda rng, n: 1.0 * (rng.random(n) < 0.7),
    "rare": lambda rng, n: 1.0 * (rng.random(n) < 0.03),
    "skewed": lambda rng, n: rng.lognormal(0, 1.5, n),
}
normal = SHAPES["normal"]
UNIT = (0.0, 1.0)


def judge(
    a: np.ndarray,
    b: np.ndarray,
    families: Iterable[int] | None = None,
    stated: Range | None = None,
    level: float = LEVEL,
) -> str:
    """The verdict on B. NaN stands for a rollout that failed."""
    names = list(map(str, range(len(a)) if families is None else families))

    def evaluation(values: np.ndarray) -> Evaluation:
        trials = (
            Trial(str(index), None if np.isnan(value) else value, family=names[index])
            for index, value in enumerate(values.tolist())
        )
        return Evaluation("mean reward", tuple(trials), stated)

    return compare(evaluation(a), evaluation(b), level).verdict


def equal(rng: Generator, shape: str, n: int, stated: Range | None = None) -> str:
    return judge(SHAPES[shape](rng, n), SHAPES[shape](rng, n), stated=stated)


def opposed(rng: Generator, n: int) -> str:
    """On each problem one side, chosen by a coin flip, scores 1 and the other 0."""
    a = 1.0 * (rng.random(n) < 0.5)
    return judge(a, 1 - a, stated=UNIT)


def clustered(rng: Generator, sizes: list[int]) -> str:
    """Each side has its own luck with each family, which all of its problems share."""
    families = np.repeat(np.arange(len(sizes)), sizes)
    a, b = (1.0 * (rng.random(len(sizes)) < 0.5)[families] for _ in "ab")
    return judge(a, b, families, UNIT)


def failing(rng: Generator, n: int, share: float, stated: Range | None = None) -> str:
    """B fails where it does worst, which leaving failures out would reward."""
    a, b = rng.random(n), rng.random(n)
    return judge(a, np.where(b < share, np.nan, b), stated=stated)


def disastrous(rng: Generator, n: int, stated: Range | None = None, fails: bool = False) -> str:
    """Equal means, but B is a little ahead on 98 % of the problems and far behind on the rest."""
    b = disaster(rng, n)
    return judge(np.full(n, 0.98), np.where(fails & (b == 0), np.nan, b), stated=stated)


def lopsided(rng: Generator, n: int, tail: float = 1.0) -> str:
    """Equal means, but B's losses have a long tail."""
    a = normal(rng, n)
    return judge(a, a + np.exp(tail**2 / 2) - rng.lognormal(0, tail, n))


def spread(rng: Generator, n: int) -> str:
    return judge(normal(rng, n), 4 * normal(rng, n))


def rounds(rng: Generator, n: int) -> str:
    """Whether any of 24 candidates passes, as in the rounds of `watch`."""
    draws = ((normal(rng, n), normal(rng, n), level_of(number)) for number in range(1, 25))
    passes = any(judge(a, b, level=level) == "better" for a, b, level in draws)
    return "better" if passes else "inconclusive"


def gaining(rng: Generator, n: int, gain: float) -> str:
    """The gain is in standard deviations of a pair's difference."""
    a = normal(rng, n)
    return judge(a, a + gain + normal(rng, n))


def more_often_right(rng: Generator, n: int) -> str:
    """57 % against 43 % is a gain of 0.2 standard deviations."""
    return judge(1.0 * (rng.random(n) < 0.43), 1.0 * (rng.random(n) < 0.57), stated=UNIT)


def canary(
    rng: Generator,
    live: Draw = normal,
    rival: Draw | None = None,
    *,
    requests: int = 2500,
    users: int | None = None,
    share: float = 0.5,
    drift: float = 0.0,
    stated: Range | None = None,
) -> str:
    """The verdict on a canary with rewards from ``rival``, by default the same as ``live``.

    With ``users``, requests come from that many returning users, a few of them very active. Each
    user has a bias as large as the noise.
    """
    who, common = np.arange(requests), np.linspace(0, drift, requests)
    if users:
        habits = rng.lognormal(size=users)
        who = rng.choice(users, requests, p=habits / habits.sum())
        common += normal(rng, users)[who]
    arms = (rng.random(users or requests) < share)[who]
    rewards = common + np.where(arms, (rival or live)(rng, requests), live(rng, requests))

    test = CanaryTest(stated)
    for user, arm, reward in zip(who.tolist(), arms.tolist(), rewards.tolist(), strict=True):
        test.add(str(user), reward, canary=arm)
    return test.verdict


def disaster(rng: Generator, n: int) -> np.ndarray:
    return 1.0 * (rng.random(n) > 0.02)


def heavy_users(rng: Generator) -> str:
    """Equal means by reward: the canary is ahead for most users, and behind for the heaviest."""
    sizes = np.where(rng.random(300) < 0.1, 30, 2)
    arms, test = rng.random(300) < 0.5, CanaryTest(UNIT)
    for user in rng.permutation(np.repeat(np.arange(300), sizes)).tolist():
        gain = arms[user] * (0.3 if sizes[user] == 2 else -0.18)
        test.add(str(user), rng.uniform(0.4, 0.6) + gain, canary=bool(arms[user]))
    return test.verdict


def jackpot(rng: Generator, stated: Range | None = None) -> str:
    """Equal means, since A wins 250 on one problem in 200. A fifth of the samples lack that."""
    a = rng.choice([0.0, 10, 250], 300, p=[0.92, 0.075, 0.005])
    return judge(a, 10.0 * (rng.random(300) < 0.2), stated=stated)


def steady(rng: Generator, n: int) -> np.ndarray:
    return np.full(n, 0.98)


def shifted(gain: float = 0.0, scale: float = 1.0) -> Draw:
    return lambda rng, n: gain + scale * normal(rng, n)


def long_tailed(rng: Generator, n: int) -> np.ndarray:
    return np.exp(0.5) - rng.lognormal(size=n)


class Case(NamedTuple):
    play: Callable[[Generator], str]
    least: float = 0.0
    most: float = 0.05
    """The bounds on the share of runs that end ``better``."""


POWER = (0.75, 1.0)
CASES = {
    "equal, normal, 250 pairs": Case(partial(equal, shape="normal", n=250)),
    "equal, skewed, 250 pairs": Case(partial(equal, shape="skewed", n=250)),
    "equal, binary, 100 pairs, range": Case(partial(equal, shape="binary", n=100, stated=UNIT)),
    **{f"equal, opposed, {n} pairs, range": Case(partial(opposed, n=n)) for n in (6, 9)},
    "equal, 20 families of 5, range": Case(partial(clustered, sizes=[5] * 20)),
    "equal, families of 50 and 7 of 2, range": Case(partial(clustered, sizes=[50, *[2] * 7])),
    "B fails its worst 70 %, 250 pairs": Case(partial(failing, n=250, share=0.7)),
    "B fails its worst 70 %, range": Case(partial(failing, n=250, share=0.7, stated=UNIT)),
    "B fails its disasters, 250 pairs": Case(partial(disastrous, n=250, fails=True)),
    **{f"disasters, {n} pairs": Case(partial(disastrous, n=n)) for n in (7, 40, 183, 300)},
    **{
        f"disasters, {n} pairs, range": Case(partial(disastrous, n=n, stated=UNIT))
        for n in (7, 40, 200)
    },
    **{f"lopsided, {n} pairs": Case(partial(lopsided, n=n)) for n in (30, 250)},
    "very lopsided, 250 pairs": Case(partial(lopsided, n=250, tail=1.5)),
    "four times the spread, 250 pairs": Case(partial(spread, n=250)),
    "jackpots, 300 pairs": Case(jackpot, most=0.25),  # beyond any test that knows no range
    "jackpots, 300 pairs, range": Case(partial(jackpot, stated=(0, 250))),
    "24 rounds of 500 pairs": Case(partial(rounds, n=500)),
    "gain of 0.2, 250 pairs": Case(partial(gaining, n=250, gain=0.2), *POWER),
    "gain of 0.2, 250 binary pairs, range": Case(partial(more_often_right, n=250), *POWER),
    "canary, equal, normal": Case(canary),
    "canary, equal, rare, share 0.1": Case(partial(canary, live=SHAPES["rare"], share=0.1)),
    "canary, equal, skewed, share 0.1": Case(partial(canary, live=SHAPES["skewed"], share=0.1)),
    "canary, equal, 600 users who return": Case(partial(canary, users=600)),
    "canary, equal, drifting": Case(partial(canary, drift=3.0)),
    "canary, disasters": Case(partial(canary, live=steady, rival=disaster)),
    "canary, disasters, range": Case(partial(canary, live=steady, rival=disaster, stated=UNIT)),
    "canary, heavy users lose, range": Case(heavy_users),
    "canary, lopsided": Case(partial(canary, rival=long_tailed)),
    "canary, twice the spread, share 0.1": Case(partial(canary, rival=shifted(0, 2), share=0.1)),
    "canary, gain of 0.2, 2,500 users": Case(partial(canary, rival=shifted(0.2)), *POWER),
    "canary, gain of 1, 600 users who return": Case(
        partial(canary, rival=shifted(1), users=600), *POWER
    ),
    "canary, gain of 0.5, 600 users": Case(
        partial(canary, rival=shifted(0.5), requests=600), *POWER
    ),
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
