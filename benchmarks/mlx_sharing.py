"""A GRPO step on MLX, with and without sharing each group's prompt.

uv run --extra mlx benchmarks/mlx_sharing.py [--prompts 4]

The shape is that of "gate": prompts of 425 tokens with 8 answers of 32, and a KL term.
"""

import argparse
import random
import time
from dataclasses import replace

from ratoon.backends.mlx.backend import MlxBackend
from ratoon.backends.torch.loading import TorchSettings
from ratoon.core.backend import Example, Request, Sampling, Update

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, ANSWER_TOKENS, GROUP_SIZE = 425, 32, 8


def step(prompts: list[tuple[int, ...]], share: bool) -> tuple[float, float]:
    """Its seconds, and the norm of its gradient."""
    backend = MlxBackend(TorchSettings(model=MODEL, prefix_tree=share))
    backend.freeze("reference")
    backend.sample([Request(prompts[0][:8], 0)], Sampling(2))  # reads the weights
    started = time.perf_counter()
    requests = [Request(prompt, seed) for prompt in prompts for seed in range(GROUP_SIZE)]
    answers = backend.sample(requests, Sampling(ANSWER_TOKENS))
    weight = 1 / (len(answers) * ANSWER_TOKENS)
    drawn = [
        Example(request.prompt, answer.tokens, weight, (-1.0) ** request.seed, answer.logprobs)
        for request, answer in zip(requests, answers, strict=True)
    ]
    references = backend.logprobs(drawn, version="reference")
    examples = [replace(e, reference_logprobs=r) for e, r in zip(drawn, references, strict=True)]
    result = backend.train_step(examples, Update(1e-4, kl_weight=0.02))
    return time.perf_counter() - started, result.grad_norm or 0.0


def main() -> None:
    parser = argparse.ArgumentParser(description="Time a GRPO step on MLX.")
    parser.add_argument("--prompts", type=int, default=4)
    draw = random.Random(0)
    prompts = [
        tuple(draw.choices(range(100, 10_000), k=PROMPT_TOKENS))
        for _ in range(parser.parse_args().prompts)
    ]
    seconds = {}
    for share, name in ((True, "Shared"), (False, "Not shared")):
        seconds[share], norm = step(prompts, share)
        print(f"{name}: {seconds[share]:.1f} s, gradient norm {norm:.4f}", flush=True)
    print(f"Sharing is {seconds[False] / seconds[True]:.1f} times as fast.")


if __name__ == "__main__":
    main()
