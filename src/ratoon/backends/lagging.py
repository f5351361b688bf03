"""Sampling from weights that are brought up to date only now and then."""

from collections.abc import Callable, Sequence
from typing import Any

from ratoon.core.backend import Backend, Completion, Request, Sampling

VERSION = "sampler"


class LaggingSampler:
    """A `Sampler` that takes the backend's weights at every ``interval``-th step.

    They are a frozen version, so a checkpoint holds them and a resumed run lags just the same.
    """

    def __init__(self, backend: Backend, interval: int, step: Callable[[], int]) -> None:
        self.context_length, self.logprobs = backend.context_length, backend.logprobs
        self._backend = backend
        self._interval = interval
        self._step = step
        self._synced_at: int | None = None

    def sample(
        self, requests: Sequence[Request], sampling: Sampling, **options: Any
    ) -> list[Completion]:
        step = self._step()
        if step % self._interval == 0 and step != self._synced_at:
            self._backend.freeze(VERSION)
            self._synced_at = step
        return self._backend.sample(requests, sampling, version=VERSION, **options)
