"""Joining or starting a Ray cluster, and packing a task for its workers."""

import io
import logging
import os
import pickle
import signal
import socket
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Self

from ratoon.core.episodes import Problem
from ratoon.core.errors import ConfigError, ServiceError
from ratoon.core.task import Task
from ratoon.tasks.user_code import Passed, Reference, UserCode

LOCAL = "local"
LOOPBACK = "127.0.0.1"
PROBE_SECONDS = 5
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_SETTINGS_FRAME = b"\x04"


def import_ray(address: str) -> ModuleType:
    """Ray, which reads these variables as it is first imported."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Under `uv run` it would upload the working folder, and install it anew for each process.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    if address == LOCAL:  # in spite of its name, this keeps Ray to loopback on Linux too
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray

    return ray


def check_reachable(address: str) -> None:
    """Refuse an address with no gRPC server behind it, which Ray would retry for minutes."""
    host, _, port = address.rpartition(":")
    try:
        with socket.create_connection((host, int(port)), PROBE_SECONDS) as link:
            link.sendall(_HTTP2_GREETING)
            if link.recv(4, socket.MSG_WAITALL)[3:] == _SETTINGS_FRAME:
                return
        reason = "another kind of server is there"
    except (OSError, OverflowError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or str(error)
    raise ServiceError(
        f"No Ray cluster answers at {address}: {reason}. Give --ray-address what "
        f"`ray start --head` printed, or {LOCAL} to run on this machine alone."
    )


@contextmanager
def connected(address: str, needs: Mapping[str, int]) -> Iterator[None]:
    """Be connected to a cluster that has so many of each resource, such as ``CPU``."""
    ray = import_ray(address)
    if ray.is_initialized():
        raise ConfigError("A run connects to Ray itself. Call ray.shutdown() before it.")
    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        try:
            with _keeping_sigterm():
                _init(ray, address, needs)
        except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
            raise ServiceError(f"Cannot connect to Ray ({address}): {error}") from error
        for resource, count in needs.items():
            if (found := ray.cluster_resources().get(resource, 0)) < count:
                raise ConfigError(
                    f"These --workers and --learners need {count} {resource}s besides this "
                    f"process's own, and the Ray cluster ({address}) has {found:g}."
                )
        yield


def _init(ray: ModuleType, address: str, needs: Mapping[str, int]) -> None:
    if address != LOCAL:
        ray.init(address, logging_level=logging.WARNING)
        return
    with _hiding_own_gpu(needs.get("GPU", 0)) as gpus:
        ray.init(
            LOCAL,
            num_cpus=needs["CPU"],
            num_gpus=gpus,
            include_dashboard=False,
            logging_level=logging.WARNING,
        )


@contextmanager
def _hiding_own_gpu(needed: int) -> Iterator[int]:
    """Keep the first GPU, which this process trains on, from the processes started meanwhile."""
    if not needed:
        yield 0
        return
    name = "CUDA_VISIBLE_DEVICES"
    given = os.environ.get(name)
    visible = given.split(",") if given else [str(index) for index in range(needed + 1)]
    os.environ[name] = ",".join(visible[1:])
    try:
        yield needed
    finally:
        del os.environ[name]
        os.environ.update({name: given} if given else {})


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@dataclass(frozen=True)
class PackedTask:
    """A task on its way to a worker, with the files that must be run there to define it."""

    code: tuple[Reference, ...]
    pickled: bytes

    @classmethod
    def of(
        cls, task: Task, problems: Sequence[Problem], code: Sequence[str], ray_address: str
    ) -> Self:
        """Refuse a task that cannot be sent, or whose problems cannot."""
        cloudpickle = import_ray(ray_address).cloudpickle
        try:
            cloudpickle.dump(problems, io.BytesIO())
            pickled = cloudpickle.dumps(task)
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            raise ConfigError(
                f"The task and its problems cannot be copied to --workers: {error}. "
                "Keep clients, locks and open files at the top level of the task's file."
            ) from error
        # An object that was passed from Python is named after its file too, which must not be run.
        texts = [text for text in code if ".py:" in text and not isinstance(text, Passed)]
        return cls(tuple(Reference.parse(text, "file.py:name") for text in texts), pickled)

    def unpack(self) -> Task:
        code = UserCode()
        for reference in self.code:
            code.load(reference)
        task: Task = pickle.loads(self.pickled)
        return task
