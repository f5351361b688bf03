"""Predict a step of Qwen3-4B on 64 GPUs: python benchmarks/cluster_model.py

What the run's own process must do alone is measured on this machine. The GPUs' and the network's
rates are assumed, and are flags.

Scaling further would need learners that sum gradients among themselves, and workers that keep their
own records.
"""

import argparse
import math
import pickle
import random
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import torch
from arithmetic import adapter_weights, operations
from gpu_models import SHAPES
from measure import print_header, print_row
from workloads import WORKLOADS

from ratoon.backends.torch import hardware, loading
from ratoon.backends.torch.sampling import MAX_ANSWERS
from ratoon.core.backend import StepResult, Update
from ratoon.core.episodes import Episode, Group, Outcome, Problem, Turn
from ratoon.integrations.ray.learners import split
from ratoon.training.algorithms.grpo import Grpo
from ratoon.training.journal import Journal

GPUS, GPUS_PER_MACHINE = 64, 8
AGENT, MODEL = WORKLOADS["agent"], SHAPES["4B"]


@dataclass
class Others:
    """A stand-in for workers and learners that compute instantly, to time sending them work."""

    played: bytes

    def next_groups(self, count: int) -> list[Group]:
        return pickle.loads(self.played)

    def logprobs(self, items: list, **_: object) -> list[tuple[float, ...]]:
        for share in split(items, GPUS // 2):
            pickle.dumps([items[index] for index in share])
        return [item.sampled_logprobs for item in items]

    def train_step(self, examples: list, update: Update) -> StepResult:
        return StepResult(0.0, 0.0, self.logprobs(examples))


def random_group(rng: random.Random, shared: list[int]) -> Group:
    def tokens(count: int) -> list[int]:
        return rng.choices(range(MODEL.vocab_size), k=count)

    prompt = (*shared, *tokens(AGENT.prompt_tokens - len(shared)))
    said = ({"role": "user", "content": "word" * len(prompt)},)
    turns = (
        Turn(prompt, tuple(tokens(AGENT.answer_tokens)), logprobs=(-1.0,) * AGENT.answer_tokens)
        for _ in range(AGENT.answers)
    )
    return Group(Problem(""), tuple(Episode((t,), said, Outcome(rng.random())) for t in turns))


def bookkeeping_seconds(prompts: int) -> float:
    """Receiving a batch, assigning credit, sharing it out twice, and writing its record."""
    rng, shared = random.Random(0), [*range(AGENT.shared_tokens)]
    others = Others(pickle.dumps([random_group(rng, shared) for _ in range(prompts)]))
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        step = Grpo(kl_weight=AGENT.kl_weight).step(others, others, prompts, Update(1e-6))
        Journal(Path(folder), 0).record({"step": 1}, step.groups)
        return time.perf_counter() - started


def copy_seconds(weights: int) -> float:
    """One pass over an adapter in this machine's memory."""
    source, target, seconds = torch.ones(weights), torch.zeros(weights), []
    for _ in range(5):
        started = time.perf_counter()
        target.copy_(source)
        seconds.append(time.perf_counter() - started)
    return median(seconds)


def decoding_bytes() -> int:
    """What a step of a full batch of answers reads: the weights, and its cache in float32."""
    own = AGENT.prompt_tokens - AGENT.shared_tokens + AGENT.answers * AGENT.answer_tokens
    tokens = AGENT.shared_tokens + MAX_ANSWERS // AGENT.answers * own
    cached = 2 * MODEL.num_hidden_layers * MODEL.num_key_value_heads * MODEL.head_dim
    return hardware.Footprint(loading.skeleton(MODEL), "bfloat16").bytes + 4 * tokens * cached


def main() -> None:
    parser = argparse.ArgumentParser(description="Predict a step of Qwen3-4B on 64 GPUs.")
    parser.add_argument("--prompts", type=int, nargs="+", default=[512, 4096], help="in a step")
    parser.add_argument("--tflops", type=float, default=350, help="that a GPU sustains")
    parser.add_argument("--memory-tb", type=float, default=2, help="that it reads a second")
    parser.add_argument("--gigabits", type=float, default=100, help="of a machine's network")
    args = parser.parse_args()

    weights = adapter_weights(AGENT, MODEL)
    copy, send = copy_seconds(weights), 32 * weights / (args.gigabits * 1e9)
    read = decoding_bytes() / (args.memory_tb * 1e12)

    def computing(prompts: int, gpus: int, *phases: str) -> float:
        needed = operations(replace(AGENT, prompts=math.ceil(prompts / gpus)), MODEL)
        return sum(needed[phase] for phase in phases) / (args.tflops * 1e12)

    def sampling(prompts: int, workers: int) -> float:
        waves = math.ceil(prompts / workers * AGENT.answers / MAX_ANSWERS)
        return computing(prompts, workers, "sample") + waves * AGENT.answer_tokens * read

    def exchanging(learners: int) -> float:
        """The adapter goes to each other machine, and each other learner's gradient comes back."""
        return (GPUS // GPUS_PER_MACHINE - 1) * send + (learners - 1) * (send + copy)

    print(f"An adapter is {4e-6 * weights:.0f} MB, and is copied in {1e3 * copy:.0f} ms.\n")
    parts = "Sampling", "Learning", "Exchange", "Bookkeeping"
    print_header("Prompts", "Workers", "Learners", *parts, "Step", "Times one GPU")
    for prompts in args.prompts:
        books, rows = bookkeeping_seconds(prompts), []
        alone = sampling(prompts, 1) + computing(prompts, 1, "reference", "update") + books
        for learners in range(1, GPUS):
            play = sampling(prompts, GPUS - learners)
            learn = computing(prompts, learners, "reference", "update"), exchanging(learners), books
            rows.append((max(play, sum(learn)), learners, play, *learn))
        step, learners, *seconds = min(rows)
        times = (f"{each:.1f} s" for each in (*seconds, step))
        print_row(prompts, GPUS - learners, learners, *times, f"{alone / step:.0f}")


if __name__ == "__main__":
    main()
