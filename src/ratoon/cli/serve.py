"""The ``serve`` command."""

import json
from typing import Annotated

import ratoon
from ratoon.cli.running import Json, Settings, stated
from ratoon.workflows.settings.serve import ServeConfig


def serve(
    *,
    as_json: Json = False,
    settings: Annotated[ServeConfig | None, Settings] = None,
) -> int:
    """Answer OpenAI clients with the registry's live model and keep their calls, until Ctrl-C.

    Examples:
      ratoon serve --model HuggingFaceTB/SmolLM2-135M-Instruct --port 8000
      ratoon serve --adapter runs/first
      ratoon serve --upstream http://localhost:8080/v1
    """

    def show(url: str) -> None:
        words = f"The endpoint is at {url}/v1, and the dashboard at {url}/dashboard/"
        print(json.dumps({"url": url}) if as_json else words, flush=True)

    ratoon.serve_model(listening=show, **stated(settings))
    return 0
