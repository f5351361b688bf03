"""Time training steps of Ratoon and of TRL, one after the other, each in a fresh process.

uv run --with trl==1.20.0 benchmarks/suite.py

The targets are 10, 20, 1.5 and 4 times TRL's speed on gate, agent, long answer and supervised, and
70, 70 and 60 % of the arithmetic limit on gate, agent and episode. With --hybrids, the target is 4
times TRL's speed on agent.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

from arithmetic import operations
from hybrids import HYBRIDS, save_hybrid
from measure import COLUMNS, Cost, measure, print_header, print_row
from transformers import AutoConfig
from workloads import WORKLOADS, Workload

from ratoon.backends.torch import hardware

MICRO_BATCHES = {"gate": 4, "agent": 4, "long answer": 8, "supervised": 4}
"""TRL's micro-batch sizes, unless --micro-batch gives others. TRL is not timed on "episode"."""


def quickest_trl(workload: Workload, sizes: list[int], steps: int) -> tuple[int, Cost]:
    costs = {n: measure("trl_step.py", workload, steps=steps, micro_batch=n) for n in sizes}
    return min(costs.items(), key=lambda each: each[1].seconds["step"])


def options(workload: Workload) -> dict[str, Workload]:
    """Variants of the workload that change the computation, and so are not compared with TRL."""
    changed = {"--lora-layers 10": replace(workload, lora_layers=10)}
    if hardware.detect("cpu").precision == "bfloat16":
        changed["--precision bfloat16"] = replace(workload, precision="bfloat16")
    return changed


def compare(name: str, title: str, workload: Workload, args: argparse.Namespace) -> None:
    """Print the rows of one workload. Only the usual model has an arithmetic limit."""
    ours, ratio, share = measure("ratoon_step.py", workload, steps=args.steps), "", ""
    if not args.hybrids:
        needed = operations(workload, AutoConfig.from_pretrained(workload.model))
        limit = sum(needed.values()) * ours.seconds["operation"]
        share = f"{100 * limit / ours.seconds['step']:.0f} %"
    if args.trl_steps and name in MICRO_BATCHES:
        sizes = args.micro_batch or [MICRO_BATCHES[name]]
        size, theirs = quickest_trl(workload, sizes, args.trl_steps)
        print_row(title, f"TRL, micro-batch {size}", *theirs.cells(), "", "")
        ratio = f"{theirs.seconds['step'] / ours.seconds['step']:.1f}"
    print_row(title, "Ratoon", *ours.cells(), ratio, share)
    for flags, changed in options(workload).items() if name == "gate" else ():
        cost = measure("ratoon_step.py", changed, steps=args.steps)
        print_row(title, f"Ratoon, `{flags}`", *cost.cells(), "", "")


def main() -> None:
    parser = argparse.ArgumentParser(description="Time training steps of Ratoon and of TRL.")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=[*WORKLOADS])
    parser.add_argument("--steps", type=int, default=3, help="Ratoon's, to take the median of")
    parser.add_argument("--trl-steps", type=int, default=1, help="the same for TRL, or 0")
    parser.add_argument("--micro-batch", type=int, nargs="+", help="TRL's sizes to try")
    parser.add_argument("--hybrids", nargs="+", choices=HYBRIDS, default=[], help="models to use")
    parser.add_argument(
        "--width", type=int, choices=range(128, 1025, 128), default=384, help="of the hybrids"
    )
    args = parser.parse_args()

    print(hardware.detect("cpu").description, end="\n\n")
    print_header("Workload", "Trainer", *COLUMNS, "Times TRL", "Share of the limit")
    for name in args.workloads:
        if not args.hybrids:
            compare(name, name, WORKLOADS[name], args)
        for family in args.hybrids:
            with tempfile.TemporaryDirectory() as folder:
                weights = save_hybrid(family, args.width, Path(folder))
                title = f"{name}, {family} of {weights / 1e6:.0f}M"
                compare(name, title, replace(WORKLOADS[name], model=folder), args)


if __name__ == "__main__":
    main()
