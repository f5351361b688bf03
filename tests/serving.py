"""`serve_model` in a thread, on a free port of loopback."""

import threading
import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import openai

import ratoon


@dataclass(frozen=True)
class Served:
    url: str
    """Without /v1."""
    client: openai.OpenAI
    """It never retries, so that a failed request shows."""
    http: httpx.Client

    def reward(self, reward, **target):
        """Reward a ``completion_id`` or an ``episode``."""
        return self.http.post("/v1/rewards", json={"reward": reward, **target}).raise_for_status()

    def status(self):
        return self.http.get("/v1/status").raise_for_status().json()


@contextmanager
def serving(key=None, **settings):
    """Give a ``database_url``. ``key`` is only sent: the server has its own, RATOON_API_KEY."""
    url, until = Future(), threading.Event()
    settings = {"port": 0, "poll_seconds": 0.05, **settings}
    with ThreadPoolExecutor(1) as thread:
        server = thread.submit(
            ratoon.serve_model, listening=url.set_result, until=until, **settings
        )
        try:
            wait([url, server], return_when=FIRST_COMPLETED)
            if not url.done():
                server.result()
            with connected(url.result(), key) as served:
                yield served
        finally:
            until.set()
        server.result()


@contextmanager
def connected(url, key=None):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    with (
        openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0) as client,
        httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False) as http,
    ):
        yield Served(url, client, http)


def eventually(condition, seconds=60):
    """What a function returns, once that is true."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result
