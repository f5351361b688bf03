"""Run Ratoon and TRL on the same workload, one after the other, each in a fresh process.

uv run --with trl==1.20.0 benchmarks/gate.py
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import median

from measure import Result
from workloads import GATE


def measure(script: str, steps: int, *options: str) -> Result:
    """Run one half, and make sure that it did the whole workload."""
    print(f"Running {script}", *options, file=sys.stderr)
    command = [sys.executable, Path(__file__).with_name(script), "--steps", str(steps), *options]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    result = Result(**json.loads(output))
    assert result.distinct_answers == steps * GATE.prompts * GATE.answers
    assert result.answer_tokens == result.answers * GATE.answer_tokens
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description="Time a GRPO step of Ratoon and of TRL.")
    parser.add_argument("--steps", type=int, default=1, help="steps to take the median of")
    parser.add_argument(
        "--micro-batch", type=int, nargs="+", default=[2, 4], help="TRL's sizes to try"
    )
    args = parser.parse_args()

    results = {"Ratoon": measure("ratoon_step.py", args.steps)}
    for size in args.micro_batch:
        name = f"TRL, micro-batch {size}"
        results[name] = measure("trl_step.py", args.steps, "--micro-batch", str(size))

    ours = median(results["Ratoon"].step_seconds)
    print("| Trainer | Step | Against Ratoon | Peak memory |\n|---|---|---|---|")
    for name, result in results.items():
        seconds = median(result.step_seconds)
        print(
            f"| {name} | {seconds:.1f} s | {seconds / ours:.1f}x | {result.peak_memory_gb:.1f} GB |"
        )


if __name__ == "__main__":
    main()
