"""Training on groups from Atropos environments, which sample from this run's ``/generate``."""

import asyncio
import logging
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from statistics import fmean
from typing import Any

import fastapi
from fastapi import FastAPI, Response
from pydantic import ValidationError
from starlette.types import ASGIApp

from ratoon.core.backend import Completion, Logprobs, Request, Sampler, Sampling, Tokens
from ratoon.core.episodes import Episode, Group, Outcome, Problem, Turn
from ratoon.core.errors import DataError, ServiceError
from ratoon.core.seeds import derive_seed
from ratoon.core.task import EventLoop, Task
from ratoon.core.validation import first_fault
from ratoon.integrations.atropos.api import AtroposApi, Generate, Generated, read_group
from ratoon.integrations.servers import LOOPBACK
from ratoon.serve.http import Guard, Server, listen, read_body
from ratoon.serve.responses import ApiError, error_response
from ratoon.services.processes import Service
from ratoon.training.session import Session

logger = logging.getLogger(__name__)


MAX_WAITING = 4096
MAX_BODY_BYTES = 2_000_000
POLL_SECONDS = 0.05

MAX_AGE = 8
"""The most updates that may lie between drawing a group and training on it."""


@dataclass(frozen=True)
class _Job:
    requests: list[Request]
    sampling: Sampling
    answers: Future[list[Completion]]


class Generations:
    """Queues the server thread's requests for the trainer thread, which alone uses the model.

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


def generate_app(generations: Generations, is_over: Callable[[], bool]) -> ASGIApp:
    """For loopback only. A request waits until the trainer next wants data, or ``is_over``."""
    app = FastAPI(openapi_url=None)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.post("/generate")
    async def generate(request: fastapi.Request) -> Response:
        try:
            asked = Generate.model_validate_json(await read_body(request, MAX_BODY_BYTES))
            answers = asyncio.wrap_future(generations.submit(asked))
        except ValidationError as error:
            return error_response(first_fault(error))
        except DataError as error:
            return error_response(error)
        except queue.Full:
            return error_response(ApiError(429, "Too many requests are waiting."))
        while not (await asyncio.wait([answers], timeout=0.5))[0]:
            if is_over() or await request.is_disconnected():
                answers.cancel()
                return error_response(ApiError(503, "The run has ended."))
        body = Generated.of(answers.result()).model_dump_json()
        return Response(body, media_type="application/json")

    return Guard(app, "", error_response)


@dataclass(kw_only=True)
class Feed:
    """Validates the groups that arrive from the API, and tracks how stale they are.

    Atropos does not say which weights sampled a group, so each answer served is remembered with the
    update count at the time. A row that the environment changed counts as fresh. A resumed run gets
    new groups, so it differs from an unbroken one.
    """

    refused: list[str]
    """Gets a message for each group that cannot be used."""
    api: AtroposApi
    generations: Generations
    loop: EventLoop
    rows: int
    """In a batch."""
    vocabulary: int
    max_length: int
    remote_timeout: float
    """Seconds to wait for a usable group."""
    updates: Callable[[], int]
    services: Sequence[Service]
    _drawn_at: dict[int, int] = field(default_factory=dict)
    _unread: list[dict[str, Any]] = field(default_factory=list)
    _arrived: int = 0

    def groups(self, sampler: Sampler, max_age: int) -> Iterator[list[Episode]]:
        """Each next group that is recent enough. ``sampler`` answers while one is waited for."""
        deadline = time.monotonic() + self.remote_timeout
        while True:
            if episodes := self._next(sampler, max_age):
                yield episodes
                deadline = time.monotonic() + self.remote_timeout
            elif time.monotonic() > deadline:
                raise ServiceError(self._why_starved())

    def _next(self, sampler: Sampler, max_age: int) -> list[Episode] | None:
        self._unread = self._unread or self.loop.run(self.api.batch())
        if not self._unread:
            for service in self.services:
                service.check()
            for request, answer in self.generations.answer(sampler, self.rows):
                for logprobs in (answer.logprobs, None):  # an environment may not send them on
                    self._drawn_at[_answer_key(request.prompt, answer.tokens, logprobs)] = (
                        self.updates()
                    )
            time.sleep(POLL_SECONDS)
            return None
        self._arrived += 1
        if self._arrived == 1 and not self._drawn_at:
            logger.warning(
                "Groups arrive, but no environment has sampled from this run's /generate. "
                "One that samples elsewhere never sees what is learned."
            )
        try:
            episodes = read_group(self._unread.pop(), self.vocabulary, self.max_length)
        except DataError as error:
            self.refused.append(f"Atropos group {self._arrived}: {error}")
            logger.warning("%s", self.refused[-1])
            return None
        age = max(self._age(turn) for episode in episodes for turn in episode.turns)
        return episodes if age <= max_age else None

    def _age(self, turn: Turn) -> int:
        now = self.updates()
        return now - self._drawn_at.get(_answer_key(turn.prompt, turn.tokens, turn.logprobs), now)

    def _why_starved(self) -> str:
        if self.refused:
            cause = f"The last to be refused was {self.refused[-1]}"
        elif self._drawn_at:
            cause = (
                f"Its groups must add up to exactly {self.rows} rows (--batch-size times "
                "--group-size), and by default it drops those whose scores all tie."
            )
        else:
            cause = "No environment has asked for a sample. Start one, or give --atropos-env."
        return (
            f"No usable group came from Atropos within {self.remote_timeout:g} s "
            f"(--remote-timeout). {cause}"
        )


@dataclass(frozen=True)
class AtroposPlayer:
    """Gives the loop the next groups in place of playing its problems."""

    task: Task
    feed: Feed
    sampler: Sampler
    temperature: float

    def play(self, problems: Sequence[Problem], group_size: int, seed: int) -> list[Group]:
        arriving = self.feed.groups(self.sampler, MAX_AGE)
        return [Group(problem, self._with_logprobs(next(arriving))) for problem in problems]

    def _with_logprobs(self, episodes: list[Episode]) -> tuple[Episode, ...]:
        """Fill in missing logprobs from the current weights, so that clipping and KL still work."""
        bare = [turn for episode in episodes for turn in episode.turns if not turn.logprobs]
        found = iter(self.sampler.logprobs(bare, temperature=self.temperature))
        return tuple(
            replace(e, turns=tuple(replace(t, logprobs=t.logprobs or next(found)) for t in e.turns))
            for e in episodes
        )


@dataclass(frozen=True)
class AtroposTester:
    """Tests on groups sampled by the current weights only. A group's mean is one trial."""

    task: Task
    feed: Feed
    sampler: Sampler

    def play(self, problems: Sequence[Problem], group_size: int, seed: int) -> list[Group]:
        groups = []
        for problem, episodes in zip(problems, self.feed.groups(self.sampler, 0), strict=False):
            scores = [episode.reward for episode in episodes if episode.reward is not None]
            outcome = Outcome(fmean(scores) if scores else None)
            groups.append(Group(problem, (Episode((), (), outcome),)))
        return groups


def _answer_key(prompt: Tokens, tokens: Tokens, logprobs: Logprobs | None) -> int:
    return hash((prompt, tokens, logprobs))


def open_feed(session: Session, api: AtroposApi, refused: list[str], generate_port: int) -> Feed:
    """Register the run as the API's trainer, and serve ``/generate`` until the session ends."""
    model, config, state = session.plan.model, session.plan.config, session.state
    rows = config.of_stage("grpo", "batch_size") * config.group_size
    session.loop.run(api.register(state.run_id, rows, config.max_length))
    seed = derive_seed(config.seed, "generate", state.step)
    generations = Generations(
        model.sampling(config.temperature), model.vocabulary, config.max_length, seed
    )
    session.stack.enter_context(_generating(generations, generate_port))
    return Feed(
        refused=refused,
        api=api,
        generations=generations,
        loop=session.loop,
        rows=rows,
        vocabulary=model.vocabulary,
        max_length=config.max_length,
        remote_timeout=config.remote_timeout,
        updates=lambda: state.updates,
        services=session.services,
    )


@contextmanager
def _generating(generations: Generations, port: int) -> Iterator[None]:
    over = threading.Event()
    server = Server(generate_app(generations, over.is_set), grace_seconds=2, until=over)
    with listen(LOOPBACK, port) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()
