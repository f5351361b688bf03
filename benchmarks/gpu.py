"""Time a GRPO step on a CUDA GPU, by Ratoon and by TRL's method: python benchmarks/gpu.py

It needs no network, and no packages but torch, transformers and peft.

The models have random bfloat16 weights in the shapes of Qwen3-0.6B and 4B. The targets on an H100
are five times the speed of TRL's method, and 35 % of the card's peak rate.
"""

import argparse
import gc
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import torch
from arithmetic import operations
from gpu_models import SHAPES, save_random_model
from gpu_trainers import Ratoon, Trainer, TrlMethod
from measure import PHASES, print_header, print_row
from transformers import Qwen3Config
from workloads import WORKLOADS

from ratoon.backends.torch import hardware, loading
from ratoon.backends.torch.loading import TorchSettings
from ratoon.core.backend import Tokens

AGENT = WORKLOADS["agent"]
OWN_TOKENS = AGENT.prompt_tokens - AGENT.shared_tokens


@dataclass(frozen=True)
class Cost:
    """The median seconds of each phase and of a whole step, and the most memory allocated."""

    phases: dict[str, float]
    step: float
    peak_memory_gb: float


def prompts(step: int) -> list[Tokens]:
    """The prompt of each answer of a step, as random tokens of which none is drawn twice."""
    count = AGENT.shared_tokens + AGENT.prompts * OWN_TOKENS
    tokens = tuple(random.Random(step).sample(range(10 * count), count))
    return [
        tokens[: AGENT.shared_tokens] + tokens[start : start + OWN_TOKENS]
        for start in range(AGENT.shared_tokens, count, OWN_TOKENS)
        for _ in range(AGENT.answers)
    ]


@contextmanager
def timed(seconds: list[float]) -> Iterator[None]:
    """Append the time until the GPU has finished the block's work."""
    torch.cuda.synchronize()
    started = time.perf_counter()
    yield
    torch.cuda.synchronize()
    seconds.append(time.perf_counter() - started)


def warm_median(work: Callable[[], object], repeats: int) -> float:
    """The median seconds of some work, after one run to warm up."""
    seconds: list[float] = []
    for _ in range(1 + repeats):
        with timed(seconds):
            work()
    return median(seconds[1:])


def measure(trainer: Trainer, steps: int) -> Cost:
    """Time steps on fresh prompts, after one to warm up."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    seconds: dict[str, list[float]] = {phase: [] for phase in PHASES}
    for batch in map(prompts, range(1 + steps)):
        with timed(seconds["sample"]):
            answers = trainer.sample(batch)
        with timed(seconds["reference"]):
            trainer.reference()
        with timed(seconds["update"]):
            trainer.update()
        assert len(set(answers)) == len(batch)
        assert {len(answer) for answer in answers} == {AGENT.answer_tokens}
    return Cost(
        phases={phase: median(values[1:]) for phase, values in seconds.items()},
        step=median([sum(step) for step in zip(*seconds.values(), strict=True)][1:]),
        peak_memory_gb=torch.cuda.max_memory_allocated() / 1e9,
    )


def best_micro_batch(trainer: TrlMethod) -> int:
    """The quickest size that fits in memory."""
    trainer.sample(prompts(0))
    seconds = {}
    for size in 2, 4, 8, 16, 32:
        trainer.micro_batch = size
        try:
            seconds[size] = warm_median(lambda: (trainer.reference(), trainer.update()), repeats=1)
        except torch.OutOfMemoryError:
            break
        print(f"Micro-batch {size}: {seconds[size]:.2f} s", file=sys.stderr)
    return min(seconds, key=seconds.__getitem__)


def peak_rate(size: int = 8192) -> float:
    """Operations a second in a large bfloat16 matrix product."""
    matrix = torch.randn(size, size, dtype=torch.bfloat16, device="cuda")
    return 2 * size**3 / warm_median(lambda: matrix @ matrix, repeats=20)


def compare(config: Qwen3Config, folder: Path, steps: int) -> dict[str, Cost]:
    """Each trainer's cost on a random model, with Ratoon at its defaults for this GPU."""
    save_random_model(config, folder, "cuda")
    machine = hardware.detect("cuda").fitted(
        hardware.Footprint(loading.skeleton(config), "bfloat16")
    )
    settings = TorchSettings(
        model=str(folder),
        device="cuda",
        precision="bfloat16",
        lora_rank=AGENT.lora_rank,
        lora_alpha=2 * AGENT.lora_rank,
        token_budget=machine.token_budget,
        cache_tokens=machine.cache_tokens,
    )
    ours = measure(Ratoon(AGENT, settings), steps)
    gc.collect()
    trl = TrlMethod(AGENT, settings)
    trl.micro_batch = best_micro_batch(trl)
    return {"Ratoon": ours, f"TRL's method, micro-batch {trl.micro_batch}": measure(trl, steps)}


def main() -> None:
    parser = argparse.ArgumentParser(description="Time a GRPO step on a CUDA GPU.")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=[*SHAPES], help="of Qwen3")
    parser.add_argument("--steps", type=int, default=5, help="steps to take the median of")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no CUDA device")

    peak = peak_rate()
    print(f"{hardware.detect('cuda').description}, measured peak {peak / 1e12:.0f} TFLOP/s\n")
    columns = ["Shape", "Trainer", *map(str.title, PHASES), "Step", "Against Ratoon"]
    columns += ["Peak memory", "Update's share of peak"]
    print_header(*columns)
    for shape in args.shapes:
        with tempfile.TemporaryDirectory() as folder:
            costs = compare(SHAPES[shape], Path(folder), args.steps)
        needed = operations(AGENT, SHAPES[shape])["update"]
        for name, cost in costs.items():
            cells = [
                shape,
                name,
                *(f"{seconds:.2f} s" for seconds in [*cost.phases.values(), cost.step]),
                f"{cost.step / costs['Ratoon'].step:.1f}x",
                f"{cost.peak_memory_gb:.1f} GB",
                f"{100 * needed / cost.phases['update'] / peak:.1f} %",
            ]
            print_row(*cells)


if __name__ == "__main__":
    main()
