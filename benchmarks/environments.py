"""Train on three environments that others wrote, and score simple rules on the same test.

uv run --with PATH/verifiers/environments/alphabet_sort benchmarks/environments.py needle names game

`names` is `alphabet_sort` from the verifiers repository. It makes its problems from lists of names
on the Hugging Face hub. So that no hub is needed, it is given lists of Reasoning Gym's names.
"""

import argparse
import json
import random
import re
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import chdir, closing
from dataclasses import dataclass
from pathlib import Path

from measure import print_header, print_row

import ratoon
from ratoon.core.episodes import Episode
from ratoon.core.progress import no_progress
from ratoon.core.task import EventLoop, Reply
from ratoon.evaluation.eval_sets import load_eval_set
from ratoon.evaluation.settings import EvalSetConfig
from ratoon.rollout.player import BasePlayer, as_outcome
from ratoon.tasks.builder import BuildContext

Rule = Callable[[list[dict]], str]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GUESSING = Path(__file__).resolve().parents[1] / "examples" / "guessing.py"
LEARNING = {"optimizer": "muon", "lr": 1e-3, "kl_weight": 0}

NEEDLE = {
    "task": "reasoning-gym:needle_haystack",
    "env_arg": ["min_num_statements=2", "max_num_statements=5"],
    "gym_prompt": "none",
    "max_tokens": 5,
    "eval_size": 200,
}
NAMES = {
    "task": "verifiers:alphabet-sort",
    "env_arg": [
        "taskset.max_turns=1",
        "taskset.min_names_per_turn=2",
        "taskset.max_names_per_turn=2",
    ],
    "max_tokens": 36,
    "eval_size": 100,
    "reward_range": (0, 1),
}
GAME = {"task": f"{GUESSING}:Guessing"}


def tagged(names: Sequence[str]) -> str:
    return "\n".join(["<alphabetical_sorted>", *names, "</alphabetical_sorted>"])


def first_name(messages: list[dict]) -> str:
    return messages[-1]["content"].split()[0]


def unsorted(messages: list[dict]) -> str:
    return tagged(re.search(r"name: (.*)", messages[-1]["content"])[1].split(", "))


def bisection(messages: list[dict]) -> str:
    guess = 500
    for hint, step in zip(messages[2::2], (200, 100), strict=False):
        guess += step if "higher" in hint["content"] else -step
    return f"[{guess}]"


@dataclass(frozen=True)
class Benchmark:
    problems: dict
    training: dict
    constants: Callable[[Sequence[ratoon.Problem]], set[str]]
    """The answers to try. They come from the test itself, which favours the constant."""
    rule: Rule


BENCHMARKS = {
    "needle": Benchmark(
        NEEDLE,
        LEARNING
        | {
            "steps": 50,
            "batch_size": 8,
            "group_size": 16,
            "temperature": 0.7,
            "lr_scheduler": "constant",
        },
        lambda test: {problem.row["answer"] for problem in test},
        first_name,
    ),
    "names": Benchmark(
        NAMES,
        LEARNING | {"steps": 30, "batch_size": 4},
        lambda test: {tagged(problem.row["info"]["ground_truths"][0]) for problem in test[:10]},
        unsorted,
    ),
    "game": Benchmark(GAME, {}, lambda _: {f"[{n}]" for n in range(50, 1000, 50)}, bisection),
}


@dataclass(frozen=True)
class RulePlayer(BasePlayer):
    """Plays with a function of the messages in place of a model."""

    task: ratoon.Task
    loop: EventLoop
    rule: Rule

    async def _attempt_all(self, attempts: Sequence[tuple[ratoon.Problem, int]]) -> list[Episode]:
        return [await self._episode(problem) for problem, _ in attempts]

    async def _episode(self, problem: ratoon.Problem) -> Episode:
        said: list[dict] = []

        async def policy(messages: list[dict], *_: object, **__: object) -> Reply:
            reply = Reply(self.rule(messages))
            said[:] = [*messages, reply.message]
            return reply

        outcome = as_outcome(await self.task.play(problem, policy), 0)
        return Episode((), tuple(said), outcome)


def baselines(benchmark: Benchmark) -> tuple[float, float]:
    """The scores of the best constant and of the rule, on the run's test problems and seeds."""
    with closing(EventLoop()) as loop:
        test = load_eval_set(
            EvalSetConfig.read(benchmark.problems), BuildContext(loop, no_progress)
        )

        def score(rule: Rule) -> float:
            return test.evaluator(RulePlayer(test.task, loop, rule)).evaluate().score

        constants = benchmark.constants(test.problems)
        return max(score(lambda _, text=text: text) for text in constants), score(benchmark.rule)


def write_names() -> None:
    """`datasets` reads a folder with a data set's name in place of the hub's copy."""
    from reasoning_gym.cognition.needle_data import NAMES

    plain = sorted({name for name in NAMES if name.isalpha() and name.istitle()})
    rng = random.Random(0)
    rows = [{"names": [" ".join(rng.sample(plain, 2)) for _ in range(2)]} for _ in range(2500)]
    folder = Path("kalomaze", "alphabetic-arxiv-authors-it1")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))


def main() -> None:
    parser = argparse.ArgumentParser(description="Train on environments that others wrote.")
    parser.add_argument("names", nargs="+", choices=BENCHMARKS)
    parser.add_argument("--output", type=Path, default=Path("runs", "environments"))
    parser.add_argument("--model", default=MODEL)
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)

    print_header("Task", "Before", "After", "Gain", "Verdict", "Constant", "Rule", "Time")
    with chdir(args.output):
        write_names()
        for name in args.names:
            benchmark = BENCHMARKS[name]
            print(f"Training on {name}", file=sys.stderr)
            started = time.perf_counter()
            settings = benchmark.problems | benchmark.training | {"validate_every": 0}
            result = ratoon.train(model=args.model, output=name, **settings)
            seconds = time.perf_counter() - started
            gain = "{:.2f} ({:.2f} to {:.2f})".format(result.gain, *result.interval)
            scores = (f"{score:.3f}" for score in (result.before, result.after))
            simple = (f"{score:.3f}" for score in baselines(benchmark))
            print_row(name, *scores, gain, result.summary()["verdict"], *simple, f"{seconds:.0f} s")


if __name__ == "__main__":
    main()
