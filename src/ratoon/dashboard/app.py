"""The routes, and the headers that keep a page inert."""

import hashlib
from collections.abc import Callable, Mapping
from http import HTTPStatus
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from ratoon.core.errors import RatoonError
from ratoon.core.validation import first_fault
from ratoon.dashboard.calls import CallPages
from ratoon.dashboard.evidence import EvidencePages
from ratoon.dashboard.kinds import KindPages
from ratoon.dashboard.models import ModelPages
from ratoon.dashboard.pages import Page
from ratoon.dashboard.runs import RunPages
from ratoon.dashboard.windows import WindowPages
from ratoon.serve.routing import Router
from ratoon.store.database import NotFoundError
from ratoon.store.store import Store

POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)

_HEADERS = {
    "Content-Security-Policy": POLICY,
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}

_STATIC = files(__package__) / "static"
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
"""Any other file in static/, such as a licence, is plain text."""


def dashboard_app(views: Mapping[str, Callable[..., Page]]) -> FastAPI:
    """An app of pages, which may be mounted under any path.

    Args:
        views: By route, what finds a page's content. Its arguments come from the address.
    """
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    for route, view in views.items():
        app.get(route)(_showing(view))
    for name in sorted(each.name for each in _STATIC.iterdir() if each.is_file()):
        app.get(f"/{name}")(_sending(name))
    for kind in (RatoonError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _explain)
    return app


def _showing(view: Callable[..., Page]) -> Callable[..., Response]:
    def show(request: Request, page: Annotated[Page, Depends(view)]) -> Response:
        body = page.render(request.scope["root_path"])
        headers = _HEADERS | {"ETag": f'"{hashlib.blake2b(body, digest_size=16).hexdigest()}"'}
        if request.headers.get("If-None-Match") == headers["ETag"]:
            return Response(None, HTTPStatus.NOT_MODIFIED, headers)
        return Response(body, HTTPStatus.OK, headers, "text/html")

    return show


def _inert(view: Callable[..., Response]) -> Callable[..., Response]:
    def send(file: Annotated[Any, Depends(view)]) -> Any:
        file.headers.update(_HEADERS)
        return file

    return send


def _sending(name: str) -> Callable[[], Response]:
    content = (_STATIC / name).read_bytes()
    media_type = _MEDIA_TYPES.get(Path(name).suffix, "text/plain")
    return lambda: Response(content, HTTPStatus.OK, _HEADERS, media_type)


def _explain(request: Request, error: Exception) -> Response:
    status, headers = HTTPStatus.INTERNAL_SERVER_ERROR, _HEADERS
    match error:
        case NotFoundError():
            status, problem = HTTPStatus.NOT_FOUND, str(error)
        case RatoonError():
            problem = str(error)
        case RequestValidationError():
            status, problem = HTTPStatus.BAD_REQUEST, f"{first_fault(error)}."
        case HTTPException():
            status, headers = HTTPStatus(error.status_code), {**(error.headers or {}), **headers}
            problem = "The dashboard has no such page."
        case _:
            problem = "This page failed. The server's log says why."
    page = Page("error", title=status.phrase, problem=problem)
    return Response(page.render(request.scope["root_path"]), status, headers, "text/html")


def dashboard(store: Store, runs: Path, name: str, router: Router | None = None) -> FastAPI:
    """Pages without guards of their own.

    Args:
        store: It need not exist yet.
        runs: A folder, which need not exist either.
        name: That of the model which the server answers for.
        router: The server's, or None where no model is served.
    """
    training = RunPages(runs)
    views = training.routes() | ModelPages(store, training, name, router).routes()
    for pages in (WindowPages(store), KindPages(store, name), EvidencePages(store)):
        views |= pages.routes()
    calls = CallPages(store)
    app = dashboard_app(views | calls.routes())
    app.post("/call/correct")(calls.correct)
    app.post("/call/undo")(calls.undo)
    app.get("/corrections.jsonl")(_inert(calls.export))
    return app
