"""The ``serve`` command."""

import json
from typing import Annotated

from ratoon.cli.running import Json, Settings, Stop, stated
from ratoon.workflows.settings.serve import ServeConfig


def serve(
    *,
    as_json: Json = False,
    stop: Stop = None,
    settings: Annotated[ServeConfig | None, Settings] = None,
) -> int:
    """Answer OpenAI clients with the registry's live model and keep their calls, until Ctrl-C.

    Example: `ratoon serve --model HuggingFaceTB/SmolLM2-135M-Instruct --port 8000`

    In front of another endpoint: `ratoon serve --upstream http://localhost:8080/v1`
    """
    from ratoon.workflows.serving.serve import serve_model

    def show(url: str) -> None:
        words = f"The endpoint is at {url}/v1, and the dashboard at {url}/dashboard/"
        print(json.dumps({"url": url}) if as_json else words, flush=True)

    given = stated(settings)
    given["stop"] = stop
    serve_model(listening=show, **given)
    return 0
