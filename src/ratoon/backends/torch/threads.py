"""Using only as many threads as other processes leave cores free.

Threads wait for each other after every operator. One that shares its core holds them all up for a
whole turn of the scheduler, so two threads beside a busy process are far slower than one.
"""

import ctypes
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import psutil
import torch

INTERVAL = 0.25
"""The least seconds over which the load is measured. The system counts in hundredths."""
TOLERATED = 0.35
"""The share of a core that other processes may use before a thread gives way."""

_PAUSE_SOFTLY = 1


class _Reading(NamedTuple):
    time: float
    others: float
    """The processor time that other processes have had so far, on the cores that this may use."""
    cores: int


def _read() -> _Reading:
    times = psutil.cpu_times(percpu=True)
    if hasattr(os, "sched_getaffinity"):
        allowed = os.sched_getaffinity(0)
        times = [each for core, each in enumerate(times) if core in allowed]
    busy = sum(core.user + core.system for core in times)
    return _Reading(time.monotonic(), busy - time.process_time(), len(times))


class Load:
    """Follows how busy other processes keep the machine."""

    def __init__(self) -> None:
        self._last = _read()
        self._free = self._last.cores

    def free_cores(self) -> int:
        """How many were free since the last measurement. At least 1."""
        if time.monotonic() - self._last.time >= INTERVAL:
            before, self._last = self._last, (now := _read())
            taken = (now.others - before.others) / (now.time - before.time)
            self._free = now.cores - max(math.ceil(taken - TOLERATED), 0)
        return max(self._free, 1)

    @contextmanager
    def giving_way(self) -> Iterator[Callable[..., None]]:
        """Run on the free cores. Long work calls the function that this yields to look again.

        The number of threads is never raised, and with ``OMP_DYNAMIC=false`` never lowered.
        """
        most = torch.get_num_threads()

        def adjust(*_: object) -> None:
            if most > 1 and os.environ.get("OMP_DYNAMIC", "").lower() != "false":
                _use(min(most, self.free_cores()))

        try:
            adjust()
            yield adjust
        finally:
            _use(most)


def release_team() -> None:
    """End the OpenMP threads that work for this thread, which gets new ones when it needs them.

    Each thread has a team of its own. Once all teams together outnumber the cores, GNU's OpenMP
    has them sleep between operators, and waking them takes longer than many an operator.
    """
    if sys.platform == "linux" and hasattr(torch_library(), "omp_pause_resource_all"):
        torch_library().omp_pause_resource_all(_PAUSE_SOFTLY)


@cache
def torch_library() -> ctypes.CDLL:
    """The way to torch's own OpenMP, of which a process may hold several copies."""
    return ctypes.CDLL(torch._C.__file__)


def _use(threads: int) -> None:
    if threads != torch.get_num_threads():
        torch.set_num_threads(threads)
