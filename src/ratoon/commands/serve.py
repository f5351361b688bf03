"""`serve_model` and `serve_bridge`: a model, or the simulator, behind HTTP."""

import asyncio
import logging
import socket
import threading
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, closing, suppress
from dataclasses import replace
from typing import Any

from ratoon.commands.forget import retention
from ratoon.commands.settings import BridgeServerConfig
from ratoon.continual.canary import local_service, upstream_service
from ratoon.continual.takeover.serving import TakeOver
from ratoon.core.errors import describe
from ratoon.dashboard.app import dashboard
from ratoon.integrations.babylon.server import bridge_app
from ratoon.integrations.elizaos.gate import GateKind
from ratoon.serve.api import ApiSettings, api_app
from ratoon.serve.embeddings import LocalEmbeddings
from ratoon.serve.kinds import Responder, open_gate
from ratoon.serve.routing import Router
from ratoon.serve.settings import ServeConfig
from ratoon.services.bridge_messages import DEFAULT_PORT, TOKEN_VARIABLE
from ratoon.store.runs import locate_model
from ratoon.store.store import Store, open_store
from ratoon.web.server import Server, key_for_host, listen, url_of

logger = logging.getLogger(__name__)

KEY_VARIABLE = "RATOON_API_KEY"

GRACE_SECONDS = 30
"""How long the requests in hand have to finish, once the server is told to stop."""

_Refresh = Callable[[], Awaitable[None]]


def serve_model(
    *,
    listening: Callable[[str], None] = lambda _: None,
    until: threading.Event | None = None,
    **settings: Any,
) -> None:
    """Answer OpenAI clients, and keep their calls. If RATOON_API_KEY is set, they need it.

    Args:
        listening: Is given the URL, without ``/v1``, once it takes requests.
        until: It serves until this is set, or until Ctrl-C.
        **settings: Those of `ServeConfig`.

    Example:
        >>> ratoon.serve_model(model="HuggingFaceTB/SmolLM2-135M-Instruct", listening=print)
    """
    config = ServeConfig.read(settings)
    key = key_for_host(KEY_VARIABLE, config.host)
    config.check_consistent()
    with (
        listen(config.host, config.port) as listener,
        open_store(config) as store,
        retention(store, config.name, config.retention_days, config.runs),
        suppress(KeyboardInterrupt),
    ):
        asyncio.run(_serve(config, key, store, listener, listening, until))


async def _serve(
    config: ServeConfig,
    key: str,
    store: Store,
    listener: socket.socket,
    listening: Callable[[str], None],
    until: threading.Event | None,
) -> None:
    settings = ApiSettings(
        name=config.name,
        key=key,
        max_queue=config.max_queue,
        capture=config.capture,
        window_seconds=60 * config.window_minutes,
    )
    responders: list[Responder] = []
    open_service = upstream_service if config.upstream else local_service
    async with open_service(config, store) as service, AsyncExitStack() as stack:
        if config.capture and not store.version:
            store.migrate()  # so that a store which cannot be written to is known now
        if config.take_over:
            kinds = stack.enter_context(closing(TakeOver(config, store)))
            service = replace(service, refresh=kinds.refresh)
            responders.append(kinds)
        if refresh := service.refresh:
            await _attempt(refresh, service.router)
            polling = asyncio.create_task(_poll(refresh, service.router, config.poll_seconds))
            stack.callback(polling.cancel)
        if config.embedding_model:
            embed = LocalEmbeddings(locate_model(config.embedding_model), config.max_queue)
            service = replace(service, embed=embed)
        if config.gate:
            gate = open_gate(config, config.gate, GateKind(), store.corrections)
            responders.insert(0, await stack.enter_async_context(gate))
            service = replace(service, aliases=None)  # A stock agent asks for OpenAI's models.
        pages = dashboard(store, config.runs, config.name, service.router)
        app = api_app(settings, service, store.captures, pages, responders)
        listening(url_of(listener))
        await Server(app, GRACE_SECONDS, until).serve([listener])


async def _poll(refresh: _Refresh, router: Router, seconds: float) -> None:
    while True:
        await asyncio.sleep(seconds)
        await _attempt(refresh, router)


async def _attempt(refresh: _Refresh, router: Router) -> None:
    """Whatever goes wrong, the models that are loaded go on answering."""
    try:
        await refresh()
    except Exception as error:
        if (problem := describe(error)) != router.problem:
            logger.warning("%s The server goes on as it is.", problem)
        router.problem = problem
    else:
        router.problem = None


def serve_bridge(*, listening: Callable[[str], None] = lambda _: None, **settings: Any) -> None:
    """Serve the simulator until Ctrl-C. If SIMULATION_BRIDGE_TOKEN is set, clients need it.

    Args:
        listening: Is given the URL, once it takes requests.
        **settings: Those of `BridgeServerConfig`.

    Example:
        >>> ratoon.serve_bridge(difficulty="medium", listening=print)
    """
    config = BridgeServerConfig.read(settings)
    token = key_for_host(TOKEN_VARIABLE, config.host)
    app = bridge_app(config.difficulty, token, stopping=lambda: server.should_exit)
    server: Server = Server(app, grace_seconds=1)
    port = config.with_variable("port", "SIMULATION_BRIDGE_PORT", DEFAULT_PORT).port or 0
    with listen(config.host, port) as listener, suppress(KeyboardInterrupt):
        listening(url_of(listener))
        server.run([listener])
