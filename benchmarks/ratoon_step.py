"""Time whole GRPO steps of Ratoon on the CPU: python benchmarks/ratoon_step.py --steps 1"""

import argparse
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from measure import Result
from transformers import AutoTokenizer
from workloads import GATE, Workload, prompts, reward

from ratoon import Policy, Problem, Split, Task
from ratoon.backends.torch import TorchBackend, TorchSettings
from ratoon.core.backend import Sampling, Update
from ratoon.core.event_loop import EventLoop
from ratoon.rollout import Player
from ratoon.sources import LiveSource
from ratoon.tokens import Renderer
from ratoon.training.grpo import Grpo
from ratoon.training.kl import KlControl

PLAIN_TEXT = "{% for message in messages %}{{ message.content }}{% endfor %}"


class Checksum(Task):
    """Rewards each answer to a problem's text as the workload does."""

    def problems(self, split: Split) -> Sequence[Problem]:
        return []

    async def play(self, problem: Problem, policy: Policy) -> float:
        return reward((await policy([{"role": "user", "content": problem.row["text"]}])).text)


def run(workload: Workload, steps: int) -> Result:
    """Train for the given number of steps and report what they cost."""
    tokenizer = AutoTokenizer.from_pretrained(workload.model)
    rank = workload.lora_rank
    backend = TorchBackend(TorchSettings(model=workload.model, lora_rank=rank, lora_alpha=2 * rank))
    renderer = Renderer.load(workload.model, template=PLAIN_TEXT)
    grpo = Grpo(kl=KlControl(workload.kl_weight))
    grpo.begin(backend)

    seconds, answers = [], []
    with closing(EventLoop()) as loop:
        sampling = Sampling(workload.answer_tokens)  # no stop token, so no answer ends early
        player = Player(Checksum(), backend, renderer, sampling, backend.context_length, loop)
        for number in range(steps):
            problems = [Problem(t, {"text": t}) for t in prompts(workload, tokenizer, number)]
            source = LiveSource(player, problems, workload.answers, seed=number)
            started = time.perf_counter()
            step = grpo.step(backend, source, workload.prompts, Update(learning_rate=1e-6))
            seconds.append(time.perf_counter() - started)

            turns = [episode.turns[0] for group in step.groups for episode in group.episodes]
            assert {len(turn.prompt) for turn in turns} == {workload.prompt_tokens}
            assert step.metrics["num_samples"] == workload.prompts * workload.answers
            answers += [turn.tokens for turn in turns]
            phases = [f"{k} {v:.1f}" for k, v in step.metrics.items() if k.startswith("seconds/")]
            print(*phases, sep=", ", file=sys.stderr)
    return Result.of(seconds, answers)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time training steps of Ratoon.")
    parser.add_argument("--steps", type=int, required=True, help="number of steps to time")
    parser.add_argument("--model", default=GATE.model, help="Hub name or local directory")
    args = parser.parse_args()
    run(replace(GATE, model=args.model), args.steps).print()


if __name__ == "__main__":
    main()
