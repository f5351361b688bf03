"""How long Ratoon and TRL take to reach the same reward on a task of Reasoning Gym.

uv run --with trl==1.20.0 benchmarks/trl_race.py

Both get the same problems, scorer, model, precision, adapter shape, batch, optimizer and loss. No
problem comes twice, so a step's reward is measured on problems that the model has not seen. Times
are those of the steps, without loading. A finished curve is kept in --output and not run again.
"""

import os

# The Hub client reads this when it is imported.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import argparse
import json
import sys
import tempfile
import time
from contextlib import closing, redirect_stdout
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Any

from datasets import Dataset
from environments import NEEDLE
from measure import print_header, print_row
from reasoning_gym import create_dataset
from transformers import TrainerCallback, set_seed
from trl import GRPOConfig, GRPOTrainer
from trl_step import grpo_settings, lora
from workloads import WORKLOADS

import ratoon
from ratoon.backends.torch.learner import ADAM_BETAS
from ratoon.core.progress import no_progress
from ratoon.core.task import EventLoop
from ratoon.integrations.environments.builder import GENERATED_PROBLEMS, read_arguments
from ratoon.tasks.builder import BuildContext
from ratoon.tasks.settings import TaskConfig

WORDS = {
    "task": "reasoning-gym:word_sorting",
    "env_arg": ["min_words=2", "max_words=3"],
    "gym_prompt": "none",
    "max_tokens": 12,
    "eval_size": 1,
}
TASKS = {"word_sorting": WORDS, "needle_haystack": NEEDLE | {"eval_size": 1}}
SHAPE = replace(WORKLOADS["gate"], prompts=4, answers=8, kl_weight=0)
WINDOW = 4
"""A reward is reached when the mean of this many steps, over all seeds, is as high."""

Curve = list[tuple[float, float]]
"""Each step's seconds and mean reward."""


def ratoon_curve(args: argparse.Namespace, seed: int, folder: Path) -> Curve:
    result = ratoon.train(
        **TASKS[args.task],
        model=args.model,
        backend="cpu",
        precision=args.precision,
        steps=args.ratoon_steps,
        batch_size=SHAPE.prompts,
        group_size=SHAPE.answers,
        lora_rank=SHAPE.lora_rank,
        kl_weight=SHAPE.kl_weight,
        lr=args.lr,
        lr_scheduler="constant",
        warmup_steps=0,
        validate_every=0,
        seed=seed,
        output=folder / "run",
    )
    lines = map(json.loads, (result.output / "metrics.jsonl").read_text().splitlines())
    return [(line["seconds/step"], line["avg_score"]) for line in lines]


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []
        self._started = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(time.perf_counter() - self._started)


def trl_curve(args: argparse.Namespace, seed: int, folder: Path) -> Curve:
    posed = TASKS[args.task]
    shape = replace(SHAPE, answer_tokens=posed["max_tokens"])
    with closing(EventLoop()) as loop:
        task = TaskConfig.read(posed).build_task(BuildContext(loop, no_progress))
    arguments = read_arguments(posed["env_arg"])
    dataset = create_dataset(args.task, seed=0, size=GENERATED_PROBLEMS, **arguments)
    entries = {entry["question"]: entry for entry in dataset}
    questions = [problem.row["question"] for problem in task.problems("train")]
    rows = [{"prompt": [{"role": "user", "content": question}]} for question in questions]
    means = []

    def score(prompts: list[list[dict]], completions: list[list[dict]], **_: object) -> list[float]:
        rewards = [
            dataset.score_answer(reply["content"].strip(), entries[asked["content"]])
            for (asked,), (reply,) in zip(prompts, completions, strict=True)
        ]
        means.append(fmean(rewards))
        return rewards

    settings = GRPOConfig(
        **grpo_settings(replace(shape, precision=args.precision), args.micro_batch, args.steps),
        learning_rate=args.lr,
        lr_scheduler_type="constant",
        adam_beta2=ADAM_BETAS[1],
        seed=seed,
        output_dir=str(folder),
    )
    set_seed(seed)
    problems, watch = Dataset.from_list(rows).shuffle(seed), Stopwatch()
    GRPOTrainer(
        args.model, score, settings, problems, callbacks=[watch], peft_config=lora(SHAPE)
    ).train()
    return list(zip(watch.seconds, means, strict=True))


def smoothed(curves: list[Curve]) -> list[tuple[int, float, float]]:
    """From step `WINDOW` on: the step, the time so far and the recent reward, over all seeds."""
    steps = list(zip(*curves, strict=True))
    times = list(accumulate(fmean(seconds for seconds, _ in step) for step in steps))
    rewards = [fmean(reward for _, reward in step) for step in steps]
    ends = range(WINDOW, len(steps) + 1)
    return [(end, times[end - 1], fmean(rewards[end - WINDOW : end])) for end in ends]


def main() -> None:
    parser = argparse.ArgumentParser(description="Time Ratoon and TRL to the same reward.")
    parser.add_argument("--task", choices=TASKS, default="word_sorting")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=16, help="TRL's")
    parser.add_argument("--ratoon-steps", type=int, default=48)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--precision", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--micro-batch", type=int, default=4, help="TRL's")
    parser.add_argument("--model", default=SHAPE.model)
    parser.add_argument("--output", type=Path, default=Path("runs", "trl_race"))
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)

    curves: dict[Any, list[Curve]] = {ratoon_curve: [], trl_curve: []}
    for seed in range(args.seeds):
        for train, found in curves.items():
            kept = args.output / f"{args.task}-{train.__name__}-{seed}.json"
            if not kept.exists():
                with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
                    kept.write_text(json.dumps(train(args, seed, Path(folder))))
            found.append(json.loads(kept.read_text()))

    ours, theirs = map(smoothed, curves.values())
    start, last = theirs[0][2], theirs[-1][2]
    print_header("Reward", "TRL", "Ratoon", "Share of TRL's time")
    for target in (start + last) / 2, last:
        peer, own = (next((p for p in side if p[2] >= target), None) for side in (theirs, ours))
        cells = (f"step {p[0]}, {p[1]:.1f} s" if p else "not reached" for p in (peer, own))
        print_row(f"{target:.2f}", *cells, f"{own[1] / peer[1]:.2f}" if own and peer else "")

    # More steps give noise more chances to reach a reward, which these means are free of.
    for name, side in zip(("Ratoon", "TRL"), curves.values(), strict=True):
        ends = (fmean(reward for _, reward in curve[-len(curve) // 4 :]) for curve in side)
        seconds = fmean(sum(seconds for seconds, _ in curve) for curve in side)
        rewards = ", ".join(f"{end:.2f}" for end in ends)
        print(f"{name}: {seconds:.0f} s, and over the last quarter of its steps {rewards}")


if __name__ == "__main__":
    main()
