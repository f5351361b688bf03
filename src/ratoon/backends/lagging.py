"""Sampling from weights that are brought up to date only now and then."""

from collections.abc import Sequence
from typing import Any, Protocol

from ratoon.core.backend import Backend, Completion, Request, Sampling

VERSION = "sampler"


class Clock(Protocol):
    """The part of a run's state that says when a sync is due."""

    stage_step: int
    synced_at: int | None


class LaggingSampler:
    """A `Sampler` that takes the backend's weights at its first sample in each ``interval`` steps.

    A step may draw nothing, as when its groups all come from logs or wait in Atropos's queue.

    They are a frozen version, so a checkpoint holds them and a resumed run lags just the same.
    """

    def __init__(self, backend: Backend, interval: int, clock: Clock) -> None:
        self.context_length, self.logprobs = backend.context_length, backend.logprobs
        self._backend = backend
        self._interval = interval
        self._clock = clock

    def sample(
        self, requests: Sequence[Request], sampling: Sampling, **options: Any
    ) -> list[Completion]:
        step, synced_at = self._clock.stage_step, self._clock.synced_at
        if synced_at is None or step // self._interval != synced_at // self._interval:
            self._backend.freeze(VERSION)
            self._clock.synced_at = step
        return self._backend.sample(requests, sampling, version=VERSION, **options)
