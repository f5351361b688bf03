"""Asking an OpenAI-compatible server, through OpenAI's own client."""

import json
import logging
import os
from collections.abc import Awaitable, Callable
from typing import Any

import openai
from tenacity import (
    AsyncRetrying,
    RetryCallState,
    retry_if_exception,
    stop_before_delay,
    wait_random_exponential,
)

from ratoon.core.servers import is_meant_for, quote

logger = logging.getLogger(__name__)

TIMEOUT = openai.Timeout(300, connect=10)
RETRIES = 2
"""How often OpenAI's client retries a lost connection, a rate limit or a server error."""
PATIENCE_SECONDS = 900
"""The longest that one request waits for a rate limit to pass."""

_backoff = wait_random_exponential(max=60)


class OpenAiServer:
    """A server that is sent ``key``, but no credentials that the environment holds for another."""

    def __init__(self, url: str, key: str) -> None:
        self.url = url
        self._key = key
        self._has_waited = False

    def client(self) -> openai.AsyncOpenAI:
        key = self._key or "none"
        headers: dict[str, Any] = {}
        if not is_meant_for("OPENAI_API_KEY", self.url):
            headers = dict.fromkeys(_account_headers(), openai.omit)
            headers["Authorization"] = f"Bearer {key}"
        return openai.AsyncOpenAI(
            base_url=self.url,
            api_key=key,
            default_headers=headers,
            timeout=TIMEOUT,
            max_retries=RETRIES,
            # A proxy could read the key of a request that is not encrypted.
            http_client=openai.DefaultAsyncHttpxClient(trust_env=self.url.startswith("https:")),
        )

    async def send(self, request: Callable[[], Awaitable[Any]]) -> bytes:
        """The body of a raw response, once any brief rate limit has passed."""
        attempts = AsyncRetrying(
            retry=retry_if_exception(_is_rate_limit),
            wait=_pause,
            stop=stop_before_delay(PATIENCE_SECONDS),
            before_sleep=self._announce_wait,
            reraise=True,
        )
        async for attempt in attempts:
            with attempt:
                response = await request()
        return bytes(response.content)

    async def weights(self, model: str) -> list[list[object]]:
        """What the server lists of a model's weights, if anything.

        A name alone does not tell them: llama.cpp accepts any name, and vLLM's is arbitrary.
        """
        try:
            async with self.client() as client:
                listing = await self.send(client.models.with_raw_response.list)
            cards = json.loads(listing)["data"]
            own = cards if len(cards) == 1 else [card for card in cards if card["id"] == model]
            return [[card.get(field) for field in ("id", "root", "meta")] for card in own]
        except (openai.APIError, ValueError, LookupError, TypeError, AttributeError):
            return []  # not every server has a list, and the first request shows any fault

    def refusal(self, error: openai.APIStatusError) -> str:
        """The server's error message, with the key masked."""
        said = error.body.get("message") if isinstance(error.body, dict) else error.body
        return f"{self.url} answered {error.status_code}: {quote(said, self._key)!r}"

    def silence(self, error: openai.APIConnectionError) -> str:
        return f"{self.url} does not answer ({error.message.rstrip('.').lower()})"

    def _announce_wait(self, _: RetryCallState) -> None:
        if not self._has_waited:
            logger.warning("%s limits the rate of requests, so they wait.", self.url)
        self._has_waited = True


def status_of(error: openai.APIStatusError) -> int:
    """The HTTP status, with a 429 that waiting cannot fix mapped to 402 (quota) or 413 (size)."""
    if "insufficient_quota" in (error.code, error.type):
        return 402
    is_too_large = error.status_code == 429 and "Request too large" in error.message
    return 413 if is_too_large else error.status_code


def _is_rate_limit(error: BaseException) -> bool:
    return isinstance(error, openai.APIStatusError) and status_of(error) == 429


def _pause(state: RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    assert isinstance(error, openai.APIStatusError)
    try:
        return float(error.response.headers["Retry-After"]) + _backoff(state)
    except (KeyError, ValueError):
        return _backoff(state)


def _account_headers() -> list[str]:
    """The headers that OpenAI's client fills from the environment, whatever server it calls."""
    custom = os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()
    names = [line.partition(":")[0].strip() for line in custom]
    return ["OpenAI-Organization", "OpenAI-Project", *names]
