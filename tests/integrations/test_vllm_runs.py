"""A run that samples from a stand-in for vLLM, which it starts itself."""

import os
import socket
import sys
from pathlib import Path

import pytest

import ratoon
from tests.tools import answers, free_port
from tests.training.test_backend_runs import column


@pytest.fixture
def settings(grpo, tmp_path, monkeypatch):
    program = tmp_path / "vllm"
    fake = Path(__file__).parents[1] / "fake_vllm.py"
    program.write_text(f'#!/bin/sh\n"{sys.executable}" -P "{fake}" "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return grpo | {"steps": 3, "sampler": "vllm", "vllm_port": free_port()}


def test_it_is_the_local_run_and_goes_on_after_the_server_dies(settings, tmp_path, monkeypatch):
    run = tmp_path / "run"
    monkeypatch.setenv("DIE_AFTER", "3")
    monkeypatch.setenv("VLLM_PORT", str(settings["vllm_port"]))
    with pytest.raises(ratoon.ServiceError) as failure:
        ratoon.train(**settings, output=run)
    for words in ("vLLM ended with code 3", "CUDA out of memory", "Step 2 has a checkpoint"):
        assert words in str(failure.value)

    monkeypatch.delenv("DIE_AFTER")
    ratoon.train(output=run, resume=True)
    assert not answers(f"http://127.0.0.1:{settings['vllm_port']}/v1/models")
    assert not (run / "vllm").exists()
    assert max(column(run, "logprob_gap")) < 1e-4
    local = ratoon.train(**settings | {"sampler": None}, output=tmp_path / "local").output
    assert column(run, "avg_score") == column(local, "avg_score")


def test_another_listener_is_not_taken_for_it(settings, tmp_path):
    with socket.create_server(("127.0.0.1", settings["vllm_port"])):
        with pytest.raises(ratoon.RunError, match="add --skip-services"):
            ratoon.train(**settings, output=tmp_path / "a")
        with pytest.raises(ratoon.ServiceError, match="did not answer GET /v1/models"):
            ratoon.train(**settings, skip_services=True, remote_timeout=0.3, output=tmp_path / "b")
