"""Putting an app on a port, and deciding who may use it and how much they may send."""

import base64
import secrets
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

import uvicorn
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ratoon.core.errors import ConfigError, DataError, RunError
from ratoon.core.servers import read_token
from ratoon.formats.chat_requests import Json
from ratoon.formats.json_text import is_too_deep, parse_json

_CHALLENGES = {"bearer": "Bearer", "basic": 'Basic realm="Ratoon", charset="UTF-8"'}

MAX_BODY_BYTES = 2_000_000
MAX_DEPTH = 64
"""Well short of the store's limit, since a capture lies some levels down in its record."""

KEEP_ALIVE_SECONDS = 75
"""Longer than clients keep a connection, so that none is closed just as it is used again."""


class Guard:
    """Middleware that turns away other sites' pages and, if there is a key, whoever lacks it.

    Args:
        app: What it guards.
        key: The bearer token. It is empty if there is none.
        refuse: Puts a refusal in the app's own terms.
        is_open: Whether a path needs no key.
        is_page: Whether a path is for a browser, which gives the key as a password.
    """

    def __init__(
        self,
        app: ASGIApp,
        key: str,
        refuse: Callable[[HTTPException], Response],
        is_open: Callable[[str], bool] = lambda _: False,
        is_page: Callable[[str], bool] = lambda _: False,
    ) -> None:
        self._app = app
        self._key = key
        self._refuse = refuse
        self._is_open = is_open
        self._is_page = is_page

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            try:
                self._check(HTTPConnection(scope))
            except HTTPException as refusal:
                app = self._refuse(refusal)
        await app(scope, receive, send)

    def _check(self, request: HTTPConnection) -> None:
        path = request.scope["path"]
        is_read = request.scope["method"] in ("GET", "HEAD")
        # A browser names the origin of every write, and the next check refuses all but our own.
        is_page = self._is_page(path) and (is_read or "Origin" in request.headers)
        if _is_from_another_site(request, is_page and is_read):
            raise HTTPException(403, "A page of another site may not use this server.")
        if not self._key:
            _check_host(request)
        elif not self._is_open(path):
            _check_key(request, self._key, is_page)


def is_loopback(host: str) -> bool:
    """Whether a name or an address is sure to mean this machine."""
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host.lower() == "localhost"


async def read_body(request: Request, limit: int) -> bytes:
    """A body of at most ``limit`` bytes."""
    too_large = HTTPException(413, f"A body may have {limit:,} bytes.")
    if int(request.headers.get("Content-Length", 0)) > limit:
        raise too_large
    content = bytearray()
    try:
        async for chunk in request.stream():
            content += chunk
            if len(content) > limit:
                raise too_large
    except ClientDisconnect:
        raise HTTPException(400, "The body broke off.") from None
    return bytes(content)


async def read_json(request: Request) -> Json:
    """A body that is a JSON object."""
    # Against CSRF: a page can post forms or plain text anywhere, but JSON needs a CORS preflight.
    if request.headers.get("Content-Type", "").split(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "The Content-Type must be application/json.")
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


def _is_from_another_site(request: HTTPConnection, is_page: bool) -> bool:
    """Detect a cross-site request by headers that pages cannot forge. Links to pages may pass."""
    headers = request.headers
    if "Origin" in headers and headers["Origin"].partition("://")[2] != headers.get("Host"):
        return True
    is_link = is_page and headers.get("Sec-Fetch-Dest") == "document"
    return headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin") and not is_link


def _check_host(request: HTTPConnection) -> None:
    """Check the Host header against DNS rebinding, where a site points its name at 127.0.0.1."""
    address, _ = request.scope.get("server") or ("", 0)
    with suppress(ValueError):
        named = urlsplit(f"//{request.headers.get('Host', '')}").hostname or ""
        if is_loopback(named) or not is_loopback(address):
            return
    raise HTTPException(403, "Without a key, this server answers only as localhost or 127.0.0.1.")


def _check_key(request: HTTPConnection, key: str, is_page: bool) -> None:
    """Check the key. Basic auth is only for our own pages, as browsers resend it automatically."""
    scheme, _, text = request.headers.get("Authorization", "").partition(" ")
    offered = b""
    if scheme.lower() == "bearer":
        offered = text.strip().encode()
    elif scheme.lower() == "basic" and is_page:
        with suppress(ValueError):
            offered = base64.b64decode(text).partition(b":")[2]
    if not secrets.compare_digest(offered, key.encode()):
        needed = "The key is needed as the password." if is_page else "A bearer token is needed."
        challenge = _CHALLENGES["basic" if is_page else "bearer"]
        raise HTTPException(401, needed, {"WWW-Authenticate": challenge})


class Server(uvicorn.Server):
    """Runs until a signal comes or ``until`` is set, and then lets requests finish for a while."""

    def __init__(
        self, app: ASGIApp, grace_seconds: int, until: threading.Event | None = None
    ) -> None:
        options = uvicorn.Config(
            app,
            log_config=None,  # its own handlers would print a traceback's text as it is
            log_level="warning",
            lifespan="off",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=grace_seconds,
        )
        super().__init__(options)
        self._until = until or threading.Event()

    async def on_tick(self, counter: int) -> bool:
        self.should_exit |= self._until.is_set()
        return await super().on_tick(counter)


def listen(host: str, port: int) -> socket.socket:
    """Open uvicorn's socket here, to report a failure and to learn which port 0 stands for."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise RunError(f"Cannot listen on port {port} of {host}: {error.strerror}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer waits 40 ms
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def key_for_host(variable: str, host: str) -> str:
    """The key that clients must send. Only a server on loopback may go without one."""
    if not ((key := read_token(variable)) or is_loopback(host)):
        raise ConfigError(f"Others can reach --host {host}, so set {variable}.")
    return key
