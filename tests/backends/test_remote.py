"""A server that hangs does not hold up the end of a run."""

import asyncio
import signal
import threading
import time
from unittest import mock

import pytest

from ratoon.backends.remote import aside
from ratoon.core.backend import Sampling
from ratoon.integrations.vllm import sampler as vllm


def test_ctrl_c_ends_a_request(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    async def hang():
        await asyncio.sleep(0.5)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        await asyncio.sleep(60)

    started = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        aside(hang())
    assert time.monotonic() - started < 30


def test_the_last_unloading_is_not_waited_for(tmp_path, monkeypatch):
    async def tell(path, _):
        await asyncio.sleep(60 if "unload" in path else 0)

    monkeypatch.setattr(vllm, "PARTING_SECONDS", 0.1)
    monkeypatch.setattr(vllm, "leaves_base_alone", lambda _: True)
    sampler = vllm.VllmSampler(mock.Mock(tell=tell), mock.Mock(), str, tmp_path / "v", lambda: 0)
    sampler.sample([], Sampling(1))
    started = time.monotonic()
    sampler.close()
    assert time.monotonic() - started < 30
    assert not (tmp_path / "v").exists()
