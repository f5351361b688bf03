"""Requests for tokens that come from outside, and are answered between updates."""

import queue
from collections import defaultdict
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count

from ratoon.core.backend import Completion, Request, Sampler, Sampling
from ratoon.core.errors import DataError
from ratoon.core.seeds import derive_seed
from ratoon.formats.atropos import Generate

MAX_WAITING = 4096


@dataclass(frozen=True)
class _Job:
    requests: list[Request]
    sampling: Sampling
    answers: Future[list[Completion]]


class Generations:
    """A server's thread submits, and the trainer's answers. Only the latter touches the model.

    Args:
        sampling: The run's. A request may end its answers otherwise, or ask for the likeliest
            tokens. Any other temperature would not be the one that the update assumes.
    """

    def __init__(self, sampling: Sampling, vocabulary: int, max_length: int, seed: int) -> None:
        self._sampling = sampling
        self._vocabulary = vocabulary
        self._max_length = max_length
        self._seed = seed
        self._numbers = count()
        self._jobs: queue.Queue[_Job] = queue.Queue(MAX_WAITING)

    def submit(self, asked: Generate) -> Future[list[Completion]]:
        """Queue a request.

        Raises:
            DataError: The model cannot read its prompt.
            queue.Full: Too many are waiting.
        """
        prompt, usual = asked.prompt.prompt_token_ids, self._sampling
        if max(prompt) >= self._vocabulary:
            raise DataError(f"has an id that the model lacks, {max(prompt)}", field="prompt")
        if (room := self._max_length - len(prompt)) < 1:
            raise DataError(f"leaves no room within {self._max_length} tokens", field="prompt")
        stop = (asked.stop,) if isinstance(asked.stop, str) else asked.stop or ()
        sampling = replace(
            usual,
            max_tokens=min(asked.max_tokens or usual.max_tokens, room),
            temperature=0.0 if asked.temperature == 0 else usual.temperature,
            stop=(*usual.stop, *stop),
            stop_tokens=(*usual.stop_tokens, *(asked.stop_token_ids or ())),
        )
        origin = (self._seed, next(self._numbers)) if asked.seed is None else (asked.seed,)
        requests = [Request(prompt, derive_seed(*origin, member)) for member in range(asked.n)]
        job = _Job(requests, sampling, Future())
        self._jobs.put_nowait(job)
        return job.answers

    def answer(self, sampler: Sampler, rows: int) -> list[tuple[Request, Completion]]:
        """Answer the oldest requests, until about ``rows`` answers are drawn or none waits."""
        alike: dict[Sampling, list[_Job]] = defaultdict(list)
        with suppress(queue.Empty):
            while rows > 0:
                job = self._jobs.get_nowait()
                if job.answers.set_running_or_notify_cancel():
                    alike[job.sampling].append(job)
                    rows -= len(job.requests)
        drawn: list[tuple[Request, Completion]] = []
        for sampling, jobs in alike.items():
            requests = [request for job in jobs for request in job.requests]
            completions = sampler.sample(requests, sampling)
            drawn += zip(requests, completions, strict=True)
            for job in jobs:
                job.answers.set_result(completions[: len(job.requests)])
                del completions[: len(job.requests)]
        return drawn
