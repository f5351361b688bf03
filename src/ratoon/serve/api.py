"""A model behind OpenAI's routes, with its calls captured and their rewards taken later."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from fastapi import FastAPI, Request, Response
from fastapi.responses import RedirectResponse
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from ratoon.core.errors import DataError, RatoonError
from ratoon.core.messages import with_reasoning
from ratoon.formats.chat_completions import Choice, completion_id, read_choices
from ratoon.formats.chat_requests import Json
from ratoon.formats.openai_responses import NoChatFormError, ResponseWriter, response_id, to_chat
from ratoon.serve.calls import CONFIDENCES, Call, read_reward, twin_of
from ratoon.serve.kinds import Responder
from ratoon.serve.routing import Contender, Service
from ratoon.serve.upstream import NotThereError, UpstreamModel
from ratoon.store.captures import Arm, Capture, Captures
from ratoon.store.database import ConflictError, NotFoundError
from ratoon.web.responses import Answer, ApiError, QueueFullError, error_response, json_response
from ratoon.web.server import Guard, read_json

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ApiSettings:
    name: str
    """The model's name, in the registry and in requests."""
    key: str
    max_queue: int
    capture: bool
    window_seconds: float


class _Answerer(NamedTuple):
    name: str
    arm: Arm | None
    contender: Contender


def api_app(
    settings: ApiSettings,
    service: Service,
    captures: Captures,
    dashboard: ASGIApp,
    responders: Sequence[Responder] = (),
) -> FastAPI:
    """An ASGI app, with the dashboard behind the same guard."""
    routes, app = _Routes(settings, service, captures, responders), FastAPI(openapi_url=None)
    app.post("/v1/chat/completions")(routes.chat)
    app.post("/v1/responses")(routes.responses)
    app.api_route("/v1/responses/{_:path}", methods=["GET", "POST", "DELETE"])(_no_responses_kept)
    app.post("/v1/embeddings")(routes.embeddings)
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
    def __init__(
        self,
        settings: ApiSettings,
        service: Service,
        captures: Captures,
        responders: Sequence[Responder],
    ) -> None:
        self._responders = responders
        self._settings = settings
        self._service = service
        self._captures = captures
        self._started = int(time.time())
        self._has_lacked_embeddings = self._refers_back = False

    async def chat(self, request: Request) -> Response:
        call = Call(await read_json(request))
        self._check_name(call.said.model)
        if (call.said.n or 1) > (most := self._settings.max_queue):
            raise DataError(f"must be at most {most}, the length of the queue", field="n")
        return Answer(self._chat(call), stream=bool(call.said.stream))

    async def responses(self, request: Request) -> Response:
        body = await read_json(request)
        self._check_name(body.get("model"))
        return Answer(self._respond(body), stream=body.get("stream") is True, named=True)

    async def embeddings(self, request: Request) -> Response:
        if not self._service.embed:
            message = (
                "This server has no embeddings. Start it with --embedding-model or --upstream."
            )
            if not self._has_lacked_embeddings:  # Some clients show only the status.
                logger.warning("%s", message)
            self._has_lacked_embeddings = True
            raise ApiError(404, message)
        return json_response(await self._service.embed(await read_json(request)))

    async def reward(self, request: Request) -> Response:
        given = read_reward(await read_json(request))
        reward = partial(self._captures.reward, given.reward, user=given.user or None)
        try:
            is_new = await asyncio.to_thread(reward, call=given.call, episode=given.episode)
        except NotFoundError as error:
            try:
                is_new = await asyncio.to_thread(reward, episode=twin_of(given.episode or ""))
            except NotFoundError:
                raise error from None
        return json_response(given.model_dump(exclude_unset=True) | {"new": is_new})

    async def models(self) -> Response:
        if self._service.listing:
            return json_response(await self._service.listing())
        return json_response({"object": "list", "data": [self._entry(self._settings.name)]})

    async def model(self, name: str) -> Response:
        self._check_name(name)
        return json_response(self._entry(name))

    async def status(self) -> Response:
        status = {"name": self._settings.name} | self._service.router.status()
        if self._responders:
            status["kinds"] = [kind for each in self._responders for kind in each.status()]
        return json_response(status)

    @asynccontextmanager
    async def _answerer(self, call: Call | None, offer: bool = True) -> AsyncIterator[_Answerer]:
        """A responder that has the answer, or else the model that the router chooses."""
        settings, router = self._settings, self._service.router
        for responder in self._responders if offer else ():
            if call and (ready := await responder.answer(call)):
                yield _Answerer(ready.name, None, Contender(ready, ready.version))
                return
        if router.in_flight >= settings.max_queue:
            raise QueueFullError(
                f"The server has {settings.max_queue} requests in hand. Try again shortly."
            )
        with router.route((call.user or call.labels["episode"]) if call else None) as chosen:
            yield _Answerer(settings.name, *chosen)

    async def _chat(self, call: Call) -> AsyncGenerator[Json, None]:
        async with (
            self._answerer(call) as by,
            aclosing(self._complete(call, by, completion_id())) as bodies,
        ):
            async for body in bodies:
                yield body

    async def _respond(self, body: Json) -> AsyncGenerator[Json, None]:
        """Pass a request on as it is, if an upstream takes it, and else answer its chat form."""
        call, obstacle = None, None
        try:
            call = Call(to_chat(body))
        except NoChatFormError as error:
            obstacle = error
        # Such a client would go on to ask the upstream about a response that was made here.
        self._refers_back |= bool(body.get("previous_response_id"))
        async with self._answerer(call, offer=not self._refers_back) as by:
            if isinstance(model := by.contender.model, UpstreamModel):
                try:
                    async with aclosing(self._pass_on(body, call, by, model)) as bodies:
                        async for passed in bodies:
                            if obstacle:
                                logger.warning(
                                    "A call is passed on, and not captured: %s", obstacle
                                )
                            obstacle = None
                            yield passed
                    return
                except NotThereError as error:
                    if obstacle:
                        message = (
                            f"{str(error).rstrip('.')}. Nor can it be asked as a chat. {obstacle}"
                        )
                        raise ApiError(400, message, param=obstacle.field) from None
            if call is None:
                raise obstacle or AssertionError
            async with aclosing(self._translate(body, call, by)) as bodies:
                async for translated in bodies:
                    yield translated

    async def _pass_on(
        self, body: Json, call: Call | None, by: _Answerer, model: UpstreamModel
    ) -> AsyncGenerator[Json, None]:
        """The response keeps the upstream's id, which a later request may refer to."""
        own_id = None
        async with aclosing(model.respond(body)) as answers:
            async for answer, choice in answers:
                response = answer.get("response", answer if not body.get("stream") else None)
                if call and isinstance(response, dict):
                    response["id"] = own_id = own_id or response_id(response.get("id"))
                    try:
                        await self._capture(call, by, response, [choice] if choice else [])
                    except ConflictError:  # A cache may repeat a response, id and all.
                        logger.warning("A call is not captured, since its id was seen: %s", own_id)
                yield answer

    async def _translate(self, body: Json, call: Call, by: _Answerer) -> AsyncGenerator[Json, None]:
        writer = ResponseWriter(body)
        async with aclosing(self._complete(call, by, response_id())) as parts:
            async for part in parts:
                for written in writer.events(part) if call.said.stream else [writer.whole(part)]:
                    yield written
        if call.said.stream:
            for event in writer.last_events():
                yield event

    async def _complete(self, call: Call, by: _Answerer, key: str) -> AsyncGenerator[Json, None]:
        """Yield the completion, holding back its final chunks until the call has been stored."""
        own_id = {"id": key}  # an upstream's ids need not be unique
        sent: list[Json] = []
        held: list[Json] = []
        if call.said.stream:
            async with aclosing(by.contender.model.stream(call.body)) as chunks:
                async for chunk in chunks:
                    if _is_final(chunk, after_an_end=bool(held)):
                        held.append(chunk | own_id)
                    else:
                        sent.append(chunk | own_id)
                        yield sent[-1]
        else:
            held.append(await by.contender.model.complete(call.body) | own_id)
        for body in () if isinstance(by.contender.model, UpstreamModel) else held:
            call.confidences |= body.pop(CONFIDENCES, {})
        await self._capture(
            call, by, held[0] | {"usage": held[-1].get("usage")}, read_choices([*sent, *held])
        )
        for body in held:
            yield body

    async def _capture(self, call: Call, by: _Answerer, head: Json, choices: list[Choice]) -> None:
        if choices and call.audit:
            await call.audit(choices[0])
        if choices and self._settings.capture and call.said.store is not False:
            if not isinstance(by.contender.model, UpstreamModel):
                choices = [*map(_as_written, choices)]
            captures = call.captures(head, choices, by.name, by.arm, by.contender.version)
            await asyncio.to_thread(self._keep, captures)

    def _keep(self, captures: list[Capture]) -> None:
        for capture in captures:
            self._captures.add(capture, self._settings.window_seconds)

    def _check_name(self, name: object) -> None:
        own, aliases = self._settings.name, self._service.aliases
        if aliases is not None and name not in (None, own, *aliases):
            message = f"There is no model {name!r:.200}. This server's is {own!r}."
            raise ApiError(404, message, code="model_not_found", param="model")

    def _entry(self, name: str) -> Json:
        return {"id": name, "object": "model", "created": self._started, "owned_by": "ratoon"}


def _as_written(choice: Choice) -> Choice:
    """A served model learns from its own reasoning, so that stays in the captured answer."""
    return replace(choice, content=with_reasoning(choice.reasoning, choice.content), reasoning="")


def _is_final(chunk: Json, after_an_end: bool) -> bool:
    """Whether a chunk ends a choice, or is one that follows them all, as the usage does."""
    choices = chunk["choices"]
    return any(choice.get("finish_reason") for choice in choices) if choices else after_an_end


async def _no_responses_kept() -> Response:
    raise ApiError(404, "This server only creates responses. It cannot fetch or change one.")


async def _explain(_: Request, error: Exception) -> Response:
    return error_response(error)
