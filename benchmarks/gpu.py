"""Time a GRPO step on a CUDA GPU, by Ratoon and by TRL's method: python benchmarks/gpu.py

It needs no network, and no packages but torch, transformers and peft.

The models have random bfloat16 weights in the shapes of Qwen3-0.6B and 4B. On an H100 the targets
are five times the speed of TRL's method on the workload "agent", and for Qwen3-0.6B more tokens a
second than prime-rl publishes. That figure is for the update alone, with LoRA of rank 16, on two
sequences of 16,384 random tokens that are all trained, so the same is timed here.

To check the script without a GPU: --device cpu --shapes tiny --steps 1 --sequence-tokens 512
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
from typing import Literal

import torch
from arithmetic import operations
from gpu_models import SHAPES, save_random_model
from gpu_trainers import LEARNING_RATE, Ratoon, Trainer, TrlMethod, advantage
from measure import PHASES, print_header, print_row
from transformers import Qwen3Config
from workloads import WORKLOADS

from ratoon.backends.torch import hardware, loading
from ratoon.backends.torch.backend import TorchBackend
from ratoon.backends.torch.loading import TorchSettings
from ratoon.core.backend import Example, Tokens, Update

AGENT = WORKLOADS["agent"]
OWN_TOKENS = AGENT.prompt_tokens - AGENT.shared_tokens
TARGET_RATIO = 5
PRIME_RL_RATE, PRIME_RL_SHAPE, PRIME_RL_TOKENS = 13_342, "0.6B", 16_384
"""From benchmarks/baselines in PrimeIntellect-ai/prime-rl: one H100, on 15 January 2026."""


@dataclass(frozen=True)
class Cost:
    """The median seconds of each phase and of a whole step, and the most GPU memory used."""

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


def wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


@contextmanager
def timed(seconds: list[float]) -> Iterator[None]:
    """Append the time until the GPU has finished the block's work."""
    wait()
    started = time.perf_counter()
    yield
    wait()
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
    if torch.cuda.is_initialized():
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


def peak_rate(device: str) -> float:
    """Operations a second in a large bfloat16 matrix product."""
    size = 8192 if device == "cuda" else 512
    matrix = torch.randn(size, size, dtype=torch.bfloat16, device=device)
    return 2 * size**3 / warm_median(lambda: matrix @ matrix, repeats=20)


def defaults(config: Qwen3Config, folder: Path, device: Literal["cpu", "cuda"]) -> TorchSettings:
    """Ratoon's defaults on this device for a random model, which is written to the folder."""
    save_random_model(config, folder, device)
    footprint = hardware.Footprint(loading.skeleton(config), "bfloat16")
    machine = hardware.detect(device).fitted(footprint)
    return TorchSettings(
        model=str(folder),
        device=device,
        precision="bfloat16",
        lora_rank=AGENT.lora_rank,
        lora_alpha=2 * AGENT.lora_rank,
        token_budget=machine.token_budget,
        cache_tokens=machine.cache_tokens,
    )


def long_update_rate(settings: TorchSettings, length: int, steps: int) -> float:
    """Tokens a second in an update on two sequences of this length, which share nothing."""
    gc.collect()
    backend, rng = TorchBackend(settings), random.Random(0)
    answers = [tuple(rng.choices(range(100), k=length - 1)) for _ in range(2)]
    examples = [
        Example((first,), answer, 0.5 / length, advantage(answer), (-10.0,) * len(answer))
        for first, answer in enumerate(answers)
    ]
    seconds = warm_median(lambda: backend.train_step(examples, Update(LEARNING_RATE)), steps)
    return 2 * length / seconds


def compare(settings: TorchSettings, steps: int) -> dict[str, Cost]:
    """Ratoon's cost, and then that of TRL's method."""
    ours = measure(Ratoon(AGENT, settings), steps)
    gc.collect()
    trl = TrlMethod(AGENT, settings)
    trl.micro_batch = best_micro_batch(trl)
    return {"Ratoon": ours, f"TRL's method, micro-batch {trl.micro_batch}": measure(trl, steps)}


def main() -> None:
    parser = argparse.ArgumentParser(description="Time a GRPO step on a CUDA GPU.")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["0.6B", "4B"])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--sequence-tokens", type=int, default=PRIME_RL_TOKENS)
    parser.add_argument("--steps", type=int, default=5, help="steps to take the median of")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no CUDA device")

    peak, verdicts = peak_rate(args.device), []
    print(f"{hardware.detect(args.device).description}, measured peak {peak / 1e12:.1f} TFLOP/s\n")
    columns = ["Shape", "Trainer", *map(str.title, PHASES), "Step", "Against Ratoon"]
    columns += ["Peak memory", "Update's share of peak"]
    print_header(*columns)
    for shape in args.shapes:
        with tempfile.TemporaryDirectory() as folder:
            settings = defaults(SHAPES[shape], Path(folder), args.device)
            costs = compare(settings, args.steps)
            rate = long_update_rate(settings, args.sequence_tokens, args.steps)
        ours, theirs = costs.values()
        comparable = (shape, args.sequence_tokens) == (PRIME_RL_SHAPE, PRIME_RL_TOKENS)
        verdicts += [
            f"{shape}: {theirs.step / ours.step:.1f}x TRL's method (target {TARGET_RATIO}x)",
            f"{shape}: {rate:,.0f} tokens a second in sequences of {args.sequence_tokens:,}"
            + f" (prime-rl {PRIME_RL_RATE:,})" * comparable,
        ]
        needed = operations(AGENT, SHAPES[shape])["update"]
        for name, cost in costs.items():
            cells = [
                shape,
                name,
                *(f"{seconds:.2f} s" for seconds in [*cost.phases.values(), cost.step]),
                f"{cost.step / ours.step:.1f}x",
                f"{cost.peak_memory_gb:.1f} GB",
                f"{100 * needed / cost.phases['update'] / peak:.1f} %",
            ]
            print_row(*cells)
    print("", *verdicts, sep="\n")


if __name__ == "__main__":
    main()
