"""`serve_dashboard`: the dashboard on its own, without a model."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fastapi import FastAPI
from fastapi.responses import RedirectResponse

from ratoon.commands.serve import KEY_VARIABLE
from ratoon.dashboard.app import dashboard
from ratoon.dashboard.settings import DashboardConfig
from ratoon.store.store import open_store
from ratoon.web.responses import error_response
from ratoon.web.server import Guard, Server, key_for_host, listen, url_of

GRACE_SECONDS = 5


def serve_dashboard(
    *,
    listening: Callable[[str], None] = lambda _: None,
    until: threading.Event | None = None,
    **settings: Any,
) -> None:
    """Serve the dashboard without loading a model. If RATOON_API_KEY is set, readers need it.

    Args:
        listening: Is given the URL, without ``/dashboard/``, once it takes requests.
        until: It serves until this is set, or until Ctrl-C.
        **settings: Those of `DashboardConfig`.

    Example:
        >>> ratoon.serve_dashboard(runs="runs", listening=print)
    """
    config = DashboardConfig.read(settings)
    key = key_for_host(KEY_VARIABLE, config.host)
    with (
        listen(config.host, config.port) as listener,
        open_store(config, must_exist=True) as store,
        suppress(KeyboardInterrupt),
    ):
        store.tables.exist()  # so that a store which needs migrating is known now
        app = FastAPI(openapi_url=None)
        app.get("/")(lambda: RedirectResponse("/dashboard/"))
        app.mount("/dashboard", dashboard(store, config.runs, config.name))
        app.add_middleware(Guard, key=key, refuse=error_response, is_page=lambda _: True)
        listening(url_of(listener))
        Server(app, GRACE_SECONDS, until).run([listener])
