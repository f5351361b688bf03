"""Responses and failures in the shape that OpenAI's clients read."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing

from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ratoon.core.errors import DataError, RatoonError, RunError, ServiceError
from ratoon.formats.chat_requests import Json
from ratoon.formats.json_text import to_json
from ratoon.store.database import ConflictError, NotFoundError, StoreError

logger = logging.getLogger(__name__)


class QueueFullError(RatoonError):
    """A server holds as many requests as it may."""


_STATUSES = {
    QueueFullError: 429,
    NotFoundError: 404,
    ConflictError: 409,
    ServiceError: 502,
    StoreError: 503,
    RunError: 503,
}
"""The HTTP status of each error. Subclasses come before their bases."""
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_CODES = {
    401: "invalid_api_key",
    404: "not_found",
    409: "conflict",
    413: "request_too_large",
    429: "queue_full",
}

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class ApiError(RatoonError):
    """A request is refused, or has failed, with this status."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers
        kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
        code = code or _CODES.get(status)
        self.body: Json = {
            "error": {"message": message, "type": kind, "param": param, "code": code}
        }


def explain(error: Exception) -> ApiError:
    """Any failure, as the client is told of it. One that is not the client's is also logged."""
    match error:
        case ApiError():
            return error
        case HTTPException():
            return ApiError(error.status_code, error.detail, headers=error.headers)
        case DataError():
            return ApiError(400, str(error), param=error.field or None)
    status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)
    if status >= 500:
        logger.warning("A request failed: %s: %s", type(error).__name__, error)
    message = str(error) if isinstance(error, RatoonError) else "The server failed. See its log."
    return ApiError(status, message, headers={"Retry-After": "1"} if status == 429 else None)


def error_response(error: Exception) -> Response:
    explained = explain(error)
    return json_response(explained.body, explained.status, explained.headers)


def json_response(
    body: Json, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """Unlike Starlette's `JSONResponse`, this can encode any text, even lone surrogates."""
    return Response(to_json(body), status, headers, "application/json")


class Answer(Response):
    """Sends a generator's first body as JSON or, with ``stream``, each as a server-sent event.

    An error before the first body sets the HTTP status. A later one is sent as the last event.
    With ``named``, each event is named by its ``type``, as those of the Responses API are.
    """

    def __init__(
        self, bodies: AsyncGenerator[Json, None], *, stream: bool, named: bool = False
    ) -> None:
        super().__init__()
        self._named = named
        self._bodies = bodies
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._bodies), asyncio.TaskGroup() as tasks:
            responding = tasks.create_task(self._respond(scope, receive, send))
            await _disconnection(receive)  # which is also reported once the response is whole
            responding.cancel()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            first = await anext(self._bodies)
        except Exception as error:
            return await error_response(error)(scope, receive, send)
        if not self._stream:
            await self._bodies.aclose()
            return await json_response(first)(scope, receive, send)

        async def write(text: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        await write(self._event(first))
        last = "" if self._named else "data: [DONE]\n\n"
        try:
            async for body in self._bodies:
                await write(self._event(body))
        except Exception as error:
            body = explain(error).body
            last = self._event(body["error"] | body | {"type": "error"} if self._named else body)
        return await write(last, more=False)

    def _event(self, body: Json) -> str:
        name = f"event: {''.join(str(body.get('type')).split())}\n" if self._named else ""
        return f"{name}data: {to_json(body)}\n\n"


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
