"""`ratoon serve` as a process, which is killed or interrupted at work."""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count

import httpx
import openai
import pytest

from tests.serve.support import ask, captured, parroting
from tests.serving import connected, eventually


@contextmanager
def command(*flags):
    arguments = [sys.executable, "-m", "ratoon", "serve", "--json", "--port", "0", *flags]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as server:
        try:
            line = server.stdout.readline()
            assert line, server.stderr.read().decode()
            with connected(json.loads(line)["url"]) as served:
                yield server, served
        finally:
            server.kill()


@pytest.fixture(scope="module")
def parroted(tiny_model, shared_url):
    """Behind the process, which as a proxy starts without loading torch."""
    with parroting(tiny_model, database_url=shared_url, capture=False) as both:
        yield both


def test_sigkill_under_load_loses_nothing_that_was_acknowledged(served, database_url):
    def call(text, streamed):
        if not streamed:
            return ask(proxy, text).id
        with ask(proxy, text, stream=True) as chunks:
            return next((chunk.id for chunk in chunks if chunk.choices[0].finish_reason), None)

    def work(client):
        with suppress(openai.APIConnectionError, httpx.TransportError):
            for number in count():
                if key := call(text := f"{client}.{number}", streamed=client % 2):
                    replies[key] = text
                    proxy.reward(number, completion_id=key)
                    rewards[key] = number

    replies, rewards = {}, {}
    flags = ["--upstream", f"{served.url}/v1", "--database-url", database_url]
    with ThreadPoolExecutor(8) as pool, command(*flags) as (server, proxy):
        clients = [pool.submit(work, client) for client in range(8)]
        eventually(lambda: len(rewards) >= 40 or any(client.done() for client in clients))
        server.kill()
        assert [client.result() for client in clients] == [None] * 8
    kept = captured(database_url)
    assert len(rewards) >= 40
    assert {key: kept[key].steps[0].calls[0].response for key in replies} == replies
    assert {key: kept[key].total_reward for key in rewards} == rewards


def test_ctrl_c_lets_the_answer_in_hand_finish(served, parrot, store_url):
    with command("--upstream", f"{served.url}/v1", "--database-url", store_url) as (server, proxy):
        chunks = ask(proxy, "a…b", stream=True)
        server.send_signal(signal.SIGINT)
        eventually(lambda: not _answers(proxy))
        parrot.go_on.set()
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "a…b"
        assert server.communicate(timeout=60) == (b"", b"")
    assert server.returncode == 0
    assert len(captured(store_url)) == 1


def _answers(served):
    with suppress(httpx.TransportError):
        return served.status()
