"""What each of a run's Ray processes builds for itself."""

import io
import pickle
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from transformers.utils import logging as transformers_logging

from ratoon.backends.parallel import Replica
from ratoon.backends.torch import TorchBackend
from ratoon.core.episodes import Problem
from ratoon.core.errors import ConfigError
from ratoon.core.event_loop import EventLoop
from ratoon.core.task import Task
from ratoon.rollout.workers import Worker
from ratoon.services.cluster import import_ray
from ratoon.workflows.settings.train import TrainConfig
from ratoon.workflows.setup.model import ModelSetup
from ratoon.workflows.setup.user_code import Reference, UserCode


@dataclass(frozen=True)
class PackedTask:
    """A task on its way to a worker, with the files that must be run there to define it."""

    code: tuple[Reference, ...]
    pickled: bytes

    @classmethod
    def of(cls, task: Task, problems: Sequence[Problem], config: TrainConfig) -> Self:
        """Refuse a task that cannot be sent, or whose problems cannot."""
        cloudpickle = import_ray(config.ray_address).cloudpickle
        try:
            cloudpickle.dump(problems, io.BytesIO())
            pickled = cloudpickle.dumps(task)
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            raise ConfigError(
                f"The task and its problems cannot be copied to --workers: {error}. "
                "Keep clients, locks and open files at the top level of the task's file."
            ) from error
        # An object that was passed from Python is named after its file too, which must not be run.
        run = [
            f"{module.__file__}:"
            for name, module in list(sys.modules.items())
            if name.startswith("ratoon_user_")
        ]
        texts = [text for text in (str(config.task), *config.reward) if text.startswith(tuple(run))]
        return cls(tuple(Reference.parse(text, "file.py:name") for text in texts), pickled)

    def unpack(self) -> Task:
        code = UserCode()
        for reference in self.code:
            code.load(reference)
        task: Task = pickle.loads(self.pickled)
        return task


def build_learner(config: TrainConfig, threads: int | None) -> Replica:
    """``threads`` is ``None`` where Ray is to decide."""
    return _replica(ModelSetup(config), threads)


def build_worker(config: TrainConfig, threads: int | None, packed: PackedTask) -> Worker:
    task, model = packed.unpack(), ModelSetup(config)
    replica = _replica(model, threads)
    return Worker(replica, model.player(task, replica.backend, config.temperature, EventLoop()))


def _replica(model: ModelSetup[TrainConfig], threads: int | None) -> Replica:
    transformers_logging.disable_progress_bar()
    if threads:
        torch.set_num_threads(threads)
    backend = model.load(model.config)
    assert isinstance(backend, TorchBackend)
    return Replica(backend)
