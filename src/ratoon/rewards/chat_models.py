"""Models for a judge: behind an OpenAI-compatible endpoint, or in this process."""

import asyncio
import json
import logging
import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import urlsplit

import numpy as np
import openai

from ratoon.core.backend import Sampler
from ratoon.core.chats import Chat, Message
from ratoon.core.errors import ConfigError, ModelError
from ratoon.core.servers import quote, read_address, read_token
from ratoon.rewards.judge import JudgeError, RefusedError

if TYPE_CHECKING:
    from ratoon.tokens import Renderer

logger = logging.getLogger(__name__)

OPENAI_URL = "https://api.openai.com/v1"
TIMEOUT = openai.Timeout(300, connect=10)
RETRIES = 2
"""The client's own, with backoff: after a lost connection, a rate limit or a server's error."""

_REFUSALS = (400, 413, 422)
_ADVICE = {
    401: "Check OPENAI_API_KEY.",
    402: "Check the account of OPENAI_API_KEY.",
    403: "Check OPENAI_API_KEY and --judge-model.",
    404: "Check --judge-model, and --judge-url, which usually ends in /v1.",
    405: "Check --judge-url, which usually ends in /v1.",
    "model": "Check --judge-model.",
    "temperature": "Check --judge-temperature.",
}
"""By the status, or the parameter at fault, of the errors that every request would meet."""


class OverloadError(JudgeError):
    """The server failed, perhaps because it had too much to do at once."""


class EndpointModel:
    """A `ChatModel` at an OpenAI-compatible endpoint. The key is OPENAI_API_KEY, if it needs one.

    Args:
        name: The model's name there.
        url: By default OPENAI_BASE_URL, or else OpenAI's.
        temperature: That of its replies.
    """

    def __init__(self, name: str, url: str | None = None, temperature: float = 0.0) -> None:
        self._name = name
        address = read_address(
            url or os.environ.get("OPENAI_BASE_URL") or OPENAI_URL,
            "--judge-url" if url else "OPENAI_BASE_URL",
            'http://localhost:8080/v1, or "local"' if url else "http://localhost:8080/v1",
            "OPENAI_API_KEY",
        )
        self._url = address.url
        self._temperature = temperature
        self._key = read_token("OPENAI_API_KEY")
        self._takes_schema = True
        self._reached = False
        self._overloaded = False
        self._alone = asyncio.Lock()
        self._together: set[asyncio.Task[str]] = set()
        if address.host == urlsplit(OPENAI_URL).hostname and not self._key:
            raise ConfigError(
                "The judge at OpenAI needs OPENAI_API_KEY in the environment. "
                "For another server, or a model on this machine, give --judge-url."
            )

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
            async with openai.AsyncOpenAI(
                base_url=self._url,
                api_key=self._key or "none",
                timeout=TIMEOUT,
                max_retries=RETRIES,
            ) as client:
                response = await client.chat.completions.with_raw_response.create(
                    model=self._name,
                    messages=cast(Any, messages),
                    temperature=self._temperature,
                    **options,
                )
        except openai.APIStatusError as error:
            self._reached = True
            raise self._explain(error) from None
        except openai.APIConnectionError as error:
            problem = silence(error, self._url)
            if self._reached:
                raise OverloadError(problem) from None
            raise ModelError(f"The judge at {problem}. Check --judge-url.") from None
        self._reached = True
        try:
            return str(json.loads(response.content)["choices"][0]["message"]["content"])
        except (ValueError, LookupError, TypeError):
            raise JudgeError(f"{self._url} sent something other than a chat completion") from None

    def _explain(self, error: openai.APIStatusError) -> Exception:
        problem = refusal(error, self._url, self._key)
        if advice := _ADVICE.get(error.status_code) or _ADVICE.get(error.param):
            return ModelError(f"The judge at {problem}. {advice}")
        return RefusedError(problem) if error.status_code in _REFUSALS else OverloadError(problem)


def refusal(error: openai.APIStatusError, url: str, key: str) -> str:
    """An endpoint's error in its own words, less the key."""
    said = error.body.get("message") if isinstance(error.body, dict) else error.body
    return f"{url} answered {error.status_code}: {quote(said, key)!r}"


def silence(error: openai.APIConnectionError, url: str) -> str:
    return f"{url} does not answer ({error.message.rstrip('.').lower()})"


class LocalModel:
    """A `ChatModel` in this process, for schemas whose fields are bounded integers.

    It writes nothing freely, since small models seldom keep to a form. A field is the mean of
    eleven evenly spaced values, each weighted by how likely the model is to reply with it.

    Args:
        load: Reads the weights. It is called at the first request.
        renderer: The model's.
        temperature: That of the weighting, where 0 stands for 1.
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
