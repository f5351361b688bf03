"""Replay Banking77 through `serve --take-over` and `watch`, with a stand-in upstream.

    uv run benchmarks/takeover.py banking77 runs/takeover --mixed

The training file is replayed first, and the test file once `watch` has finished. Then the upstream
changes its answers. The folder keeps what was learned, so that a second run only tests.
"""

import argparse
import csv
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import httpx

import ratoon

EXTRACT = "Find the disputed amount. Reply as JSON, with reasoning, amount and currency."
REPLY = "You work at a bank's help desk. Write a friendly reply to the customer."
MONEY = {"EUR": ("€{}", "{} euros"), "USD": ("${}", "{} dollars"), "GBP": ("£{}", "{} pounds")}
SENTENCES = ("It was {}.", "I am missing {}.", "This is about {} on the 3rd.", "{} in 2 parts.")


class Call(NamedTuple):
    kind: str
    system: str
    text: str
    answer: str


def traffic(file: Path, mixed: int) -> list[Call]:
    """A call for each row's label, and ``mixed`` each for a made-up extraction and for a reply."""
    with file.open(newline="") as lines:
        rows = [(row["text"], row["category"]) for row in csv.DictReader(lines)]
    draw, labels = random.Random(file.name), ", ".join(sorted({label for _, label in rows}))
    system = f"Name the intent of the customer's message. Answer with one of: {labels}"
    calls = [Call("labels", system, text, label) for text, label in rows]
    for text, label in draw.sample(rows, mixed):
        amount, currency = draw.randrange(5, 1000), draw.choice([*MONEY])
        money = draw.choice(MONEY[currency]).format(amount)
        found = {"reasoning": f"The customer writes {money}.", "amount": amount}
        said = " ".join(draw.sample([text, draw.choice(SENTENCES).format(money)], 2))
        calls.append(Call("JSON", EXTRACT, said, json.dumps(found | {"currency": currency})))
        reply = f"Thank you for writing. We will look into {label.replace('_', ' ')} today."
        calls.append(Call("free text", REPLY, text, reply))
    draw.shuffle(calls)
    return calls


class Upstream(BaseHTTPRequestHandler):
    """Gives the answer that the client has left for it."""

    answer = ""

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        choice = {"message": {"role": "assistant", "content": self.answer}, "finish_reason": "stop"}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"model": "large", "choices": [choice]}).encode())

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def running(folder: Path) -> Iterator[httpx.Client]:
    """The upstream and the two commands."""
    upstream = ThreadingHTTPServer(("127.0.0.1", 0), Upstream)
    threading.Thread(target=upstream.serve_forever, daemon=True).start()
    command, url = [sys.executable, "-m", "ratoon"], f"http://127.0.0.1:{upstream.server_port}/v1"
    flags = ["--upstream", url, "--take-over", "0.95", "--port", "0", "--json"]
    serve = subprocess.Popen([*command, "serve", *flags], cwd=folder, stdout=subprocess.PIPE)
    watch = subprocess.Popen([*command, "watch"], cwd=folder)
    try:
        yield httpx.Client(base_url=json.loads(serve.stdout.readline())["url"], timeout=60)
    finally:
        for process in (serve, watch):
            process.terminate()
            process.wait()


def ask(client: httpx.Client, call: Call) -> tuple[bool, bool, float]:
    """Whether it was answered locally, whether it agrees, and the seconds that it took."""
    Upstream.answer, started = call.answer, time.perf_counter()
    messages = [{"role": "system", "content": call.system}, {"role": "user", "content": call.text}]
    reply = client.post("/v1/chat/completions", json={"model": "large", "messages": messages})
    seconds, body = time.perf_counter() - started, reply.raise_for_status().json()
    answers = [body["choices"][0]["message"]["content"], call.answer]
    if call.kind == "JSON":
        answers = [json.loads(answer) | {"reasoning": ""} for answer in answers]
    return body["model"] != "large", answers[0] == answers[1], seconds


def learn(folder: Path, calls: list[Call]) -> None:
    folder.mkdir(parents=True)
    with running(folder) as client:
        for call in calls:
            ask(client, call)
        started, store = time.monotonic(), f"sqlite:///{folder}/.ratoon/store.sqlite"
        while any(
            kind["state"] == "training" or "can train it now" in kind["reason"]
            for kind in ratoon.kinds(database_url=store).kinds
        ):
            time.sleep(60)
    print(f"Learning took {(time.monotonic() - started) / 60:.0f} minutes.")


def test(client: httpx.Client, calls: list[Call]) -> None:
    results = [(call.kind, *ask(client, call)) for call in calls]
    for name in sorted({call.kind for call in calls}):
        own = [result[1:] for result in results if result[0] == name]
        local = [(agrees, 1000 * seconds) for is_local, agrees, seconds in own if is_local]
        print(f"{name}: {len(local)} of {len(own)} calls answered locally", flush=True)
        if local:
            agreed, times = zip(*local, strict=True)
            print(
                f"  {statistics.fmean(agreed):.2%} agree. Median {statistics.median(times):.0f} ms,"
                f" slowest {max(times):.0f} ms, {sum(t >= 250 for t in times)} at 250 ms or more."
            )


def change_answers(client: httpx.Client, calls: list[Call]) -> None:
    for count, call in enumerate((call for call in calls if call.kind == "labels"), 1):
        ask(client, call._replace(answer=call.answer.upper()))
        if any(kind["state"] == "handed back" for kind in client.get("/v1/status").json()["kinds"]):
            print(f"With all answers changed, the kind is handed back after {count} calls.")
            return
    print("The kind was never handed back.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with train.csv and test.csv")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--mixed", action="store_true", help="add a JSON and a free-text kind")
    parser.add_argument("--no-test", action="store_true")
    given = parser.parse_args()
    if not given.folder.exists():
        learn(given.folder.resolve(), traffic(given.data / "train.csv", 1500 * given.mixed))
    if not given.no_test:
        calls = traffic(given.data / "test.csv", 400 * given.mixed)
        with (
            tempfile.TemporaryDirectory() as scratch,
            running(shutil.copytree(given.folder, Path(scratch, "copy"))) as client,
        ):
            test(client, calls)
            print(json.dumps(client.get("/v1/status").json()["kinds"]))
            change_answers(client, calls)


if __name__ == "__main__":
    main()
