"""Asking a server for JSON, within bounds of time and size."""

import asyncio
import json
import os
import textwrap
from functools import cache
from typing import Any, TypeVar

import httpx
from pydantic import BaseModel, ValidationError
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, wait_incrementing

from ratoon.core.errors import ConfigError, ServiceError

Answer = TypeVar("Answer", bound=BaseModel)

ATTEMPTS = 3
PAUSE_SECONDS = 0.5
MAX_ANSWER_BYTES = 4_000_000

_NEVER_ARRIVED = (httpx.ConnectError, httpx.ConnectTimeout)

_tls = cache(httpx.create_ssl_context)


class StatusError(ServiceError):
    """The server is up, and answered with an error."""


class JsonServer:
    """A server, whose every failure is a `ServiceError`.

    A POST is sent again only if no connection was made. Each request therefore opens its own:
    on one that was kept, a server that had closed it would look like one that died at work.

    Args:
        name: What messages call it.
        url: Where its routes begin.
        token_variable: The environment variable that may hold its bearer token.
        timeout: Seconds for a request, with all its attempts and its whole answer.
    """

    def __init__(self, name: str, url: str, token_variable: str, timeout: float) -> None:
        self._name = name
        self._url = url
        self._token_variable = token_variable
        self._token = read_token(token_variable)
        self._timeout = timeout

    async def ask(self, kind: type[Answer], path: str, body: Any = None) -> Answer:
        """GET a path, or POST a body to it."""
        method = "GET" if body is None else "POST"
        route = f"{method} {path}"
        send = AsyncRetrying(
            retry=retry_if_exception_type(httpx.TransportError if body is None else _NEVER_ARRIVED),
            stop=stop_after_attempt(ATTEMPTS),
            wait=wait_incrementing(PAUSE_SECONDS, PAUSE_SECONDS),
            reraise=True,
        ).wraps(self._send)
        try:
            async with asyncio.timeout(self._timeout):
                status, content = await send(method, path, body)
        except TimeoutError:
            raise self.error(f"did not answer {route} within {self._timeout:g} s") from None
        except _NEVER_ARRIVED as error:
            raise self.error(f"cannot be reached: {self._quote(error)}") from None
        except httpx.TransportError as error:
            raise self.error(f"broke off {route}: {self._quote(error)}") from None
        if status != httpx.codes.OK:
            said = self._quote(content.decode(errors="replace"))
            problem = f"answered {route} with status {status}: {said}"
            if status == httpx.codes.UNAUTHORIZED:
                problem += f". Check {self._token_variable}"
            raise StatusError(*self.error(problem).args)
        try:
            return kind.model_validate_json(content)
        except ValidationError as error:
            said = self._quote(first_fault(error))
            raise self.error(f"answered {route} with nonsense: {said}") from None

    def error(self, problem: str) -> ServiceError:
        """Name this server as the cause of a problem."""
        return ServiceError(f"{self._name} at {self._url} {problem}.")

    def redact(self, text: str) -> str:
        """The server's own words, which may repeat the token."""
        return text.replace(self._token, "***") if self._token else text

    def _quote(self, said: object) -> str:
        return repr(textwrap.shorten(self.redact(str(said) or repr(said))[:1000], 300))

    async def _send(self, method: str, path: str, body: Any) -> tuple[int, bytes]:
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
                if len(content) > MAX_ANSWER_BYTES:
                    raise self.error(
                        f"answered {method} {path} with over {MAX_ANSWER_BYTES:,} bytes"
                    )
        return response.status_code, bytes(content)


def read_token(variable: str) -> str:
    """A bearer token from the environment, which is empty if there is none."""
    token = os.environ.get(variable, "").strip()
    if not all("!" <= character <= "~" for character in token):
        raise ConfigError(f"{variable} must be printable ASCII, with no spaces.")
    return token


def first_fault(error: ValidationError) -> str:
    """The field of a body that is wrong, and how."""
    fault = error.errors()[0]
    return f"{'.'.join(map(str, fault['loc'])) or 'the body'}: {fault['msg']}"
