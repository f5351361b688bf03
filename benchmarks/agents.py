"""Show that skill pays in the simulator: the scripted agents on the test scenarios of each level.

uv run benchmarks/agents.py [--episodes 1000]
"""

import argparse
import random
import time
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, stdev

from scipy.stats import t

from ratoon.market import AGENTS, World, scenario, scenario_ids
from ratoon.market.scenarios import DIFFICULTIES

OPPOSITES = {"yes": "no", "no": "yes", "long": "short", "short": "long", None: None}


def play(name: str, id: str, seed: int, mirrored: bool = False, shuffled: bool = False) -> World:
    """One episode. Mirrored, the agent takes the other side of each order that it draws."""
    world, luck = World(scenario(id, shuffled_news=shuffled), seed), random.Random(seed)
    while not world.finished:
        decision = AGENTS[name](world.observe("agent"), luck)
        side = OPPOSITES[decision.side] if mirrored else decision.side
        world.act("agent", replace(decision, side=side))
        world.tick()
    return world


def interval(values: Sequence[float]) -> tuple[float, float, float]:
    """The mean, and the ends of its 95 % t interval."""
    mean = fmean(values)
    margin = t.ppf(0.975, len(values) - 1) * stdev(values) / len(values) ** 0.5
    return mean, mean - margin, mean + margin


def measure(difficulty: str, episodes: int) -> tuple[dict[str, list[float]], float]:
    """Realised profits by agent, and the share of the best expected profit that informed gets.

    A mirrored random agent is as random as the first, but has the opposite luck. A pair of their
    episodes counts as one observation, so that the interval holds.
    """
    ids = scenario_ids(difficulty, "test")
    games = [(ids[seed % len(ids)], seed) for seed in range(episodes)]
    worlds = {name: [play(name, *game) for game in games] for name in AGENTS}
    worlds["informed, news shuffled"] = [play("informed", *game, shuffled=True) for game in games]
    profits = {name: [world.profit("agent") for world in worlds[name]] for name in worlds}
    mirrors = [play("random", *game, mirrored=True) for game in games[: episodes // 2]]
    profits["random, in mirrored pairs"] = [
        (profit + mirror.profit("agent")) / 2
        for profit, mirror in zip(profits["random"], mirrors, strict=False)
    ]
    expected = sum(world.expected_profit("agent") for world in worlds["informed"])
    return profits, expected / sum(world.best_expected_profit for world in worlds["informed"])


def milliseconds(difficulty: str, episodes: int) -> float:
    """What a random agent's episode costs, from its id to its last tick."""
    ids, start = scenario_ids(difficulty, "test"), time.process_time()
    for seed in range(episodes):
        play("random", ids[seed % len(ids)], seed)
    return 1000 * (time.process_time() - start) / episodes


def main() -> None:
    parser = argparse.ArgumentParser(description="Play the scripted agents on each level.")
    parser.add_argument("--episodes", type=int, default=1000)
    episodes = parser.parse_args().episodes
    for difficulty in DIFFICULTIES:
        profits, share = measure(difficulty, episodes)
        print(f"{difficulty}: {milliseconds(difficulty, episodes):.2f} ms an episode")
        for name, values in profits.items():
            print("  {:26} {:7.1f}  ({:.1f} to {:.1f})".format(name, *interval(values)))
        print(f"  informed expects {share:.0%} of the best expected profit")


if __name__ == "__main__":
    main()
