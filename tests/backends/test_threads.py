"""Giving way to other processes, which must not change a result."""

import sys
from types import SimpleNamespace

import psutil
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from ratoon.backends.torch import kernels, threads
from ratoon.backends.torch.backend import TorchBackend
from ratoon.backends.torch.loading import TorchSettings
from ratoon.core.backend import Request, Sampling
from tests.backends.test_engines import batch, step


@pytest.fixture(autouse=True)
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def machine(monkeypatch):
    """Four cores, of which this process keeps one busy. Calling it lets a second pass."""
    clock = SimpleNamespace(now=0.0, busy=0.0)
    core = lambda: SimpleNamespace(user=clock.busy / 8, system=clock.busy / 8)  # noqa: E731
    monkeypatch.setattr(threads.psutil, "cpu_times", lambda percpu: [core()] * 6)
    monkeypatch.setattr(threads.os, "sched_getaffinity", lambda _: {0, 1, 2, 5}, raising=False)
    times = SimpleNamespace(monotonic=lambda: clock.now, process_time=lambda: clock.now)
    monkeypatch.setattr(threads, "time", times)

    def pass_a_second(others):
        clock.now += 1
        clock.busy += 1 + others

    return pass_a_second


def test_threads_follow_the_cores_that_others_leave_and_come_back_afterwards(machine):
    used = []
    with threads.Load().giving_way() as adjust:
        for others in 0, 1.2, 1.7, 0.1, 4:
            machine(others)
            adjust()
            used.append(torch.get_num_threads())

    assert used == [3, 3, 2, 3, 1]
    assert torch.get_num_threads() == 3


def test_openmps_own_switch_keeps_the_threads(machine, monkeypatch):
    monkeypatch.setenv("OMP_DYNAMIC", "FALSE")
    load = threads.Load()
    machine(3)
    with load.giving_way():
        assert torch.get_num_threads() == 3


@pytest.mark.parametrize(
    ("architecture", "precision"), [("llama", "bfloat16"), ("qwen3", "float32")]
)
def test_a_step_is_the_same_to_the_last_bit_on_fewer_threads(
    tiny_models, tmp_path, monkeypatch, architecture, precision
):
    if not kernels.library(getattr(torch, precision)):
        pytest.skip("needs the kernels")
    # Wide enough for torch's own operators to share out their work.
    wider = {"hidden_size": 192, "intermediate_size": 520, "vocab_size": 3000}
    config = AutoConfig.from_pretrained(tiny_models(architecture), **wider)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(tiny_models(architecture)).save_pretrained(tmp_path)
    backend = TorchBackend(TorchSettings(model=str(tmp_path), precision=precision))
    for weight in backend.parameters.values():
        weight.data.normal_(std=0.05)
    requests = [Request(example.prompt, seed) for seed, example in enumerate(batch())]

    results = []
    for free in 3, 1:
        monkeypatch.setattr(threads.Load, "free_cores", lambda _, free=free: free)
        results.append((backend.sample(requests, Sampling(4)), *step(backend, batch())))

    assert results[0][:2] == results[1][:2]
    torch.testing.assert_close(results[0][2], results[1][2], atol=0, rtol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="only GNU's OpenMP needs it")
def test_an_idle_server_keeps_no_team_of_threads(make_sampler):
    sampler = make_sampler()
    torch.ones(10**6).exp()
    before = {thread.id for thread in psutil.Process().threads()}

    sampler.step()

    assert before - {thread.id for thread in psutil.Process().threads()}
