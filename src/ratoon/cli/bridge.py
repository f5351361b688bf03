"""The ``bridge`` command."""

import json
from typing import Annotated

import ratoon
from ratoon.cli.running import Json, Settings, stated
from ratoon.workflows.settings.bridge import BridgeServerConfig


def bridge(
    *, as_json: Json = False, settings: Annotated[BridgeServerConfig | None, Settings] = None
) -> int:
    """Serve the simulated market behind Babylon's bridge protocol, until Ctrl-C.

    Example:
      ratoon bridge --difficulty medium --port 3001
    """

    def show(url: str) -> None:
        print(json.dumps({"url": url}) if as_json else f"The bridge is at {url}", flush=True)

    ratoon.serve_bridge(listening=show, **stated(settings))
    return 0
