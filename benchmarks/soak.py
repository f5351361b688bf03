"""Run `serve` and `watch` together under steady traffic, and follow their resident memory.

uv run python -m benchmarks.soak

A tiny model with random weights picks one of four numbers. The number that is rewarded changes with
each promotion, so there is always something to learn and a version to swap.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import httpx
import psutil

from ratoon.store.store import Store

CHOICES = {"enum": [1, 2, 3, 4]}
SAMPLE_SECONDS = 10
PARTS = 6
MAKE_MODEL = "import sys; from tests.models import make_model; make_model(sys.argv[1], 'llama')"


def rewarded_file() -> Path:
    """Tells the watcher's test which number is rewarded now."""
    return Path(os.environ["SOAK_FOLDER"], "rewarded")


async def eval_set(problem, policy):
    reply = await policy([{"role": "user", "content": f"Q{problem.seed % 1000}"}], schema=CHOICES)
    return float(reply.text == rewarded_file().read_text())


@contextmanager
def command(*words: object) -> Iterator[psutil.Popen]:
    with psutil.Popen([sys.executable, "-m", "ratoon", *map(str, words)], stdout=2) as process:
        try:
            yield process
        finally:
            process.terminate()


def wait_for(server: psutil.Popen, http: httpx.Client) -> None:
    while server.poll() is None:
        try:
            http.get("/health").raise_for_status()
            return
        except httpx.HTTPError:
            time.sleep(0.5)
    sys.exit("The server did not start.")


def ask(http: httpx.Client, number: int) -> None:
    """Make one call and reward it. Every other call is streamed."""
    body = {
        "model": "default",
        "messages": [{"role": "user", "content": f"Q{number}"}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": CHOICES}},
        "temperature": 2,
        "stream": number % 2 == 0,
    }
    response = http.post("/v1/chat/completions", json=body).raise_for_status()
    if body["stream"]:
        chunks = [json.loads(line[6:]) for line in response.iter_lines() if "data: {" in line]
        answer = chunks[0]
        text = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
    else:
        answer = response.json()
        text = answer["choices"][0]["message"]["content"]

    rewarded = str(int(answer["system_fingerprint"][1:]) % 4 + 1)
    staged = rewarded_file().with_suffix(".new")
    staged.write_text(rewarded)
    staged.replace(rewarded_file())
    reward = {"completion_id": answer["id"], "reward": float(text == rewarded)}
    http.post("/v1/rewards", json=reward).raise_for_status()


def traffic(
    http: httpx.Client, processes: dict[str, psutil.Popen], seconds: float, rate: float
) -> tuple[int, list[dict[str, float]]]:
    """Return the number of calls, and the samples of memory in MB."""
    start, calls, samples = time.monotonic(), 0, []
    while (elapsed := time.monotonic() - start) < seconds:
        ask(http, calls)
        calls += 1
        if elapsed >= len(samples) * SAMPLE_SECONDS:
            for page in ("/v1/status", "/dashboard/"):
                http.get(page, follow_redirects=True).raise_for_status()
            if ended := [name for name, process in processes.items() if process.poll() is not None]:
                sys.exit(f"{ended[0]} has ended.")
            samples.append({name: one.memory_info().rss / 1e6 for name, one in processes.items()})
            print(json.dumps({"seconds": round(elapsed), **samples[-1]}), file=sys.stderr)
        time.sleep(max(0, start + calls / rate - time.monotonic()))
    return calls, samples


def main() -> None:
    parser = argparse.ArgumentParser(description="Follow the memory of `serve` and `watch`.")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--rate", type=float, default=1.5, help="calls a second")
    args = parser.parse_args()

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SOAK_FOLDER"] = folder
        model, runs, url = f"{folder}/model", f"{folder}/runs", f"sqlite:///{folder}/store.sqlite"
        subprocess.run([sys.executable, "-c", MAKE_MODEL, model], check=True)
        both = ["--model", model, "--database-url", url, "--precision", "float32"]
        rounds = (
            "--min-trajectories 80 --quiet-minutes 0 --poll-seconds 5 --steps 8 --lr 0.01 "
            "--max-tokens 2 --eval-size 40 --eval-temperature 1 --reward-range 0 1"
        )
        serve = ["--port", port, "--runs", runs, "--window-minutes", 0.25]
        watch = ["--output", runs, "--task", f"{__file__}:eval_set", *rounds.split()]
        with (
            command("serve", *both, *serve) as server,
            command("watch", *both, *watch) as watcher,
            httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as http,
        ):
            wait_for(server, http)
            processes = {"serve": server, "watch": watcher}
            calls, samples = traffic(http, processes, args.minutes * 60, args.rate)
        with Store(url) as store:
            states = Counter(done.state for done in store.ledger.rounds("default"))

    size = max(1, len(samples) // PARTS)
    parts = [samples[start : start + size] for start in range(0, len(samples) - size + 1, size)]
    memory = {
        name: [round(median(sample[name] for sample in part), 1) for part in parts]
        for name in processes
    }
    print(json.dumps({"calls": calls, "rounds": states, "median_mb_by_sixth": memory}))


if __name__ == "__main__":
    main()
