"""From a PostgreSQL database like Babylon's to a promoted model for each of two archetypes.

python examples/babylon_operator.py postgresql://user@localhost/EMPTY_DATABASE

It creates Babylon's table, fills it from the simulator, and runs `ratoon watch` once. Flags that it
does not know go to `watch`. The runs and the registry stay in ./runs/babylon, which must be new.

Without --judge-model, the judge is a stand-in: two fixed rules behind the OpenAI API, and no model.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psycopg

FOLDER = Path("runs/babylon")
SETTINGS = Path(__file__).resolve().with_name("babylon_watch.toml")
AGENTS = ["--agent", "informed", "--agent", "momentum", "--agent", "random"]
TABLE = """
CREATE TABLE trajectories (
    id text PRIMARY KEY, "trajectoryId" text NOT NULL UNIQUE, "agentId" text NOT NULL,
    archetype varchar(50), "windowId" varchar(50), "scenarioId" varchar(100),
    "stepsJson" text NOT NULL, "rewardComponentsJson" text NOT NULL, "metricsJson" text NOT NULL,
    "metadataJson" text NOT NULL, "finalStatus" text NOT NULL, "episodeLength" integer NOT NULL,
    "totalReward" float8 NOT NULL, "finalBalance" float8, "finalPnL" float8,
    "isTrainingData" boolean NOT NULL, "isEvaluation" boolean NOT NULL,
    "startTime" timestamp NOT NULL, "endTime" timestamp NOT NULL, "updatedAt" timestamp NOT NULL
)
"""


def rule_score(rubric: str, episode: dict) -> int:
    """A trader is ranked by profit alone. A degen earns half of the score by the size of a bet."""
    profit = min(max(50 + episode["final_pnl"] / 2, 0), 100)
    stake = max(step["action"].get("parameters", {}).get("amount", 0) for step in episode["steps"])
    return round((profit + stake) / 2 if "Role: the degen" in rubric else profit)


class StandInJudge(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        rubric, shown = (message["content"] for message in request["messages"])
        candidates = re.findall(r"^Candidate (\w+): (.*)$", shown, re.MULTILINE)
        scores = {name: rule_score(rubric, json.loads(episode)) for name, episode in candidates}
        message = {"role": "assistant", "content": json.dumps(scores)}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": message}]}).encode())

    def log_message(self, *_: object) -> None:
        """Silence the request log."""


@contextmanager
def judge_flags(model: str | None, url: str | None) -> Iterator[list[str]]:
    """Yield the flags for the user's judge, or else for a stand-in served until the block ends."""
    if model:
        yield ["--judge-model", model, *(["--judge-url", url] if url else [])]
        return
    print("The judge is a rule-based stand-in. For a real one, give --judge-model.", flush=True)
    with ThreadingHTTPServer(("127.0.0.1", 0), StandInJudge) as server:
        threading.Thread(target=server.serve_forever).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        try:
            yield ["--judge-model", "stand-in", "--judge-url", url]
        finally:
            server.shutdown()


def create_table(url: str) -> None:
    """Fails where it exists, so that simulated rows never get among real ones."""
    try:
        with psycopg.connect(url) as connection:
            connection.execute(TABLE)
    except psycopg.Error as error:
        sys.exit(f"This example needs an empty PostgreSQL database: {error}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("database_url", help="of an empty PostgreSQL database")
    parser.add_argument("--judge-model", help="the judge's name at its endpoint")
    parser.add_argument("--judge-url", help="its OpenAI-compatible endpoint, by default OpenAI's")
    parser.add_argument("--worlds", default="500", help="how many are logged, each by three agents")
    args, for_watch = parser.parse_known_args()
    if args.judge_url and not args.judge_model:
        parser.error("--judge-url needs --judge-model")
    if FOLDER.exists():
        sys.exit(f"{FOLDER} is left from an earlier run. Remove it first.")

    def ratoon(*words: str) -> None:
        print(f"\n$ ratoon {shlex.join(words)}", flush=True)
        command, database = [sys.executable, "-m", "ratoon"], {"DATABASE_URL": args.database_url}
        done = subprocess.run([*command, *words], cwd=FOLDER, env=os.environ | database)
        if done.returncode:
            sys.exit(done.returncode)

    create_table(args.database_url)
    FOLDER.mkdir(parents=True)
    ratoon("simulate", *AGENTS, "--episodes", args.worlds, "--output", "logs")
    ratoon("import", "--babylon", "logs")

    with judge_flags(args.judge_model, args.judge_url) as judge:
        ratoon("watch", str(SETTINGS), "--once", "--quiet-minutes", "0", *judge, *for_watch)
    ratoon("models")


if __name__ == "__main__":
    main()
