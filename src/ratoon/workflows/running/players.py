"""Who plays a run's problems, and what draws their answers."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from ratoon.backends.lagging import LaggingSampler
from ratoon.backends.vllm import VllmSampler
from ratoon.core.backend import Backend, Sampler
from ratoon.core.event_loop import EventLoop
from ratoon.core.seeds import derive_seed
from ratoon.rollout import Plays
from ratoon.rollout.generations import Generations
from ratoon.rollout.workers import Workers
from ratoon.sources.atropos import AtroposPlayer, AtroposTester, Feed
from ratoon.tasks.atropos import AtroposTask
from ratoon.training.loop import RunState
from ratoon.workflows.running.cluster import hire
from ratoon.workflows.running.plan import Plan
from ratoon.workflows.running.services import Services


@dataclass(frozen=True)
class Players:
    """The one for tests and validation always has the latest weights."""

    testing: Plays
    training: Plays
    learning: Backend
    """The run's backend, with any further learners behind it."""
    workers: Workers | None = None
    """Given, they play for training."""


@contextmanager
def open_players(
    plan: Plan, backend: Backend, state: RunState, folder: Path, loop: EventLoop
) -> Iterator[Players]:
    """The run's players, with the servers that they need running."""
    config, model, task = plan.config, plan.model, plan.task
    with ExitStack() as stack:
        learning, workers = hire(plan, backend, stack)
        services = Services(config, folder / "logs", loop, stack)
        latest: Sampler = backend
        if config.sampler == "vllm":
            server, decode = services.vllm(backend.context_length), model.renderer.decode
            vllm = VllmSampler(server, backend, decode, folder / "vllm", lambda: state.updates)
            latest = stack.enter_context(closing(vllm))
        lagging = latest
        if config.weight_sync_interval > 1:
            lagging = LaggingSampler(backend, config.weight_sync_interval, state)

        if isinstance(task, AtroposTask):
            feed = _feed(plan, task, services, state, loop)
            training = AtroposPlayer(task, feed, lagging, config.temperature)
            yield Players(AtroposTester(task, feed, latest), training, learning)
        else:
            yield Players(
                model.player(task, latest, config.eval_temperature, loop),
                model.player(task, lagging, config.temperature, loop),
                learning,
                workers,
            )


def _feed(
    plan: Plan, task: AtroposTask, services: Services, state: RunState, loop: EventLoop
) -> Feed:
    config, vocabulary = plan.config, plan.model.vocabulary
    api, rows = services.atropos(), plan.setting("grpo", "batch_size") * config.group_size
    loop.run(api.register(state.run_id, rows, config.max_length))
    seed = derive_seed(config.seed, "generate", state.step)
    generations = Generations(
        plan.model.sampling(config.temperature), vocabulary, config.max_length, seed
    )
    services.environment(generations)
    return Feed(
        task=task,
        api=api,
        generations=generations,
        loop=loop,
        rows=rows,
        vocabulary=vocabulary,
        max_length=config.max_length,
        patience=config.remote_timeout,
        updates=lambda: state.updates,
        check_services=services.check,
    )
