"""Time training steps of Ratoon and of TRL, one after the other, each in a fresh process.

uv run --with trl==1.20.0 benchmarks/suite.py --against cb0a231 --busy

In bfloat16, the targets are 22, 28 and 2.5 times TRL's speed on gate, agent and short rows, and
twice that of cb0a231 on the first two. Beside a busy process, a step may take 2.5 times as long.
With --hybrids, the target is 4 times TRL's speed on agent.
"""

import argparse
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from arithmetic import operations
from hybrids import HYBRIDS, save_hybrid
from measure import COLUMNS, ROOT, Cost, measure, print_header, print_row
from transformers import AutoConfig
from workloads import WORKLOADS, Workload

from ratoon.backends.torch import hardware

MICRO_BATCHES = {"gate": 1, "agent": 1, "long answer": 4, "supervised": 1, "short rows": 16}
"""TRL's micro-batch sizes, unless --micro-batch gives others. TRL is not timed on "episode"."""
SHORT_STEPS = 15
"""A step on short rows takes a second or less, so every trainer makes this many."""


def at_commit(commit: str, workload: Workload, steps: int) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        return measure("ratoon_step.py", workload, Path(folder), steps=steps)


def beside_busy_process(workload: Workload, steps: int) -> Cost:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            return measure("ratoon_step.py", workload, steps=steps)
        finally:
            busy.kill()


def compare(name: str, title: str, workload: Workload, args: argparse.Namespace) -> None:
    """Print the rows of one workload. Only the usual model has an arithmetic limit."""
    short = name == "short rows"
    steps = SHORT_STEPS if short else args.steps
    ours, share = measure("ratoon_step.py", workload, steps=steps), ""
    if not args.hybrids:
        needed = operations(workload, AutoConfig.from_pretrained(workload.model))
        limit = sum(needed.values()) * ours.seconds["operation"]
        share = f"{100 * limit / ours.seconds['step']:.0f} %"
    print_row(title, "Ratoon", *ours.cells(), "", share)

    def show(trainer: str, cost: Cost) -> None:
        ratio = cost.seconds["step"] / ours.seconds["step"]
        print_row(title, trainer, *cost.cells(), f"{ratio:.2f}", "")

    if args.against:
        show(f"Ratoon at {args.against}", at_commit(args.against, workload, steps))
    if args.busy:
        show("Ratoon beside a busy process", beside_busy_process(workload, steps))
    if args.trl_steps and name in MICRO_BATCHES:
        steps = SHORT_STEPS if short else args.trl_steps
        for size in args.micro_batch or [MICRO_BATCHES[name]]:
            cost = measure("trl_step.py", workload, steps=steps, micro_batch=size)
            show(f"TRL, micro-batch {size}", cost)


def main() -> None:
    machine = hardware.detect("cpu")
    parser = argparse.ArgumentParser(description="Time training steps of Ratoon and of TRL.")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=[*WORKLOADS])
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default=machine.precision)
    parser.add_argument("--steps", type=int, default=7, help="Ratoon's, to take the median of")
    parser.add_argument("--trl-steps", type=int, default=1, help="the same for TRL, or 0")
    parser.add_argument("--micro-batch", type=int, nargs="+", help="TRL's sizes to try")
    parser.add_argument("--against", metavar="COMMIT", help="also time an earlier Ratoon")
    parser.add_argument("--busy", action="store_true", help="also time beside a busy process")
    parser.add_argument("--hybrids", nargs="+", choices=HYBRIDS, default=[], help="models to use")
    parser.add_argument(
        "--width", type=int, choices=range(128, 1025, 128), default=384, help="of the hybrids"
    )
    args = parser.parse_args()

    print(f"{machine.description}, {args.precision}", end="\n\n")
    print_header("Workload", "Trainer", *COLUMNS, "Times Ratoon's time", "Share of the limit")
    for name in args.workloads:
        workload = replace(WORKLOADS[name], precision=args.precision)
        if not args.hybrids:
            compare(name, name, workload, args)
        for family in args.hybrids:
            with tempfile.TemporaryDirectory() as folder:
                weights = save_hybrid(family, args.width, Path(folder))
                title = f"{name}, {family} of {weights / 1e6:.0f}M"
                compare(name, title, replace(workload, model=folder), args)


if __name__ == "__main__":
    main()
