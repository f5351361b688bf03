"""The routes on which environments sample from a run: ``/generate``, and OpenAI's two."""

import asyncio
import logging
import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import count, takewhile
from typing import TypeVar

import fastapi
from fastapi import FastAPI, Response
from pydantic import ValidationError
from starlette.types import ASGIApp

from ratoon.core.backend import Completion, Request, Sampler, Sampling, Tokens
from ratoon.core.episodes import Turn
from ratoon.core.errors import DataError
from ratoon.core.seeds import derive_seed
from ratoon.core.task import Reply
from ratoon.core.validation import first_fault
from ratoon.formats import chat_completions as wire
from ratoon.formats.chat_completions import Choice
from ratoon.formats.chat_requests import Json, read_request
from ratoon.integrations.atropos.api import Asked, ChatComplete, Complete, Generate, Generated
from ratoon.integrations.servers import LOOPBACK
from ratoon.tokens import Renderer
from ratoon.web.responses import ApiError, error_response, json_response
from ratoon.web.server import Guard, Server, listen, read_body

logger = logging.getLogger(__name__)

Body = TypeVar("Body", bound=Asked)

MAX_WAITING = 4096
MAX_BODY_BYTES = 2_000_000
MAX_REFUSALS = 20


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

    Attributes:
        refusals: The first few reasons for which requests were refused.
    """

    def __init__(
        self, renderer: Renderer, sampling: Sampling, vocabulary: int, max_length: int, seed: int
    ) -> None:
        self.refusals: list[str] = []
        self._renderer = renderer
        self._tokenizer = renderer.portable_tokenizer()
        self._sampling = sampling
        self._vocabulary = vocabulary
        self._max_length = max_length
        self._seed = seed
        self._numbers = count()
        self._jobs: queue.Queue[_Job] = queue.Queue(MAX_WAITING)

    def submit(self, asked: Generate | Complete | ChatComplete) -> _Job:
        """Queue a request.

        Raises:
            DataError: The model cannot read its prompt.
            ApiError: Too many are waiting.
        """
        prompt, usual = self._prompt(asked), self._sampling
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
        try:
            self._jobs.put_nowait(job)
        except queue.Full:
            raise ApiError(429, "Too many requests are waiting.") from None
        return job

    def answer(self, sampler: Sampler, rows: int) -> list[tuple[Turn, str]]:
        """Answer the oldest requests, until about ``rows`` answers are drawn or none waits."""
        alike: dict[Sampling, list[_Job]] = defaultdict(list)
        with suppress(queue.Empty):
            while rows > 0:
                job = self._jobs.get_nowait()
                if job.answers.set_running_or_notify_cancel():
                    alike[job.sampling].append(job)
                    rows -= len(job.requests)
        drawn = []
        for sampling, jobs in alike.items():
            requests = [request for job in jobs for request in job.requests]
            completions = sampler.sample(requests, sampling)
            for request, one in zip(requests, completions, strict=True):
                turn = Turn(request.prompt, one.tokens, one.logprobs)
                drawn.append((turn, self.text(one.tokens, sampling)))
            for job in jobs:
                job.answers.set_result(completions[: len(job.requests)])
                del completions[: len(job.requests)]
        return drawn

    def text(self, tokens: Tokens, sampling: Sampling | None = None) -> str:
        """An answer up to its end, with its reasoning and calls, which environments parse."""
        ends = sampling or self._sampling
        text = self._renderer.decode(list(takewhile(lambda t: t not in ends.stop_tokens, tokens)))
        return text[: min((text.index(end) for end in ends.stop if end in text), default=None)]

    def note_refusal(self, reason: str) -> None:
        """Environments retry quietly, or log only the status, so the run gives the reason."""
        if reason not in self.refusals and len(self.refusals) < MAX_REFUSALS:
            self.refusals.append(reason)
            logger.warning("An environment's request was refused: %s", reason)

    def _prompt(self, asked: Generate | Complete | ChatComplete) -> Tokens:
        if isinstance(asked, Generate):
            return asked.prompt.prompt_token_ids
        if isinstance(asked, ChatComplete):
            messages = read_request({"messages": asked.messages}).messages
            return self._renderer.prompt(messages, max_length=self._max_length).tokens
        if not isinstance(text := asked.prompt, str):
            return text
        # Text from a chat template already has the token that the tokenizer would put first.
        begun = bool(self._tokenizer.bos_token and text.startswith(self._tokenizer.bos_token))
        if not (tokens := self._tokenizer.encode(text, add_special_tokens=not begun)):
            raise DataError("is empty", field="prompt")
        return tuple(tokens)


def generate_app(generations: Generations, is_over: Callable[[], bool]) -> ASGIApp:
    """For loopback only. A request waits until the trainer next wants data, or ``is_over``."""
    app = FastAPI(openapi_url=None)

    @app.exception_handler(ValidationError)
    @app.exception_handler(DataError)
    async def refuse(_: fastapi.Request, error: ValidationError | DataError) -> Response:
        fault = first_fault(error) if isinstance(error, ValidationError) else error
        generations.note_refusal(str(fault))
        return error_response(fault)

    @app.exception_handler(ApiError)
    async def fail(_: fastapi.Request, error: ApiError) -> Response:
        return error_response(error)

    async def read(kind: type[Body], request: fastapi.Request) -> Body:
        return kind.model_validate_json(await read_body(request, MAX_BODY_BYTES))

    async def answered(job: _Job, request: fastapi.Request) -> list[Completion]:
        answers = asyncio.wrap_future(job.answers)
        while not (await asyncio.wait([answers], timeout=0.5))[0]:
            if is_over() or await request.is_disconnected():
                answers.cancel()
                raise ApiError(503, "The run has ended.")
        return answers.result()

    async def in_words(job: _Job, request: fastapi.Request) -> tuple[list[Choice], Json]:
        answers = await answered(job, request)
        choices = [
            Choice.of(Reply(generations.text(one.tokens, job.sampling), cut_off=one.cut_off))
            for one in answers
        ]
        return choices, wire.usage(len(job.requests[0].prompt), sum(len(a.tokens) for a in answers))

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.post("/generate")
    async def generate(request: fastapi.Request) -> Response:
        answers = await answered(generations.submit(await read(Generate, request)), request)
        return Response(Generated.of(answers).model_dump_json(), media_type="application/json")

    @app.post("/v1/chat/completions")
    async def chat(request: fastapi.Request) -> Response:
        asked = await read(ChatComplete, request)
        choices, usage = await in_words(generations.submit(asked), request)
        return json_response(wire.completion(wire.heading(asked.model), choices, usage))

    @app.post("/v1/completions")
    async def complete(request: fastapi.Request) -> Response:
        asked = await read(Complete, request)
        choices, usage = await in_words(generations.submit(asked), request)
        listed = [
            {"index": at, "text": one.content, "finish_reason": one.finish_reason, "logprobs": None}
            for at, one in enumerate(choices)
        ]
        body = {"object": "text_completion", "choices": listed, "usage": usage}
        return json_response(wire.heading(asked.model) | body)

    return Guard(app, "", error_response)


@contextmanager
def generating(generations: Generations, port: int) -> Iterator[None]:
    """Serve the routes from another thread."""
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
