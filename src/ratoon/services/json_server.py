"""An HTTP client for JSON servers, with retries and limits on time and response size."""

import asyncio
import json
from collections.abc import Callable
from functools import cache
from typing import Any, ParamSpec, TypeVar

import httpx
from pydantic import BaseModel, ValidationError
from tenacity import (
    retry,
    retry_if_exception_type,
    stop_after_attempt,
    wait_exponential,
    wait_random,
)

from ratoon.core.errors import ServiceError
from ratoon.core.servers import quote, redact, token_advice, token_for
from ratoon.core.validation import first_fault

P = ParamSpec("P")
R = TypeVar("R")

ATTEMPTS = 3
PAUSE_SECONDS = 0.5

Answer = TypeVar("Answer", bound=BaseModel)

MAX_ANSWER_BYTES = 4_000_000
_CONNECT_ERRORS = (httpx.ConnectError, httpx.ConnectTimeout)

_tls = cache(httpx.create_ssl_context)


def patiently(passing: tuple[type[Exception], ...]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """A decorator that retries the ``passing`` errors, with exponential backoff and jitter."""
    return retry(
        retry=retry_if_exception_type(passing),
        stop=stop_after_attempt(ATTEMPTS),
        wait=wait_exponential(PAUSE_SECONDS) + wait_random(0, PAUSE_SECONDS),
        reraise=True,
    )


class StatusError(ServiceError):
    """The server is up, and answered with an error."""


class UnreachableError(ServiceError):
    """Nothing listens at the server's address."""


class _BusyError(StatusError):
    """A status of 429 or 5xx, which a retry may get past."""


class JsonServer:
    """A client of one server, which raises `ServiceError` for every failure.

    A POST with side effects is retried only if no connection was made. So each request opens a new
    connection: a reused one that the server had closed would look like a crash during the request.

    Args:
        name: What messages call it.
        url: Where its routes begin.
        token_variable: The environment variable that may hold its bearer token.
        timeout: Seconds for a request, with all its attempts and its whole answer.
        max_bytes: The longest answer.
    """

    def __init__(
        self,
        name: str,
        url: str,
        token_variable: str,
        timeout: float,
        max_bytes: int = MAX_ANSWER_BYTES,
    ) -> None:
        self._name = name
        self._url = url
        self._token_variable = token_variable
        self._token = token_for(token_variable, url)
        self._timeout = timeout
        self._max_bytes = max_bytes

    async def ask(
        self, kind: type[Answer], path: str, body: Any = None, *, repeatable: bool = False
    ) -> Answer:
        """GET a path, or POST a body to it. If ``repeatable``, a busy server is asked again."""
        content = await self.tell(path, body, repeatable=repeatable)
        try:
            return kind.model_validate_json(content)
        except ValidationError as error:
            said = self._quote(first_fault(error))
            raise self.error(f"answered {_method(body)} {path} with nonsense: {said}") from None

    async def tell(self, path: str, body: Any = None, *, repeatable: bool = False) -> bytes:
        """Like `ask`, for a route whose answer need not be JSON."""
        route = f"{_method(body)} {path}"
        passing = (httpx.TransportError,) if body is None else _CONNECT_ERRORS
        send = patiently((httpx.TransportError, _BusyError) if repeatable else passing)(self._send)
        try:
            async with asyncio.timeout(self._timeout):
                return await send(path, body)
        except TimeoutError:
            raise self.error(f"did not answer {route} within {self._timeout:g} s") from None
        except _CONNECT_ERRORS as error:
            problem = f"cannot be reached: {self._quote(error)}"
            raise UnreachableError(*self.error(problem).args) from None
        except httpx.TransportError as error:
            raise self.error(f"broke off {route}: {self._quote(error)}") from None

    def error(self, problem: str) -> ServiceError:
        """An error that names this server."""
        return ServiceError(f"{self._name} at {self._url} {problem}.")

    def redact(self, text: str) -> str:
        """Mask the token in a response, which may echo it."""
        return redact(text, self._token)

    def _quote(self, said: object) -> str:
        return repr(quote(said, self._token))

    async def _send(self, path: str, body: Any) -> bytes:
        method = _method(body)
        headers = {"Accept-Encoding": "identity", "Content-Type": "application/json"}
        if self._token:
            headers["Authorization"] = f"Bearer {self._token}"
        sent = (
            None if body is None else json.dumps(body, ensure_ascii=False).encode(errors="replace")
        )
        content = bytearray()
        async with (
            httpx.AsyncClient(verify=_tls(), timeout=None, trust_env=False) as client,
            client.stream(method, self._url + path, headers=headers, content=sent) as response,
        ):
            async for chunk in response.aiter_raw():
                content += chunk
                if len(content) > self._max_bytes:
                    raise self.error(
                        f"answered {method} {path} with over {self._max_bytes:,} bytes"
                    )
        if (status := response.status_code) == httpx.codes.OK:
            return bytes(content)
        said = self._quote(content.decode(errors="replace"))
        problem = f"answered {method} {path} with status {status}: {said}"
        if status == httpx.codes.UNAUTHORIZED:
            problem += f". {token_advice(self._token_variable, self._url)}"
        is_busy = response.is_server_error or status == httpx.codes.TOO_MANY_REQUESTS
        raise (_BusyError if is_busy else StatusError)(*self.error(problem).args)


def _method(body: Any) -> str:
    return "GET" if body is None else "POST"
