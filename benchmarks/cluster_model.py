"""Predict a step of Qwen3-4B on 64 GPUs: python benchmarks/cluster_model.py

The work of the CPUs and the disk is measured on this machine, by cluster_costs.py, which starts a
local Ray. The rates of the GPUs and the network are assumed, and are flags. It is also assumed:

- The workload is "agent" with more prompts, and `--max-staleness` is 1.
- A checkpoint and a validation come every ten steps, and all GPUs but one wait for them.
- Adding the gradients and spreading the weights each get half of the network's rate.
- All that Ray moves between machines passes through one of them, a copy at a time.
- Tokenising, rewards and the engine's own Python take no time. They are shared out with the GPUs'
  work, so counting them would make the ratio better.
"""

import argparse
import math
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from arithmetic import operations
from cluster_costs import AGENT, MODEL, WEIGHTS, Costs, bench
from measure import print_header, print_row
from workloads import Workload

from ratoon.backends.torch import hardware, loading
from ratoon.backends.torch.sampling import MAX_ANSWERS

GPUS, MACHINES = 64, 8
ADAPTER_BYTES = 4 * WEIGHTS
MODEL_BYTES = hardware.Footprint(loading.skeleton(MODEL), "bfloat16").bytes
PAUSE_EVERY = 10
VALIDATION = replace(AGENT, prompts=256, answers=1)
ROUNDS = 4
"""The learners' jobs in a step: the weights, the reference, the gradient, and adding it up."""


@dataclass(frozen=True)
class Cluster:
    """The assumed rates, and the measured seconds that do not depend on the batch."""

    rates: argparse.Namespace
    copy: float
    put: float
    round_trip: float

    def computing(self, workload: Workload, *phases: str) -> float:
        needed = operations(workload, MODEL)
        return sum(needed[phase] for phase in phases) / (self.rates.tflops * 1e12)

    def sampling(self, workload: Workload) -> float:
        """Each decoding step of each wave of answers reads the weights and the bfloat16 cache."""
        own = workload.prompt_tokens - workload.shared_tokens
        own += workload.answers * workload.answer_tokens
        tokens = workload.shared_tokens + MAX_ANSWERS // workload.answers * own
        cached = 2 * MODEL.num_hidden_layers * MODEL.num_key_value_heads * MODEL.head_dim
        read = (MODEL_BYTES + 2 * tokens * cached) / (self.rates.memory_tb * 1e12)
        waves = math.ceil(workload.prompts * workload.answers / MAX_ANSWERS)
        return self.computing(workload, "sample") + waves * workload.answer_tokens * read

    def pauses(self, costs: Costs, checkpoint: float, adapters: int) -> float:
        saving = checkpoint + adapters * self._to_gpu
        return costs.sync + (saving + self.sampling(VALIDATION)) / PAUSE_EVERY

    def alone(self, prompts: int, costs: Costs) -> float:
        whole = replace(AGENT, prompts=prompts)
        return self.sampling(whole) + self.computing(whole, "reference", "update") + costs.alone

    def playing(self, prompts: int, workers: int, costs: Costs) -> float:
        """The slowest worker's time to take the weights, play its part and digest it."""
        part = replace(AGENT, prompts=math.ceil(prompts / workers))
        playing = self.sampling(part) + costs.digest * part.prompts / prompts
        return self.copy + self._to_gpu + self.rates.straggler * playing

    def learning(self, prompts: int, learners: int) -> float:
        """The slowest learner's passes. Its share may cut a group, whose prompt is read twice."""
        share = replace(AGENT, prompts=math.ceil(prompts / learners) + 1)
        return self.rates.straggler * self.computing(share, "reference", "update")

    def exchanging(self, costs: Costs) -> float:
        """What the learners wait for: two collectives, the workers' output, and Ray's answers."""
        collective = 2 * 8 * ADAPTER_BYTES / (self.rates.gigabits * 1e9)
        fetched = self._by_ray(costs.record_bytes + 2 * costs.parcel_bytes)
        return 2 * collective + fetched + (ROUNDS + 1) * self.round_trip

    def main(self, costs: Costs) -> float:
        """The main process's own work, with publishing the adapter for the workers."""
        return costs.main + self._to_gpu + self.copy + self.put

    def step(self, prompts: int, learners: int, costs: Costs) -> tuple[float, ...]:
        """Its seconds without the pauses, and then those of its parts."""
        play = self.playing(prompts, GPUS - learners, costs)
        learn = self.learning(prompts, learners), self.exchanging(costs), self.main(costs)
        weights = (MACHINES - 1) * self._by_ray(ADAPTER_BYTES)
        # Weights go out, play a batch, and are updated by it, within two steps.
        step = max(play, sum(learn), weights, (weights + play + sum(learn)) / 2)
        return step, weights, play, *learn

    @property
    def _to_gpu(self) -> float:
        return ADAPTER_BYTES / (self.rates.pcie_gb * 1e9)

    def _by_ray(self, size: float) -> float:
        return size / min(self.rates.ray_gb * 1e9, self.rates.gigabits * 1e9 / 8)


def main() -> None:
    parser = argparse.ArgumentParser(description="Predict a step of Qwen3-4B on 64 GPUs.")
    parser.add_argument("--prompts", type=int, nargs="+", default=[512, 4096], help="in a step")
    parser.add_argument("--tflops", type=float, default=350, help="that a GPU sustains")
    parser.add_argument("--memory-tb", type=float, default=2, help="that it reads a second")
    parser.add_argument("--pcie-gb", type=float, default=10, help="to or from it a second")
    parser.add_argument("--gigabits", type=float, default=100, help="of a machine's network")
    parser.add_argument("--ray-gb", type=float, default=2, help="that Ray moves a second")
    parser.add_argument("--straggler", type=float, default=1.15, help="slowest GPU over the usual")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, bench(Path(folder)) as measured:
        cluster = Cluster(args, measured.copy_seconds(), *measured.ray_seconds())
        saves = measured.checkpoint_seconds(0), measured.checkpoint_seconds(2)
        by_prompts = {prompts: measured.costs(prompts) for prompts in args.prompts}

    print(
        f"An adapter is {ADAPTER_BYTES / 1e6:.0f} MB. It is copied in {1e3 * cluster.copy:.0f} ms, "
        f"put in Ray's store in {1e3 * cluster.put:.0f} ms, and checkpointed in {saves[1]:.1f} s.\n"
    )
    parts = "Weights out", "Playing", "Learning", "Exchange", "Main process", "Pauses"
    print_header("Prompts", "Workers", "Learners", *parts, "Step", "One GPU", "Times one GPU")
    for prompts, costs in by_prompts.items():
        alone = cluster.alone(prompts, costs) + cluster.pauses(costs, saves[0], adapters=4)
        pauses = cluster.pauses(costs, saves[1], adapters=6)
        (step, *seconds), learners = min(
            (cluster.step(prompts, learners, costs), learners) for learners in range(1, GPUS)
        )
        step += pauses
        times = (f"{each:.2f} s" for each in (*seconds, pauses, step, alone))
        print_row(prompts, GPUS - learners, learners, *times, f"{alone / step:.1f}")


if __name__ == "__main__":
    main()
