"""A model behind OpenAI's routes, with its calls captured and their rewards taken later."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from fastapi import FastAPI, Request, Response
from fastapi.responses import RedirectResponse
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from ratoon.core.errors import DataError, RatoonError
from ratoon.formats.chat_completions import completion_id, read_choices
from ratoon.formats.chat_requests import Json
from ratoon.formats.json_text import is_too_deep, parse_json
from ratoon.serve.calls import Call, read_reward
from ratoon.serve.http import Guard, read_body
from ratoon.serve.responses import Answer, ApiError, error_response, json_response
from ratoon.serve.routing import Service
from ratoon.serve.scheduler import QueueFullError
from ratoon.store.captures import Capture, Captures

MAX_BODY_BYTES = 2_000_000
MAX_DEPTH = 64
"""Well short of the store's limit, since a capture lies some levels down in its record."""


@dataclass(frozen=True, kw_only=True)
class ApiSettings:
    name: str
    """The model's name, in the registry and in requests."""
    key: str
    max_queue: int
    capture: bool
    window_seconds: float


def api_app(
    settings: ApiSettings, service: Service, captures: Captures, dashboard: ASGIApp
) -> FastAPI:
    """An ASGI app, with the dashboard behind the same guard."""
    routes, app = _Routes(settings, service, captures), FastAPI(openapi_url=None)
    app.post("/v1/chat/completions")(routes.chat)
    app.post("/v1/rewards")(routes.reward)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.get("/v1/status")(routes.status)
    app.get("/health")(lambda: {"status": "ok"})
    app.get("/")(lambda: RedirectResponse("/dashboard/"))
    app.mount("/dashboard", dashboard)
    for kind in (HTTPException, RatoonError, Exception):
        app.exception_handler(kind)(_explain)
    app.add_middleware(
        Guard,
        key=settings.key,
        refuse=error_response,
        is_open=lambda path: path == "/health",
        is_page=lambda path: path == "/" or path.startswith("/dashboard"),
    )
    return app


class _Routes:
    def __init__(self, settings: ApiSettings, service: Service, captures: Captures) -> None:
        self._settings = settings
        self._service = service
        self._captures = captures
        self._started = int(time.time())

    async def chat(self, request: Request) -> Response:
        call = Call(await _read(request))
        self._check_name(call.said.model)
        if (call.said.n or 1) > (most := self._settings.max_queue):
            raise DataError(f"must be at most {most}, the length of the queue", field="n")
        return Answer(self._answer(call), stream=bool(call.said.stream))

    async def reward(self, request: Request) -> Response:
        given = read_reward(await _read(request))
        whose = {"call": given.call, "episode": given.episode, "user": given.user or None}
        is_new = await asyncio.to_thread(self._captures.reward, given.reward, **whose)
        return json_response(given.model_dump(exclude_unset=True) | {"new": is_new})

    async def models(self) -> Response:
        if self._service.listing:
            return json_response(await self._service.listing())
        return json_response({"object": "list", "data": [self._entry(self._settings.name)]})

    async def model(self, name: str) -> Response:
        self._check_name(name)
        return json_response(self._entry(name))

    async def status(self) -> Response:
        return json_response({"name": self._settings.name} | self._service.router.status())

    async def _answer(self, call: Call) -> AsyncGenerator[Json, None]:
        """Yield the response, holding back its final chunks until the call has been stored."""
        settings, router = self._settings, self._service.router
        if router.in_flight >= settings.max_queue:
            raise QueueFullError(
                f"The server has {settings.max_queue} requests in hand. Try again shortly."
            )
        own_id = {"id": completion_id()}  # an upstream's ids need not be unique
        sent: list[Json] = []
        held: list[Json] = []
        with router.route(call.user or call.labels["episode"]) as (arm, contender):
            if call.said.stream:
                async with aclosing(contender.model.stream(call.body)) as chunks:
                    async for chunk in chunks:
                        if _is_final(chunk, after_an_end=bool(held)):
                            held.append(chunk | own_id)
                        else:
                            sent.append(chunk | own_id)
                            yield sent[-1]
            else:
                held.append(await contender.model.complete(call.body) | own_id)
            if settings.capture and call.said.store is not False:
                choices = read_choices([*sent, *held])
                captures = call.captures(held[0], choices, settings.name, arm, contender.version)
                await asyncio.to_thread(self._keep, captures)
        for body in held:
            yield body

    def _keep(self, captures: list[Capture]) -> None:
        for capture in captures:
            self._captures.add(capture, self._settings.window_seconds)

    def _check_name(self, name: str | None) -> None:
        own, aliases = self._settings.name, self._service.aliases
        if aliases is not None and name not in (None, own, *aliases):
            message = f"There is no model {name!r:.200}. This server's is {own!r}."
            raise ApiError(404, message, code="model_not_found", param="model")

    def _entry(self, name: str) -> Json:
        return {"id": name, "object": "model", "created": self._started, "owned_by": "ratoon"}


def _is_final(chunk: Json, after_an_end: bool) -> bool:
    """Whether a chunk ends a choice, or is one that follows them all, as the usage does."""
    choices = chunk["choices"]
    return any(choice.get("finish_reason") for choice in choices) if choices else after_an_end


async def _read(request: Request) -> Json:
    # Against CSRF: a page can post forms or plain text anywhere, but JSON needs a CORS preflight.
    if request.headers.get("Content-Type", "").split(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "The Content-Type must be application/json.")
    content = await read_body(request, MAX_BODY_BYTES)
    try:
        body = parse_json(content.decode(), mend=True)
    except UnicodeDecodeError:
        raise DataError("The body must be UTF-8.") from None
    if not isinstance(body, dict):
        raise DataError("The body must be a JSON object.")
    if is_too_deep(body, MAX_DEPTH):
        raise DataError(f"The body is nested more than {MAX_DEPTH} levels deep.")
    return body


async def _explain(_: Request, error: Exception) -> Response:
    return error_response(error)
