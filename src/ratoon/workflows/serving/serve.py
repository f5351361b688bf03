"""Serving a model, or standing in front of another endpoint."""

import asyncio
import logging
import socket
import threading
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from typing import Any

from ratoon.core.errors import ConfigError, describe
from ratoon.core.servers import read_token
from ratoon.serve.api import ApiSettings, api_app
from ratoon.serve.guards import is_loopback
from ratoon.serve.listening import Server, listen, url_of
from ratoon.serve.routing import Router, Service
from ratoon.store import Store
from ratoon.workflows.serving.dashboard import dashboard
from ratoon.workflows.serving.upstream import upstream_service
from ratoon.workflows.settings.layers import flag, overlay, validate
from ratoon.workflows.settings.model import ModelConfig
from ratoon.workflows.settings.serve import ServeConfig
from ratoon.workflows.setup.store import open_store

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
        listening: Hears the URL, without ``/v1``, once it takes requests.
        until: It serves until this is set, or until Ctrl-C.
        **settings: Those of `ServeConfig`.

    Example:
        >>> ratoon.serve_model(model="HuggingFaceTB/SmolLM2-135M-Instruct", listening=print)
    """
    config, key = validate(ServeConfig, overlay(settings)), read_token(KEY_VARIABLE)
    _check(config, key)
    with (
        listen(config.host, config.port) as listener,
        open_store(config) as store,
        suppress(KeyboardInterrupt),
    ):
        asyncio.run(_serve(config, key, store, listener, listening, until))


def _check(config: ServeConfig, key: str) -> None:
    given = config.model_fields_set
    if not (key or is_loopback(config.host)):
        raise ConfigError(f"Others can reach --host {config.host}, so set {KEY_VARIABLE}.")
    local = given & ModelConfig.model_fields.keys() - {"model", "remote_timeout"}
    if config.upstream and local:
        raise ConfigError(f"{flag(min(local))} has no effect on a model at --upstream.")
    if not config.upstream and (idle := sorted(given & {*config.UNLISTED, "remote_timeout"})):
        logger.warning("No effect on a model that is served here: %s.", ", ".join(map(flag, idle)))
    if config.canary_model and not (config.upstream and config.model and config.capture):
        raise ConfigError(
            "--canary-model needs --upstream, a --model there to be judged against, and capture. "
            "To try an adapter on some users, run: ratoon promote ADAPTER --canary SHARE"
        )
    if config.canary_model and config.canary_model == config.model:
        raise ConfigError("--canary-model must differ from --model.")
    if "canary_share" in given and not config.canary_model:
        raise ConfigError("--canary-share is that of --canary-model, which is not given.")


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
    async with _service(config, store) as service, AsyncExitStack() as stack:
        if config.capture and not store.version:
            store.migrate()  # so that a store which cannot be written to is known now
        if refresh := service.refresh:
            await _attempt(refresh, service.router)
            polling = asyncio.create_task(_poll(refresh, service.router, config.poll_seconds))
            stack.callback(polling.cancel)
        pages = dashboard(store, config.runs, config.name, service.router)
        app = api_app(settings, service, store.captures, pages)
        listening(url_of(listener))
        await Server(app, GRACE_SECONDS, until).serve([listener])


def _service(config: ServeConfig, store: Store) -> AbstractAsyncContextManager[Service]:
    if config.upstream:
        return upstream_service(config, store)
    from ratoon.workflows.serving.local import local_service  # a proxy needs no torch

    return local_service(config, store)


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
