"""Runs and stores for the dashboard to show, written by the code that writes real ones."""

import html
import re
import threading
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from datetime import timedelta
from types import SimpleNamespace

import httpx
from fastapi import FastAPI
from fastapi.testclient import TestClient

import ratoon
from ratoon.backends.settings import ModelConfig
from ratoon.core.episodes import Episode, Group, Outcome, Problem, Turn
from ratoon.dashboard.app import dashboard
from ratoon.evaluation.compare_result import CompareResult, Latency, SideResult
from ratoon.evaluation.comparison import Match
from ratoon.evaluation.results import Evaluation, Trial
from ratoon.evaluation.suites import SavedSuite, add_run
from ratoon.serve.routing import Contender, Lineup, Router
from ratoon.store.captures import Capture
from ratoon.store.runs import RunFolder
from ratoon.store.store import Store
from ratoon.training.journal import Journal
from ratoon.training.settings import TrainConfig
from tests.store.samples import NOON

MARKUP = (
    '"></pre></title></svg><img src=/planted onerror=alert(1)><script>alert(2)</script>'
    "<meta http-equiv=refresh content=0;url=/planted>{{ 7 * 7 }}"
)


def begin_run(path, model="tiny", steps=4):
    """The journal of a run that has made no step."""
    path.mkdir(parents=True)
    config = TrainConfig(task="chat", method="grpo", model=model, grpo_steps=steps)
    RunFolder(path).describe("id", "problems", config.to_toml())
    return Journal(path, 0)


def make_step(journal, score, *groups, **metrics):
    line = {"step": len(journal.lines) + 1, "stage": "grpo", "avg_score": score}
    journal.record(line | metrics, groups)


def episode(reply, reward, prompt="Which crop?", error=None, **parts):
    answer = reply if isinstance(reply, dict) else {"role": "assistant", "content": reply}
    messages = ({"role": "user", "content": prompt}, answer)
    return Episode((Turn((1,), (2,), (-1.0,)),), messages, Outcome(reward, parts), error)


def group(*episodes, problem="crop"):
    return Group(Problem(problem), episodes)


def evaluation(score, level="easy", error=None):
    """Two hundred problems at about this score, and with an ``error`` one that failed."""
    trials = [
        Trial(f"p{n}", score * (1 + (n % 3 - 1) / 10), level=level if n % 2 else "hard")
        for n in range(200)
    ]
    return Evaluation("mean reward", (*trials, *([Trial("p", None, error=error)] if error else [])))


def add_comparison(store, a="old", b="new", error=None, suite=None):
    sides = [
        SideResult(name, name, evaluation(score, error=error), Latency(0.25, 0.75))
        for name, score in [(a, 0.5), (b, 0.8)]
    ]
    match = Match.of(sides[0].evaluation, sides[1].evaluation)
    result = CompareResult(*sides, match, {"task": "chat", "stop": [b], "suite": suite}, ())
    return store.evidence.add_comparison(result.record(), suite).id


def add_suite(store, name, scores, policy="tiny"):
    problems = tuple(Problem(f"p{n}") for n in range(200))
    suite = SavedSuite("mean reward", problems, (), name, 0, {"task": "chat"}, (), False, "", "1")
    store.evidence.add_suite(name, suite.record())
    for score in scores:
        add_run(
            store, name, ModelConfig(model=policy), evaluation(score, policy), 0, baseline=False
        )


def add_version(store, name, folder, **details):
    """The next version of a model, whose files nothing loads."""
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text("{}")
    (folder / "adapter_model.safetensors").write_text(str(len(store.registry.versions(name))))
    return store.registry.register(name, folder, "tiny", details)


def add_call(store, reward=None, **labels):
    call = Capture(messages=[{"role": "user", "content": "Hello"}], reply="Hi", **labels)
    store.captures.add(call)
    if reward is not None:
        store.captures.reward(reward, call=call.id)


def add_kind(store, system, notes, name="default"):
    """Calls that share a system prompt, an hour apart, with what a server noted of each."""
    for n, note in enumerate(notes):
        asked = [{"role": "system", "content": system}, {"role": "user", "content": f"{n**3} {n}"}]
        extra = {"ratoon": {"asked": {"model": "big"}, "level": 0.9, "tokens": 10} | note}
        time = NOON + timedelta(hours=n)
        store.captures.add(Capture(messages=asked, reply="hot", name=name, time=time, extra=extra))


class Reader:
    """Goes from page to page by their links, and reads them as plain text."""

    def __init__(self, store, runs):
        app, self.router = FastAPI(), Router(Lineup(Contender(None, 0)))
        app.mount("/dashboard", dashboard(store, runs, "default", self.router))
        self.http = TestClient(app)

    def get(self, path, **options):
        return self.http.get(f"/dashboard{path}", **options)

    def link(self, path, *labels):
        for label in labels:
            pattern = rf'href="/dashboard([^"]*)">{re.escape(label)}</a>'
            path = html.unescape(re.search(pattern, self.get(path).text)[1])
        return path

    def read(self, path, *labels):
        page = self.get(self.link(path, *labels)).raise_for_status().text.partition("<main>")[2]
        return " ".join(html.unescape(re.sub("<[^>]*>", " ", page)).split())


@contextmanager
def showing(folder):
    """`serve_dashboard` in a thread, on a store and a folder of runs that a test may fill."""
    url, until = Future(), threading.Event()
    settings = {"database_url": f"sqlite:///{folder / 'store.sqlite'}", "runs": folder / "runs"}
    with Store(settings["database_url"]) as store, ThreadPoolExecutor(1) as thread:
        store.migrate()
        server = thread.submit(
            ratoon.serve_dashboard, listening=url.set_result, until=until, port=0, **settings
        )
        try:
            wait([url, server], return_when=FIRST_COMPLETED)
            address = url.result() if url.done() else server.result()
            yield SimpleNamespace(url=address, store=store, runs=settings["runs"])
        finally:
            until.set()
        server.result()


def every_page(url):
    """The text of each page that links lead to, by its address. None of them may fail."""
    pages, met, waiting = {}, set(), [f"{url}/dashboard/"]
    with httpx.Client(trust_env=False, timeout=60) as http:
        while waiting:
            if (address := waiting.pop(0)) not in met:
                met.add(address)
                answer = http.get(address).raise_for_status()
                if answer.headers["Content-Type"].startswith("text/html"):
                    pages[address] = answer.text
                    links = re.findall(r'<a [^>]*href="(/dashboard[^"#]*)', answer.text)
                    waiting += [url + html.unescape(link) for link in links]
    return pages
