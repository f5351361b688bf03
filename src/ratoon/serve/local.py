"""Serving a model in this process, with adapters loaded and unloaded as it runs."""

import asyncio
import logging
import math
from collections.abc import AsyncGenerator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

from ratoon.backends.model import ModelSetup
from ratoon.backends.torch.hardware import release_memory
from ratoon.config.settings import Settings
from ratoon.core.backend import Completion, Constraint, Request, Sampling
from ratoon.core.errors import DataError, ModelError, TaskError
from ratoon.core.files import read_text
from ratoon.core.seeds import derive_seed
from ratoon.core.task import Reply
from ratoon.formats import chat_completions as wire
from ratoon.formats.chat_completions import Choice
from ratoon.formats.chat_requests import ChatRequest, Json, read_request
from ratoon.serve.calls import CONFIDENCES
from ratoon.serve.routing import Contender
from ratoon.serve.scheduler import Scheduler, Ticket
from ratoon.serve.settings import ServeConfig
from ratoon.store.settings import StoreConfig
from ratoon.tokens import Renderer
from ratoon.tokens.constraints import Labels, to_classify
from ratoon.tokens.renderer import Must, Prompt, ReplyStream, TooLongError
from ratoon.web.responses import ApiError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Job:
    """A request in tokens."""

    asked: ChatRequest
    prompt: Prompt
    sampling: Sampling
    constraint: Constraint | None

    @property
    def labels(self) -> Labels | None:
        return self.constraint if isinstance(self.constraint, Labels) else None


@dataclass(frozen=True, kw_only=True, eq=False)
class LocalModel:
    """A `Model` that is one version of the scheduler's weights."""

    name: str
    version: str
    scheduler: Scheduler
    renderer: Renderer
    defaults: Sampling
    max_length: int
    seeds: Iterator[int]
    """Seeds for requests that have none."""
    malformed: Iterator[int] = field(default_factory=lambda: count(1))
    """Counts the replies with a malformed tool call."""

    async def complete(self, body: Json) -> Json:
        job = await asyncio.to_thread(self._prepare, body)
        with self._submitted(job) as tickets:
            for ticket in tickets:
                async for _ in ticket:
                    pass
        choices = [self._choice(job, ticket.completion) for ticket in tickets]
        sure = {index: _confidence(job, ticket) for index, ticket in enumerate(tickets)}
        return wire.completion(self._heading(), choices, _usage(job, tickets)) | {CONFIDENCES: sure}

    async def stream(self, body: Json) -> AsyncGenerator[Json, None]:
        """Several choices are drawn together, and sent one after another."""
        job = await asyncio.to_thread(self._prepare, body)
        head = self._heading()
        with self._submitted(job) as tickets:
            for index, ticket in enumerate(tickets):
                yield wire.chunk(head, index, {"role": "assistant", "content": ""})
                reply = ReplyStream(self.renderer, job.prompt, job.sampling.stop)
                async for tokens in ticket:
                    if not (job.asked.must_call or job.labels):
                        for delta in wire.text_deltas(*reply.add(*tokens)):
                            yield wire.chunk(head, index, delta)
                choice = self._choice(job, ticket.completion)
                sent = len(reply.sent.text), len(reply.sent.reasoning)
                *pieces, last = wire.last_chunks(head, index, choice, *sent)
                for chunk in pieces:
                    yield chunk
                yield last | {CONFIDENCES: {index: _confidence(job, ticket)}}
        if (body.get("stream_options") or {}).get("include_usage"):
            yield wire.usage_chunk(head, _usage(job, tickets))

    async def likeliest(self, text: str, max_tokens: int) -> Reply:
        """The greedy reply to one message, with its probability."""
        body = {"messages": [{"role": "user", "content": text}], "temperature": 0}
        job = await asyncio.to_thread(self._prepare, body | {"max_tokens": max_tokens})
        with self._submitted(job) as [ticket]:
            async for _ in ticket:
                pass
        reply = self.renderer.reply(ticket.completion, (), job.labels, job.prompt)
        drawn = len(ticket.completion.tokens)
        return replace(reply, prompt_tokens=len(job.prompt.tokens), completion_tokens=drawn)

    def _prepare(self, body: Json) -> _Job:
        asked = _read_classifier_request(body) if self.renderer.labels else read_request(body)
        defaults, limit, labels = self.defaults, self.max_length, self.renderer.labels
        must: Must = "call" if asked.must_call else "answer" if asked.reply_schema else ""
        try:
            prompt = self.renderer.prompt(asked.messages, asked.tools, None, must, limit, labels)
        except TooLongError:
            message = (
                f"This model's maximum context length is {limit} tokens, and the messages leave "
                "no room for an answer."
            )
            raise ApiError(400, message, code="context_length_exceeded", param="messages") from None
        temperature = defaults.temperature if asked.temperature is None else asked.temperature
        stop = defaults.stop if asked.stop is None else asked.stop
        sampling = replace(
            defaults,
            max_tokens=min(asked.max_tokens or defaults.max_tokens, limit - len(prompt.tokens)),
            # Below this, dividing the logits by it overflows, and the draw is certain anyway.
            temperature=0.0 if temperature < 1e-5 or asked.top_p == 0 else temperature,
            top_p=asked.top_p or defaults.top_p,
            stop=() if asked.reply_schema else stop,
        )
        return _Job(asked, prompt, sampling, prompt.labels or self._constraint(asked, must))

    def _constraint(self, asked: ChatRequest, must: Must) -> Constraint | None:
        if asked.reply_schema is None:
            return None
        try:
            return self.renderer.constraint(asked.reply_schema, must)
        except (ModelError, TaskError) as error:
            name = "tools" if asked.must_call else "response_format"
            raise DataError(str(error), field=name) from None

    @contextmanager
    def _submitted(self, job: _Job) -> Iterator[list[Ticket]]:
        """Submit a request for each choice. Unfinished ones are cancelled on exit."""
        seed = next(self.seeds) if job.asked.seed is None else job.asked.seed
        tickets: list[Ticket] = []
        with ExitStack() as stack:
            for index in range(job.asked.n):
                request = Request(job.prompt.tokens, derive_seed(seed, index), job.constraint)
                tickets.append(self.scheduler.submit(request, job.sampling, self.version))
                stack.callback(tickets[-1].cancel)
            yield tickets

    def _choice(self, job: _Job, completion: Completion) -> Choice:
        reply = self.renderer.reply(completion, job.sampling.stop, job.labels, job.prompt)
        if job.labels and not reply.cut_off:
            return Choice(reply.text, logprob=sum(completion.logprobs))
        if reply.malformed_calls:
            logger.warning(
                "A tool call was %s, and was sent as text. Such replies of %s so far: %d.",
                "cut off" if reply.cut_off else "malformed",
                self.version,
                next(self.malformed),
            )
        return Choice.of(reply, job.asked.parallel_tool_calls)

    def _heading(self) -> Json:
        return wire.heading(self.name) | {"system_fingerprint": self.version}


def _read_classifier_request(body: Json) -> ChatRequest:
    """Read a request to a classifier, which always answers greedily and with ``logprobs``."""
    asked = read_request(body | {"logprobs": None})
    if asked.reply_schema:
        name = "tool_choice" if asked.must_call else "response_format"
        raise DataError("cannot be met, since this model answers with a label", field=name)
    return ChatRequest(messages=tuple(to_classify(asked.messages)), temperature=0, n=asked.n)


def _confidence(job: _Job, ticket: Ticket) -> float:
    """A label's probability, or else that of a typical token, so that length does not count."""
    logprobs = ticket.completion.logprobs
    return math.exp(sum(logprobs) / (1 if job.labels else max(len(logprobs), 1)))


def _usage(job: _Job, tickets: list[Ticket]) -> Json:
    return wire.usage(len(job.prompt.tokens), sum(len(t.completion.tokens) for t in tickets))


class Weights:
    """The base model, and the adapters that are loaded on it."""

    def __init__(self, config: ServeConfig) -> None:
        self._setup = setup = ModelSetup(config)
        self.base, self.adapter = str(setup.config.model), setup.config.adapter
        self.labels = setup.renderer.labels
        self._template = read_text(config.chat_template) if config.chat_template else None
        self._seeds = (derive_seed(config.seed, number) for number in count())
        self._scheduler = Scheduler(setup.live(), config.max_queue)

    def close(self) -> None:
        self._scheduler.close()

    async def load(self, version: int | str, adapter: Path | None) -> Contender:
        return Contender(await self.local(version, adapter), version)

    async def local(self, version: int | str, adapter: Path | None) -> LocalModel:
        """An adapter is prompted as it was in training, so each has a renderer of its own."""
        config, renderer = self._setup.config, self._setup.renderer
        if adapter and not config.adapter:
            renderer = await asyncio.to_thread(
                Renderer.load,
                self.base,
                adapter=adapter,
                template=self._template,
                template_args=config.chat_template_args,
            )
        await self._scheduler.load(_label(version), adapter)
        defaults = self._setup.sampling(config.temperature)
        return LocalModel(
            name=config.name,
            version=_label(version),
            scheduler=self._scheduler,
            renderer=renderer,
            defaults=replace(defaults, stop_tokens=renderer.stop_tokens),
            max_length=config.max_length,
            seeds=self._seeds,
        )

    async def unload(self, version: int | str) -> None:
        await self._scheduler.unload(_label(version))
        await asyncio.to_thread(release_memory)


def open_beside(config: Settings, max_length: int, **which: object) -> Weights:
    """A small ``model`` or ``adapter`` for short prompts, on the hardware that a config names."""
    names = {*StoreConfig.model_fields, *ServeConfig.of_any_local_model(), "max_queue"}
    shared = {name: value for name, value in config.stated().items() if name in names}
    if shared.get("backend") not in ("cpu", "cuda"):  # the others train, but do not serve
        shared.pop("backend", None)
    limits = {"max_length": max_length, "cache_tokens": 8192}
    return Weights(ServeConfig.checked(shared | limits | which))


def _label(version: int | str) -> str:
    return f"v{version}" if isinstance(version, int) else version
