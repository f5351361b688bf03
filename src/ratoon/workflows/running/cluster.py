"""A run's rollout workers and further learners: checking them, and starting them on Ray."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import torch

from ratoon.backends.parallel import ParallelBackend
from ratoon.backends.torch import TorchBackend
from ratoon.core.backend import Backend
from ratoon.core.errors import ConfigError
from ratoon.rollout.workers import Workers
from ratoon.services.cluster import LOCAL, check_reachable, connected
from ratoon.workflows.running.limits import check_fits_ray
from ratoon.workflows.running.plan import Plan
from ratoon.workflows.settings.train import TrainConfig
from ratoon.workflows.setup.extras import require_extra
from ratoon.workflows.setup.replicas import PackedTask, build_learner, build_worker

if TYPE_CHECKING:
    from ratoon.services.crew import Crew

logger = logging.getLogger(__name__)

Hand = TypeVar("Hand")


def check_cluster(plan: Plan) -> None:
    """Refuse what could not run on Ray, before any weights are read and without starting it."""
    config = plan.config
    check_fits_ray(config)  # again, now that the task's defaults are in
    if not config.on_ray:
        return
    require_extra("ray", "--workers and --learners")
    if config.workers:
        if "grpo" not in plan.stages:
            raise ConfigError(
                f"--workers play the task, which --method {config.method} does not. "
                "To share its updates, use --learners."
            )
        PackedTask.of(plan.task, plan.problems["train"], config)
    if config.ray_address != LOCAL:
        check_reachable(config.ray_address)
    elif config.backend == "cuda" and (gpus := torch.cuda.device_count()) <= _others(config):
        raise ConfigError(
            f"Each worker and learner takes a GPU, which makes {_others(config) + 1}, and this "
            f"machine has {gpus}. Ask for fewer, or give the --ray-address of a cluster."
        )


@contextmanager
def on_cluster(config: TrainConfig) -> Iterator[None]:
    """Be connected to Ray, if the run needs it. Processes on one machine share out its cores."""
    with ExitStack() as stack:
        if config.on_ray:
            logger.info("Connecting to Ray (%s).", config.ray_address)
            needs = {name: count * _others(config) for name, count in _needs(config).items()}
            stack.enter_context(connected(config.ray_address, needs))
        if config.on_ray and config.ray_address == LOCAL:
            stack.callback(torch.set_num_threads, threads := torch.get_num_threads())
            torch.set_num_threads(max(threads // (_others(config) + 1), 1))
        yield


def hire(plan: Plan, backend: Backend, stack: ExitStack) -> tuple[Backend, Workers | None]:
    """What makes the updates, and the workers if there are any. All end with ``stack``."""
    config = plan.config
    if not config.on_ray:
        return backend, None
    assert isinstance(backend, TorchBackend)
    threads = torch.get_num_threads() if config.ray_address == LOCAL else None
    crews: list[Callable[[], None]] = []

    def crew(role: str, size: int, build: Callable[[], Hand]) -> "Crew[Hand]":
        from ratoon.services.crew import Crew

        logger.info("Starting %d %s%s on Ray.", size, role, "s" * (size > 1))
        hired = Crew(role, size, build, _needs(config), config.remote_timeout)
        crews.append(hired.wait_until_loaded)
        return stack.enter_context(closing(hired))

    learning: Backend = backend
    workers = None
    if config.learners > 1:
        learner = partial(build_learner, config, threads)
        learning = ParallelBackend(backend, crew("learner", config.learners - 1, learner))
    if config.workers:
        task = PackedTask.of(plan.task, (), config)
        playing = crew(
            "rollout worker", config.workers, partial(build_worker, config, threads, task)
        )
        workers = Workers(backend, playing, config.max_staleness + 1)
    for wait in crews:
        wait()
    return learning, workers


def _others(config: TrainConfig) -> int:
    return (config.workers or 0) + config.learners - 1


def _needs(config: TrainConfig) -> dict[str, int]:
    return {"CPU": 1, "GPU": int(config.backend == "cuda")}
