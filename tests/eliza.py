"""The real ElizaOS runtimes under bun, and a stand-in for the model that writes their replies."""

import json
import os
import subprocess
from pathlib import Path

from tests.tools import TOOLS, require

VERSIONS = ("stable", "next")
REPLY = "Glad to help."


def run_agent(version, url, folder, messages, character=None, database_url=None):
    """Whether the agent ``responded`` to each (room, speaker, text), and what it ``said``.

    ``url`` ends in /v1. With a PostgreSQL ``database_url``, "next" writes its trajectories there.
    """
    packages = TOOLS / f"eliza-{version}"
    require((bun := packages / "node_modules/.bin/bun").exists(), "ElizaOS")
    job = {
        "version": version,
        "packages": str(packages.resolve()),
        "character": character or {"name": "Eliza"},
        "messages": [dict(zip(("room", "speaker", "text"), m, strict=True)) for m in messages],
        "database_url": database_url,
        "results": str(folder / "results.json"),
    }
    (folder / "job.json").write_text(json.dumps(job))
    variables = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "OPENAI_BASE_URL": url,
        "OPENAI_API_KEY": "none",
        "OPENAI_EXPERIMENTAL_TELEMETRY": "false",
        "DO_NOT_TRACK": "1",
        "SENTRY_LOGGING": "false",
        "SECRET_SALT": "test",
        "LOG_LEVEL": "warn",
    }
    command = [bun, "--no-install", Path(__file__).with_name("eliza_agent.mjs"), "job.json"]
    ended = subprocess.run(
        command, cwd=folder, env=variables, capture_output=True, text=True, timeout=240
    )
    (folder / "agent.log").write_text(log := ended.stdout + ended.stderr)
    assert ended.returncode == 0, log[-4000:]
    return json.loads((folder / "results.json").read_text())


def stand_in(request):
    """Answers for `tests.judges.endpoint`, as an upstream that has no Responses API."""
    if "messages" in request:
        fields = {"thought": "They asked.", "actions": "REPLY", "text": REPLY, "simple": "true"}
        tags = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
        lines = "\n".join(f"{name}: {value}" for name, value in fields.items())
        is_xml = "<response>" in str(request["messages"])
        message = {
            "role": "assistant",
            "content": f"<response>{tags}</response>" if is_xml else lines,
        }
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        return 200, {"id": "x", "created": 1, "model": request["model"], "choices": [choice]}
    if "embedding" in request["model"]:
        vector = [0.01] * request.get("dimensions", 1536)
        return 200, {"data": [{"object": "embedding", "index": 0, "embedding": vector}]}
    return 404, {"error": {"message": "Not Found"}}
