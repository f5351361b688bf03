"""Time ``ratoon import`` against parsing the same files with ``json``.

    python -m benchmarks.importing sqlite --trajectories 10000
    python -m benchmarks.importing postgresql --trajectories 10000

The files are as Babylon's recorder writes them: one for each episode, indented, with the steps in a
string and their calls repeated beside them. The import is the whole command in a new process, from
its start to an empty database's last commit. PostgreSQL is a throwaway cluster with its default
settings. Everything lies in a temporary folder, which is removed.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from pathlib import Path

from tests.postgres import Cluster

STEPS = 20
AGENTS = 8
BEGINNING = datetime(2026, 1, 1, tzinfo=UTC)
SYSTEM = (
    "You are a trader in a prediction market game. Each tick you see your balance, the markets "
    'and the news.\nAnswer with one JSON object, such as {"action": "wait"}, and give your reason.'
)
WORDS = "price volume rumour launch vote rally risk hedge insider report merger delay odds".split()  # noqa: SIM905


def sentence(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(WORDS, k=words)).capitalize() + "."


def make_step(rng: random.Random, number: int) -> dict:
    balance, market = round(rng.uniform(500, 1500), 2), f"market-{rng.randrange(100)}"
    markets = "\n".join(
        f'- "{sentence(rng, 5)}" YES {rng.randrange(100)}, volume {rng.randrange(9999)}'
        for _ in range(4)
    )
    parameters = {"marketId": market, "side": "yes", "amount": rng.randrange(1, 100)}
    call = {
        "model": "qwen3-32b",
        "systemPrompt": SYSTEM,
        "userPrompt": f"Balance: ${balance}\nMarkets:\n{markets}\nNews: {sentence(rng, 20)}",
        "response": json.dumps({"action": "buy", **parameters, "reason": sentence(rng, 10)}),
        "temperature": 0.7,
        "maxTokens": 512,
        "latencyMs": round(rng.uniform(200, 900), 1),
        "purpose": "action",
    }
    return {
        "stepNumber": number,
        "timestamp": round(BEGINNING.timestamp() + 60 * number) * 1000,
        "environmentState": {
            "agentBalance": balance,
            "agentPnL": round(balance - 1000, 2),
            "openPositions": rng.randrange(5),
            "activeMarkets": 4,
        },
        "providerAccesses": [
            {"providerName": "markets", "data": {"marketId": market}, "purpose": "read prices"}
        ],
        "llmCalls": [call],
        "action": {
            "actionType": "BUY_SHARES",
            "parameters": parameters,
            "success": True,
            "result": {"pnl": round(rng.gauss(0, 10), 2), "positionId": f"p{rng.randrange(9999)}"},
        },
        "reward": round(rng.gauss(0, 0.1), 3),
    }


def make_template(rng: random.Random) -> str:
    """A file's text, with a few names left open so that writing many of them is quick."""
    steps = [make_step(rng, number) for number in range(STEPS)]
    outcome = {"episodeLength": STEPS, "finalStatus": "completed", "finalPnL": rng.gauss(0, 50)}
    reward = sum(step["reward"] for step in steps)
    trajectory = {
        "id": "@id",
        "trajectoryId": "@id",
        "agentId": "@agent",
        "archetype": "trader",
        "windowId": "@hour:00",
        "scenarioId": "@hour:00",
        "windowHours": 1,
        "startTime": "@hour:00:00.000Z",
        "endTime": "@hour:20:00.000Z",
        "durationMs": 1_200_000,
        "totalReward": reward,
        "isTrainingData": True,
        "isEvaluation": False,
        **outcome,
        "stepsJson": json.dumps(steps, separators=(",", ":")),
        "rewardComponentsJson": json.dumps({"environmentReward": reward}),
        "metricsJson": json.dumps(outcome),
        "metadataJson": json.dumps({"isTrainingData": True, "gameKnowledge": {}}),
    }
    calls = [{"stepNumber": s["stepNumber"], "callIndex": 0, **s["llmCalls"][0]} for s in steps]
    return json.dumps({"trajectory": trajectory, "llmCalls": calls}, indent=2)


def write_logs(folder: Path, count: int) -> None:
    rng = random.Random(0)
    templates = [make_template(rng).encode().partition(b'"stepsJson"') for _ in range(100)]
    folder.mkdir()
    for number in range(count):
        name, hour = f"{rng.getrandbits(128):032x}", BEGINNING + timedelta(hours=number // AGENTS)
        head, *rest = rng.choice(templates)
        text = head.decode().replace("@id", name).replace("@hour", f"{hour:%Y-%m-%dT%H}")
        text = text.replace("@agent", f"agent-{number % AGENTS}")
        (folder / f"{name}.json").write_bytes(b"".join([text.encode(), *rest]))


def warm_up(folder: Path, url: str) -> None:
    """Run once elsewhere, so that Python's bytecode is cached as it is after an installation."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.setdefault("PYTHONPYCACHEPREFIX", str(folder / "bytecode"))
    write_logs(folder / "few", 1)
    time_import(folder / "few", url, 1)


def time_parsing(folder: Path) -> float:
    """Beyond 10,000 files, the time is that of the first 10,000, scaled."""
    paths = sorted(folder.iterdir())
    sample = paths[:10_000]
    started = time.perf_counter()
    for path in sample:
        json.loads(json.loads(path.read_bytes())["trajectory"]["stepsJson"])
    return (time.perf_counter() - started) * len(paths) / len(sample)


def time_import(folder: Path, url: str, count: int) -> dict[str, float]:
    command = [sys.executable, "-m", "ratoon", "import", folder, "--database-url", url, "--json"]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        *_, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    if (imported := json.loads(output)["imported"]) != count:
        sys.exit(f"Only {imported} of {count} were imported.")
    return {
        "import_seconds": seconds,
        "import_cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_megabytes": usage.ru_maxrss * 1024 / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("database", choices=["sqlite", "postgresql"])
    parser.add_argument("--trajectories", type=int, default=10_000)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        logs = folder / "logs"
        spare, url = (f"sqlite:///{folder / name}" for name in ("spare.sqlite", "store.sqlite"))
        if arguments.database == "postgresql":
            cluster = stack.enter_context(Cluster())
            spare, url = cluster.new_database(), cluster.new_database()
        warm_up(folder, spare)
        write_logs(logs, arguments.trajectories)
        os.sync()
        figures = {
            "log_megabytes": sum(path.stat().st_size for path in logs.iterdir()) / 1e6,
            "parse_seconds": time_parsing(logs),
            **time_import(logs, url, arguments.trajectories),
        }
    figures["ratio"] = figures["import_seconds"] / figures["parse_seconds"]
    print(json.dumps(vars(arguments) | {name: round(n, 2) for name, n in figures.items()}))


if __name__ == "__main__":
    main()
