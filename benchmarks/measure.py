"""Running one trainer on one workload in a fresh process, and what it reports."""

import json
import os
import resource
import subprocess
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median

from workloads import Workload

ROOT = Path(__file__).parents[1]
PHASES = "sample", "reference", "update"
COLUMNS = *map(str.title, PHASES), "Step", "Memory", "GFLOP/s"

Seconds = dict[str, float]
"""The time of each phase, of the whole "step", and of one floating-point "operation"."""


@dataclass(frozen=True)
class Cost:
    """The median over some steps."""

    seconds: Seconds
    peak_memory_gb: float

    def cells(self) -> list[str]:
        """The table cells under `COLUMNS`."""
        times = [self.seconds.get(phase) for phase in (*PHASES, "step")]
        sizes = f"{self.peak_memory_gb:.1f} GB", f"{1e-9 / self.seconds['operation']:.0f}"
        return [*(f"{t:.2f} s" if t else "" for t in times), *sizes]


def measure(script: str, workload: Workload, root: Path = ROOT, **options: int) -> Cost:
    """Have a script that ends in `report` do the workload, from the source tree at ``root``."""
    print(f"Running {script} on {workload} with {options}", file=sys.stderr)
    job = json.dumps([asdict(workload), options])
    command = [sys.executable, root / "benchmarks" / script, job]
    paths = filter(None, [str(root / "src"), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    printed = subprocess.check_output(command, env=environment)  # libraries may print before it
    return Cost(**json.loads(printed.splitlines()[-1]))


def report(run: Callable[..., list[Seconds]]) -> None:
    """Do the job that `measure` passed, and print its cost."""
    shape, options = json.loads(sys.argv[1])
    steps = run(Workload(**shape), **options)
    seconds = {phase: median(step[phase] for step in steps) for phase in steps[0]}
    print(json.dumps(asdict(Cost(seconds, peak_memory_gb()))))


def peak_memory_gb() -> float:
    """Return the most resident memory this process has held, in units of 10^9 bytes."""
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e9


def print_header(*columns: str) -> None:
    print_row(*columns)
    print("|---" * len(columns) + "|")


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
