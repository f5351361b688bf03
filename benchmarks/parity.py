"""Reward by step for Ratoon and for TRL, on sums that have one right answer.

uv run --with trl==1.20.0 benchmarks/parity.py

Both get the same sums, model, precision, adapter shape, optimizer and loss. Each has its own
random numbers, and so its own order of the sums.
"""

import os

# The Hub client reads this when it is imported.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import argparse
import json
import random
import re
import sys
import tempfile
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev

from datasets import Dataset
from measure import print_header, print_row
from transformers import set_seed
from trl import GRPOConfig, GRPOTrainer
from trl_step import grpo_settings, lora
from workloads import WORKLOADS

import ratoon
from ratoon.backends.torch import hardware
from ratoon.backends.torch.learner import ADAM_BETAS

SHAPE = replace(WORKLOADS["gate"], answer_tokens=4, precision=hardware.detect("cpu").precision)
LEARNING_RATE = 5e-4
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def sums(seed: int) -> list[dict]:
    pairs = [(a, b) for a in range(10) for b in range(10)]
    random.Random(seed).shuffle(pairs)
    return [{"prompt": f"Add {a} and {b}. Answer:", "total": a + b} for a, b in pairs]


def right(messages: list, reply: str, row: dict) -> float:
    """The first number in the reply is the sum."""
    return float(re.findall(r"\d+", reply)[:1] == [str(row["total"])])


def ratoon_curve(seed: int, steps: int, folder: Path) -> list[float]:
    data, test, template = folder / "sums.jsonl", folder / "test.jsonl", folder / "plain.jinja"
    data.write_text("\n".join(map(json.dumps, sums(seed))))
    test.write_text("\n".join(json.dumps({"prompt": f"{n}+0=", "total": n}) for n in range(6)))
    template.write_text(TEMPLATE)
    result = ratoon.train(
        task="chat",
        data=data,
        eval_data=test,
        reward=right,
        chat_template=template,
        model=SHAPE.model,
        backend="cpu",
        precision=SHAPE.precision,
        steps=steps,
        batch_size=SHAPE.prompts,
        group_size=SHAPE.answers,
        max_tokens=SHAPE.answer_tokens,
        kl_weight=SHAPE.kl_weight,
        lr=LEARNING_RATE,
        lr_scheduler="constant",
        warmup_steps=0,
        validate_every=0,
        seed=seed,
        output=folder / "run",
    )
    lines = (result.output / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["avg_score"] for line in lines]


def trl_curve(seed: int, steps: int, folder: Path) -> list[float]:
    curve = []

    def score(completions: list[str], total: list[int], **_: object) -> list[float]:
        rewards = [right([], c, {"total": t}) for c, t in zip(completions, total, strict=True)]
        curve.append(fmean(rewards))
        return rewards

    settings = GRPOConfig(
        **grpo_settings(SHAPE, SHAPE.prompts * SHAPE.answers, steps),
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        adam_beta2=ADAM_BETAS[1],
        seed=seed,
        output_dir=str(folder),
    )
    set_seed(seed)
    problems = Dataset.from_list(sums(seed))
    GRPOTrainer(SHAPE.model, score, settings, problems, peft_config=lora(SHAPE)).train()
    return curve


def spread(values: list[float]) -> str:
    return f"{fmean(values):.2f} ± {stdev(values):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare reward curves with TRL's.")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()
    if args.seeds < 2:
        parser.error("a spread needs two seeds or more")

    curves: dict[object, list[list[float]]] = {ratoon_curve: [], trl_curve: []}
    for seed in range(args.seeds):
        for train, found in curves.items():
            with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
                found.append(train(seed, args.steps, Path(folder)))
                print(train.__name__, seed, found[-1])

    print_header("Step", "Ratoon", "TRL")
    for step in range(args.steps):
        print_row(step + 1, *(spread([curve[step] for curve in each]) for each in curves.values()))
    print_row("All", *(spread([fmean(curve) for curve in each]) for each in curves.values()))


if __name__ == "__main__":
    main()
