"""What a step costs besides the GPUs' work, measured on the real code and a real, local Ray.

The model is a stand-in that answers at once. One process does the jobs of all workers, and another
those of all learners but the first. The main process cannot tell: it sends and receives what it
would on a cluster. Its time is that of its CPU, so waiting for those two does not count.
"""

import gc
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any
from unittest.mock import Mock

import torch
from arithmetic import adapter_weights
from gpu_models import SHAPES, save_random_model
from transformers import Qwen3Config
from workloads import WORKLOADS

from ratoon.backends.torch.backend import TorchBackend
from ratoon.backends.torch.loading import TorchSettings
from ratoon.core.backend import StepResult, Update
from ratoon.core.episodes import Episode, Group, Outcome, Problem, Turn
from ratoon.integrations.ray.cluster import LOCAL, connected, import_ray
from ratoon.rollout.player import seeded
from ratoon.rollout.sources import LiveSource, ProblemSampler
from ratoon.training.algorithms.base import REFERENCE
from ratoon.training.algorithms.grpo import Grpo
from ratoon.training.checkpoints import Checkpoints
from ratoon.training.journal import Journal
from ratoon.training.loop import RunState, Schedule, Stage, Trainer

import_ray(LOCAL)

from ratoon.integrations.ray import learners, spread, workers  # noqa: E402 - they import Ray
from ratoon.integrations.ray.pool import ActorPool  # noqa: E402

AGENT, MODEL = WORKLOADS["agent"], SHAPES["4B"]
GRPO = Grpo(kl_weight=AGENT.kl_weight, group_size=AGENT.answers)
WEIGHTS = adapter_weights(AGENT, MODEL)
WORKERS, LEARNERS = 24, 40
"""The split at which costs are measured. Moving a few GPUs across hardly changes them."""
NARROW = Qwen3Config(
    num_hidden_layers=MODEL.num_hidden_layers,
    hidden_size=8,
    intermediate_size=8,
    num_attention_heads=1,
    num_key_value_heads=1,
    head_dim=8,
    vocab_size=MODEL.vocab_size,
)
"""Its adapter has as many tensors as the real one, so Python spends as long on them."""


class Instant(TorchBackend):
    """A backend whose passes take no time."""

    def logprobs(self, continuations: Sequence[Any], **_: object) -> list[tuple[float, ...]]:
        return [item.sampled_logprobs for item in continuations]

    def differentiate(self, examples: Sequence[Any], update: Update) -> StepResult:
        for parameter in self.parameters.values():
            parameter.grad = parameter.detach()
        return StepResult(0.0, None, self.logprobs(examples))


class Replayer:
    """A player of random episodes of the workload's size. As in a run, they share no objects."""

    task = SimpleNamespace(warnings=())

    def __init__(self) -> None:
        self.seconds = 0.0

    def play(self, problems: Sequence[Problem], size: int, seed: int) -> list[Group]:
        return self.play_seeded(seeded(problems, seed), size)

    def play_seeded(self, problems: Sequence[Problem], size: int) -> list[Group]:
        started = time.process_time()
        groups = [self._group(problem, size) for problem in problems]
        self.seconds += time.process_time() - started
        return groups

    def _group(self, problem: Problem, size: int) -> Group:
        rng, vocabulary = random.Random(problem.seed), range(MODEL.vocab_size)
        own = rng.choices(vocabulary, k=AGENT.prompt_tokens - AGENT.shared_tokens)
        prompt, episodes = [*range(1000, 1000 + AGENT.shared_tokens), *own], []
        for _ in range(size):
            tokens = tuple(rng.choices(vocabulary, k=AGENT.answer_tokens))
            turn = Turn(tuple(prompt), tokens, tuple(-rng.random() for _ in tokens))
            said = {"user": problem.row["text"], "assistant": "word" * len(tokens)}
            messages = tuple({"role": role, "content": text} for role, text in said.items())
            episodes.append(Episode((turn,), messages, Outcome(rng.random())))
        return Group(problem, tuple(episodes))


class OneForAll(ActorPool):
    """A pool of one process, which takes the jobs of ``size``."""

    def __init__(self, size: int, build: Callable[[], object]) -> None:
        super().__init__("stand-in", 1, build, {"CPU": 1}, remote_timeout=600)
        self._actors *= size
        self.size = size

    def ready(self, seconds: float = 0) -> list[Any]:
        return self._actors


@dataclass(frozen=True)
class Costs:
    """Seconds a step, for some number of prompts."""

    alone: float
    """A run of one process."""
    main: float
    """The main process of a cluster. This includes its share as a learner, like the others'."""
    digest: float
    """The workers' crediting, metrics, records and parcels, all together."""
    sync: float
    """Flushing the step's record to the disk."""
    record_bytes: float
    parcel_bytes: float


@dataclass(frozen=True)
class Bench:
    """A local Ray, and a folder with the stand-in model."""

    folder: Path

    def costs(self, prompts: int) -> Costs:
        problems = [
            Problem(str(n), {"text": f"{n:4}" * AGENT.prompt_tokens}) for n in range(prompts)
        ]
        player, load = Replayer(), partial(_load, self.folder)
        source = LiveSource(player, ProblemSampler(problems, 0), AGENT.answers)
        trainer = self._trainer(load(), "alone")
        lines = _run(
            trainer, GRPO, source, prompts, 2, lambda: time.process_time() - player.seconds
        )
        alone = lines[1] - lines[0]

        groups = player.play(problems[: prompts // WORKERS], AGENT.answers, 0)
        digest = _seconds(lambda: spread.digest(GRPO, groups, ())) * prompts / len(groups)
        parcel_bytes = len(spread.digest(GRPO, groups, ())[1]) * prompts / len(groups)

        backend, steps = load(), max(5, 8192 // prompts)
        with (
            closing(OneForAll(WORKERS, lambda: workers.Worker(load(), Replayer()))) as playing,
            closing(OneForAll(LEARNERS - 1, lambda: learners.Replica(load()))) as learning,
        ):
            trainer = self._trainer(learners.ParallelBackend(backend, learning), "cluster")
            ahead = workers.AheadSource(
                player=workers.Workers(backend, playing, GRPO, kept=2),
                order=ProblemSampler(problems, 0),
                clock=trainer.state,
                batch_size=prompts,
                steps=steps,
                max_staleness=1,
            )
            lines = _run(trainer, spread.SpreadGrpo(GRPO), ahead, prompts, steps, time.process_time)
        main = fmean(b - a for a, b in pairwise(lines[:-1]))  # the last step starts no batch

        record = self.folder / "cluster" / "rollouts.jsonl"
        record_bytes = record.stat().st_size / steps
        trainer.journal.record({"step": 0}, player.play(problems, AGENT.answers, 0))
        return Costs(alone, main, digest, _once(trainer.journal.sync), record_bytes, parcel_bytes)

    def copy_seconds(self) -> float:
        """Copying the adapter into fresh memory."""
        return _seconds(torch.ones(WEIGHTS).clone)

    def ray_seconds(self) -> tuple[float, float]:
        """Putting the adapter in Ray's store, and a job's way to an idle process and back."""
        with closing(OneForAll(1, int)) as pool:
            put = _seconds(partial(pool.share, torch.ones(WEIGHTS).numpy()))
            return put, _seconds(lambda: pool.start_each(pool.ready(), bool, [()])())

    def checkpoint_seconds(self, sampler_versions: int) -> float:
        """Saving an adapter of the real size, with its optimizer and its frozen versions."""
        rank = round(WEIGHTS / adapter_weights(replace(AGENT, lora_rank=1), NARROW))
        backend = _load(self.folder, rank)
        backend.train_step([], Update(0.0))
        for version in (REFERENCE, *map(str, range(sampler_versions))):
            backend.freeze(version)
        checkpoints, steps = Checkpoints(self.folder / "checkpoints", 1), iter(range(99))
        return _seconds(lambda: checkpoints.save(next(steps), backend, {}, None), times=3)

    def _trainer(self, backend: Any, name: str) -> Trainer:
        (folder := self.folder / name).mkdir(exist_ok=True)
        return Trainer(
            backend=backend,
            state=RunState(name),
            journal=Journal(folder, 0),
            checkpoints=Mock(),
            save_every=10**6,
            validate=None,
            progress=lambda *_: None,
        )


@contextmanager
def bench(folder: Path) -> Iterator[Bench]:
    save_random_model(NARROW, folder / "model", "cpu")
    with connected(LOCAL, {"CPU": 2}):
        yield Bench(folder)


def _load(folder: Path, rank: int = 1) -> Instant:
    """Also takes the process group out of this process, since the model charges for it apart."""
    torch.set_num_threads(1)
    learners.host = lambda *_: (None, None)
    learners.Collective = lambda _, rank, __: SimpleNamespace(
        rank=rank, broadcast=id, reduce=id, close=int
    )
    return Instant(TorchSettings(model=str(folder / "model"), lora_rank=rank))


def _run(
    trainer: Trainer, method: Any, source: Any, prompts: int, steps: int, clock: Callable[[], float]
) -> list[float]:
    """The clock at the end of each step."""
    times: list[float] = []
    trainer.progress = lambda *_: times.append(clock())
    stage = Stage(
        name="grpo",
        method=method,
        source=source,
        schedule=Schedule(steps, 1e-6),
        batch_size=prompts,
        update=Update(1e-6),
        validate_every=0,
    )
    gc.freeze()  # as a run on Ray does
    trainer.run(stage)
    gc.unfreeze()
    assert trainer.journal.lines[-1]["num_samples"] == prompts * AGENT.answers
    return times[1:]


def _once(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _seconds(work: Callable[[], object], times: int = 5) -> float:
    work()
    return fmean(_once(work) for _ in range(times))
