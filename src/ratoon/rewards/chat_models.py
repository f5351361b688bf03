"""Models for a judge: behind an OpenAI-compatible endpoint, or in this process."""

import asyncio
import json
import logging
import os
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import urlsplit

import numpy as np
import openai

from ratoon.core.backend import Sampler
from ratoon.core.episodes import Chat, Message
from ratoon.core.errors import ConfigError
from ratoon.core.servers import OPENAI_URL, read_address, read_token, token_for
from ratoon.rewards.judge import JudgeError, RefusedError, UnavailableError
from ratoon.services.openai_server import OpenAiServer, status_of

if TYPE_CHECKING:
    from ratoon.tokens import Renderer

logger = logging.getLogger(__name__)

KEY_VARIABLE = "RATOON_JUDGE_KEY"

_REFUSALS = (400, 413, 422)
_ADVICE = {
    401: "Check {key}.",
    402: "The quota of {key} is spent.",
    403: "Check {key} and --judge-model.",
    404: "Check --judge-model, and --judge-url, which usually ends in /v1.",
    405: "Check --judge-url, which usually ends in /v1.",
    429: "Its rate limit lasts too long to wait for.",
    "model": "Check --judge-model.",
    "temperature": "Check --judge-temperature.",
}
"""Advice for errors that would fail every request, by HTTP status or by parameter at fault."""


class OverloadError(JudgeError):
    """The server failed, perhaps because it had too much to do at once."""


class EndpointModel:
    """A `ChatModel` at an OpenAI-compatible endpoint.

    Args:
        name: The model's name there.
        url: By default OPENAI_BASE_URL, or else OpenAI's. That server's key is OPENAI_API_KEY,
            and any other's is RATOON_JUDGE_KEY.
        temperature: The sampling temperature.
    """

    def __init__(self, name: str, url: str | None = None, temperature: float = 0.0) -> None:
        self._name = name
        address = read_address(
            url or os.environ.get("OPENAI_BASE_URL") or OPENAI_URL,
            "--judge-url" if url else "OPENAI_BASE_URL",
            'http://localhost:8080/v1, or "local"' if url else "http://localhost:8080/v1",
            KEY_VARIABLE if url else "OPENAI_API_KEY",
        )
        is_named = url and not token_for("OPENAI_API_KEY", address.url)
        self._key_variable = KEY_VARIABLE if is_named else "OPENAI_API_KEY"
        key = read_token(self._key_variable)
        self._server = OpenAiServer(address.url, key)
        self._temperature = temperature
        self._takes_schema = True
        self._reached = False
        self._overloaded = False
        self._alone = asyncio.Lock()
        self._together: set[asyncio.Task[str]] = set()
        if address.host == urlsplit(OPENAI_URL).hostname and not key:
            raise ConfigError(
                f"The judge at OpenAI needs {self._key_variable} in the environment. "
                "For another server, or a model on this machine, give --judge-url."
            )

    async def identify(self) -> str:
        """Its address, name and temperature, and what the server lists of its weights."""
        weights = await self._server.weights(self._name)
        return json.dumps([self._server.url, self._name, self._temperature, weights])

    async def __call__(self, messages: Sequence[Message], schema: dict[str, Any]) -> str:
        """After a failure, requests go one by one: llama.cpp's slots share one context."""
        if not self._overloaded:
            self._together.add(task := asyncio.create_task(self._ask(messages, schema)))
            task.add_done_callback(self._together.discard)
            try:
                return await task
            except OverloadError as error:
                if not self._overloaded:
                    logger.warning("%s. From now on it gets one request at a time.", error)
                self._overloaded = True
        async with self._alone:
            if self._together:
                await asyncio.wait(self._together)
            return await self._ask(messages, schema)

    async def _ask(self, messages: Sequence[Message], schema: dict[str, Any]) -> str:
        if not self._takes_schema:
            return await self._request(messages)
        form = {"name": "verdict", "strict": True, "schema": schema}
        try:
            return await self._request(
                messages, response_format={"type": "json_schema", "json_schema": form}
            )
        except RefusedError:
            reply = await self._request(messages)
            self._takes_schema = False
            return reply

    async def _request(self, messages: Sequence[Message], **options: Any) -> str:
        try:
            async with self._server.client() as client:
                request = partial(
                    client.chat.completions.with_raw_response.create,
                    model=self._name,
                    messages=cast(Any, messages),
                    temperature=self._temperature,
                    **options,
                )
                content = await self._server.send(request)
        except openai.APIStatusError as error:
            self._reached = True
            raise self._explain(error) from None
        except openai.APIConnectionError as error:
            problem = self._server.silence(error)
            if self._reached:
                raise OverloadError(problem) from None
            raise UnavailableError(f"The judge at {problem}. Check --judge-url.") from None
        self._reached = True
        try:
            return str(json.loads(content)["choices"][0]["message"]["content"])
        except (ValueError, LookupError, TypeError):
            problem = f"{self._server.url} sent something other than a chat completion"
            raise JudgeError(problem) from None

    def _explain(self, error: openai.APIStatusError) -> Exception:
        problem, status = self._server.refusal(error), status_of(error)
        if advice := _ADVICE.get(status) or _ADVICE.get(error.param):
            advice = advice.format(key=self._key_variable)
            return UnavailableError(f"The judge at {problem}. {advice}")
        return RefusedError(problem) if status in _REFUSALS else OverloadError(problem)


class LocalModel:
    """A `ChatModel` in this process, for schemas whose fields are bounded integers.

    It does not generate text, since small models seldom follow a format. Each field is the mean of
    eleven evenly spaced values, weighted by how likely the model is to reply with each.

    Args:
        load: Reads the weights. It is called at the first request.
        renderer: The model's.
        temperature: The temperature of those likelihoods. 0 is read as 1.
    """

    def __init__(
        self, load: Callable[[], Sampler], renderer: "Renderer", temperature: float = 0.0
    ) -> None:
        self._load = cache(load)
        self._renderer = renderer
        self._temperature = temperature or 1.0
        self._busy = asyncio.Lock()

    async def __call__(self, messages: Sequence[Message], schema: dict[str, Any]) -> str:
        async with self._busy:
            return json.dumps(await asyncio.to_thread(self._fill, messages, schema["properties"]))

    def _fill(self, messages: Sequence[Message], fields: dict[str, Any]) -> dict[str, int]:
        values = np.array(
            [np.linspace(f["minimum"], f["maximum"], 11, dtype=int) for f in fields.values()]
        )
        replies = [
            {"role": "assistant", "content": json.dumps({name: value})}
            for name, row in zip(fields, values.tolist(), strict=True)
            for value in row
        ]
        sampler, turns = self._load(), []
        for reply in replies:
            turns.append(turn := self._renderer.turns(Chat((*messages, reply)))[-1])
            if len(turn.prompt) + len(turn.tokens) > sampler.context_length:
                raise RefusedError(f"{len(turn.prompt)} tokens overflow the model's context")
        logprobs = sampler.logprobs(turns, temperature=self._temperature)
        likelihoods = np.reshape([sum(tokens) for tokens in logprobs], values.shape)
        weights = np.exp(likelihoods - likelihoods.max(axis=1, keepdims=True))
        means = np.average(values, axis=1, weights=weights)
        return {name: round(mean) for name, mean in zip(fields, means, strict=True)}
