"""Time the gate's decisions on the real runtimes' prompts, through `serve` and with capture on.

uv run python -m benchmarks.gate_latency RUN

RUN is a run of the task should-respond. `.ci/run` installs the runtimes. Each hears the lines of
some cases, and the prompts that it writes are then sent to a fresh server, each once.
"""

import argparse
import json
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory
from typing import Any

from ratoon.integrations.elizaos.prompts import read_room
from tests.eliza import VERSIONS, run_agent, stand_in
from tests.judges import endpoint
from tests.serve.support import captured
from tests.serving import serving

CASES = Path(__file__).with_name("independent_cases.jsonl")
AGENT = "Clover"


def lines_of(cases: int) -> Iterator[tuple[str, str, str]]:
    for number, line in enumerate(CASES.read_text().splitlines()[:cases]):
        case = json.loads(line)
        for speaker, text in case["lines"]:
            if speaker != case["agent"]:
                yield f"room {number}", speaker, text.replace(case["agent"], AGENT)


def measure(version: str, gate: Path, cases: int, folder: Path) -> None:
    store, lines = f"sqlite:///{folder}/store.sqlite", list(lines_of(cases))
    with endpoint(stand_in) as (url, _):
        settings: dict[str, Any] = {"upstream": url, "gate": gate, "database_url": store}
        with serving(**settings) as served:
            run_agent(version, f"{served.url}/v1", folder, lines, {"name": AGENT})
            answered = served.status()["kinds"][0]["answered"]
        calls = [trajectory.steps[0].calls[0] for trajectory in captured(store).values()]
        times, tokens = [], []
        with serving(**settings) as served:
            for messages in (call.messages for call in calls if read_room(call.messages)):
                began = time.perf_counter()
                answer = served.http.post("/v1/chat/completions", json={"messages": messages})
                times.append(1000 * (time.perf_counter() - began))
                tokens.append(answer.json()["usage"]["prompt_tokens"])
    print(
        f"{version}: the gate answered {answered} of {len(lines)} messages. "
        f"Median {median(times):.0f} ms for {median(tokens):.0f} tokens, "
        f"90th percentile {quantiles(times, n=10)[-1]:.0f} ms, slowest {max(times):.0f} ms."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gate", type=Path)
    parser.add_argument("--cases", type=int, default=20)
    arguments = parser.parse_args()
    for version in VERSIONS:
        with TemporaryDirectory() as folder:
            measure(version, arguments.gate, arguments.cases, Path(folder))


if __name__ == "__main__":
    main()
