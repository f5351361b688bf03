"""Four ways to learn to trade, each given the same time: python benchmarks/modes.py

All begin with one adapter that knows only the format, and end on the same test scenarios. The logs
are those of one informed agent and two that ignore the news, and hold realised profit.
"""

import argparse
import signal
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from agents import milliseconds

import ratoon
from ratoon.evaluation.breakdowns import standing
from ratoon.tasks.trading.task import DEFAULTS

LOGGED_WORLDS = 1000
UNTESTED = {"task": "trading", "validate_every": 0, "eval_size": 2}
ENDLESS = {"steps": 10_000, "lr_scheduler": "constant", "warmup_steps": 3, "save_every": 10_000}
RUNS = {
    "Online": {"mode": "online", "method": "grpo", "profit": "expected"},
    "Hybrid, half online": {
        "mode": "hybrid",
        "method": "grpo",
        "hybrid_online_ratio": 0.5,
        "profit": "expected",
    },
    "Offline, outcomes": {"mode": "offline", "method": "grpo"},
    "Supervised, best third": {"mode": "offline", "method": "sft", "top_share": 1 / 3},
}


@dataclass
class Clock:
    """A progress callback that interrupts a run after the step that ends nearest to ``limit``."""

    limit: float
    steps: int = 0
    seconds: float = 0.0
    _started: float = 0.0

    def __call__(self, activity: str, done: int, total: int, detail: str = "") -> None:
        if not activity.startswith("Training"):
            return
        if not done:
            self._started = time.perf_counter()
            return
        self.steps, self.seconds = done, time.perf_counter() - self._started
        if self.seconds * (1 + 0.5 / done) >= self.limit:
            signal.raise_signal(signal.SIGINT)


def train_for(seconds: float, output: Path, **settings: object) -> tuple[Path, Clock]:
    clock = Clock(seconds)
    with suppress(ratoon.RunInterruptedError):
        ratoon.train(**UNTESTED, **ENDLESS, **settings, output=output, progress=clock)
    return max((output / "checkpoints").glob("step-*")), clock


def scores(adapter: Path, seed: int) -> str:
    tested = ratoon.evaluate(task="trading", adapter=adapter, seed=seed).evaluation
    return f"{tested.describe(tested.estimate)} | {standing(tested).share_in_words}"


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare four ways to train, at equal time.")
    parser.add_argument("--minutes", type=float, default=4, help="of training for each")
    parser.add_argument("--seed", type=int, default=0, help="of the logs, training and the test")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, runs = Path(name), {}
        logs, agents = folder / "logs", ["informed", "momentum", "random"]
        ratoon.simulate(agent=agents, episodes=LOGGED_WORLDS, seed=args.seed, output=logs)
        warm = ratoon.train(**UNTESTED, method="sft", seed=args.seed, output=folder / "warm")
        for index, (title, settings) in enumerate(RUNS.items()):
            print(f"Training: {title}", file=sys.stderr)
            runs[title] = train_for(
                60 * args.minutes,
                folder / str(index),
                **settings,
                adapter=warm.adapter,
                data=None if settings["mode"] == "online" else logs,
                seed=args.seed,
            )

        _, online = runs["Online"]
        episodes = DEFAULTS["grpo_batch_size"] * DEFAULTS["group_size"]
        market, step = episodes * milliseconds("easy", 1000) / 1000, online.seconds / online.steps
        print(f"Simulator: {market:.2f} s of a {step:.1f} s step, {market / step:.1%}", flush=True)

        print("\n| Training | Steps | Time | Mean profit (95 % interval) | Share of `informed`'s |")
        print(f"|---|---|---|---|---|\n| None | 0 | | {scores(warm.adapter, args.seed)} |")
        for title, (adapter, clock) in runs.items():
            cells = f"{title} | {clock.steps} | {clock.seconds:.0f} s"
            print(f"| {cells} | {scores(adapter, args.seed)} |", flush=True)


if __name__ == "__main__":
    main()
