"""The routes that Atropos environments expect of a vLLM server."""

import asyncio
import queue
from collections.abc import Callable

from fastapi import FastAPI, Request, Response
from pydantic import ValidationError
from starlette.types import ASGIApp

from ratoon.core.errors import DataError
from ratoon.core.faults import first_fault
from ratoon.formats.atropos import Generate, Generated
from ratoon.rollout.generations import Generations
from ratoon.serve.api_errors import ApiError, error_response
from ratoon.serve.guards import Guard, read_body

MAX_BODY_BYTES = 2_000_000


def generate_app(generations: Generations, is_over: Callable[[], bool]) -> ASGIApp:
    """For loopback only. A request waits until the trainer next wants data, or ``is_over``."""
    app = FastAPI(openapi_url=None)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.post("/generate")
    async def generate(request: Request) -> Response:
        try:
            asked = Generate.model_validate_json(await read_body(request, MAX_BODY_BYTES))
            answers = asyncio.wrap_future(generations.submit(asked))
        except ValidationError as error:
            return error_response(first_fault(error))
        except DataError as error:
            return error_response(error)
        except queue.Full:
            return error_response(ApiError(429, "Too many requests are waiting."))
        while not (await asyncio.wait([answers], timeout=0.5))[0]:
            if is_over() or await request.is_disconnected():
                answers.cancel()
                return error_response(ApiError(503, "The run has ended."))
        body = Generated.of(answers.result()).model_dump_json()
        return Response(body, media_type="application/json")

    return Guard(app, "", error_response)
