"""Responses that are worked out only for as long as the client is there."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ratoon.formats.chat_requests import Json
from ratoon.formats.json_text import to_json
from ratoon.serve.api_errors import error_response, explain, json_response

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Answer(Response):
    """The one body that a generator gives or, with ``stream``, an event for each.

    A failure before the first body has its own status. A later one is the last event.
    """

    def __init__(self, bodies: AsyncGenerator[Json, None], *, stream: bool) -> None:
        super().__init__()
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

        async def event(data: str, more: bool = True) -> None:
            body = f"data: {data}\n\n".encode()
            await send({"type": "http.response.body", "body": body, "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        await event(to_json(first))
        last = "[DONE]"
        try:
            async for body in self._bodies:
                await event(to_json(body))
        except Exception as error:
            last = to_json(explain(error).body)
        return await event(last, more=False)


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
