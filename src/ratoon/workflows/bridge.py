"""Serving the simulator behind the bridge protocol."""

import logging
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from ipaddress import ip_address
from typing import Any

import uvicorn

from ratoon.core.errors import ConfigError, RunError
from ratoon.serve import bridge_app
from ratoon.services.bridge_messages import DEFAULT_PORT, TOKEN_VARIABLE
from ratoon.services.json_server import read_token
from ratoon.workflows.bridge_config import BridgeServerConfig
from ratoon.workflows.layers import overlay, validate

logger = logging.getLogger(__name__)


def serve_bridge(*, listening: Callable[[str], None] = lambda _: None, **settings: Any) -> None:
    """Serve the simulator until Ctrl-C. If SIMULATION_BRIDGE_TOKEN is set, clients need it.

    Args:
        listening: Hears the URL, once it takes requests.
        **settings: Those of `BridgeServerConfig`.

    Example:
        >>> ratoon.serve_bridge(difficulty="medium", listening=print)
    """
    config = validate(BridgeServerConfig, overlay(settings))
    token = read_token(TOKEN_VARIABLE)
    app = bridge_app(config.difficulty, token, stopping=lambda: server.should_exit)
    options = uvicorn.Config(app, log_level="warning", lifespan="off", timeout_graceful_shutdown=1)
    server: uvicorn.Server = uvicorn.Server(options)
    port = _default_port() if config.port is None else config.port
    with listen(config.host, port) as listener, suppress(KeyboardInterrupt):
        host, port = listener.getsockname()[:2]
        if not (token or ip_address(host).is_loopback):
            logger.warning("Whoever reaches %s can use this world. Set %s.", host, TOKEN_VARIABLE)
        listening(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
        server.run([listener])


def _default_port() -> int:
    text = os.environ.get("SIMULATION_BRIDGE_PORT", "").strip() or DEFAULT_PORT
    try:
        return validate(BridgeServerConfig, {"port": text}).port or 0
    except ConfigError:
        raise ConfigError(f"SIMULATION_BRIDGE_PORT must be a port number, not {text!r}.") from None


def listen(host: str, port: int) -> socket.socket:
    """A socket for uvicorn, opened here so that a failure is an error and port 0 can be told."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise RunError(f"Cannot listen on port {port} of {host}: {error.strerror}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer waits 40 ms
    return listener
