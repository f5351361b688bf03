"""Both ways through the real ``run-api``."""

import json
import os
import shlex
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import httpx
import pytest

import ratoon
from ratoon.integrations.atropos import environment
from ratoon.integrations.atropos.api import Info, Registration, Status
from tests.runs import code
from tests.serving import eventually
from tests.tools import answers, free_port, programs_of
from tests.training.test_backend_runs import column

EXAMPLE = Path(__file__).parents[2] / "examples" / "atropos_env.py"


@pytest.fixture
def settings(tiny_model, run, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{programs_of('atropos', 'Atropos')}")
    return {
        "task": "atropos",
        "model": tiny_model,
        "precision": "float32",
        "api_port": free_port(),
        "generate_port": free_port(),
        "batch_size": 2,
        "steps": 2,
        "eval_size": 6,
        "lr": 0.01,
        "remote_timeout": 120,
        "output": run,
    }


def urls(settings):
    return (f"http://127.0.0.1:{settings[name]}" for name in ("api_port", "generate_port"))


def test_reward_rises_on_an_environment_of_atroposlib(settings, tiny_model, caplog):
    command = shlex.join(
        map(str, [programs_of("atropos", "Atropos") / "python", EXAMPLE, tiny_model])
    )
    result = ratoon.train(
        **settings | {"steps": 25, "eval_size": 32}, atropos_env=command, reward_range=(0, 1)
    )
    assert result.interval[0] > 0
    assert not result.refused
    assert "never asked" not in caplog.text
    assert not any(answers(f"{url}/health") or answers(f"{url}/info") for url in urls(settings))


def test_a_task_is_offered_to_a_trainer_in_another_thread(settings, tiny_model, chats):
    api, generate = urls(settings)
    with ThreadPoolExecutor(1) as thread:

        def offer():
            eventually(lambda: answers(f"{generate}/health"))
            task = {"task": "chat", "data": chats, "reward": code("checksum"), "max_tokens": 4}
            return ratoon.offer_task(
                **task, model=tiny_model, atropos_url=api, generate_url=generate
            )

        offered = thread.submit(offer)
        result = ratoon.train(**settings)
        assert offered.result().groups >= 4
    assert column(result.output, "num_samples") == [16, 16]
    assert column(result.output, "logprob_gap")[0] < 1e-4


def test_an_offer_with_nothing_to_deliver_ends(tiny_model, chats, monkeypatch):
    api = mock.AsyncMock()
    api.register_env.return_value = Registration(status="success", env_id=0)
    api.info.return_value = Info(batch_size=8, max_token_len=1)
    api.status.return_value = Status(current_step=0, queue_size=0)
    monkeypatch.setattr("ratoon.commands.atropos.AtroposApi", lambda *_: api)
    monkeypatch.setattr(
        environment.GenerateSampler, "_draw", mock.AsyncMock(return_value=([5], [-1]))
    )
    task = {"task": "chat", "data": chats, "reward": code("checksum"), "model": tiny_model}
    with pytest.raises(ratoon.TaskError, match="within the trainer's 1 tokens"):
        ratoon.offer_task(**task, groups=1)
    api.leave.assert_awaited_once()


def test_an_offer_needs_no_room_for_the_trainers_model(tiny_model, chats, tmp_path, caplog):
    huge = shutil.copytree(tiny_model, tmp_path / "huge")
    shape = json.loads((huge / "config.json").read_text()) | {"intermediate_size": 2**32}
    (huge / "config.json").write_text(json.dumps(shape))
    task = {"task": "chat", "data": chats, "reward": code("checksum"), "model": str(huge)}

    with pytest.raises(ratoon.ServiceError, match="Atropos API"):
        ratoon.offer_task(**task, api_port=free_port(), remote_timeout=0.1, token_budget=64)

    assert "No effect, as the trainer runs the model: --token-budget" in caplog.text


def test_broken_groups_and_requests_are_refused_and_waiting_ends(settings):
    api, generate = urls(settings)
    statuses = []

    def misbehave():
        eventually(lambda: answers(f"{generate}/health"))
        with httpx.Client(trust_env=False) as client:
            for ids in ([], [10**6], [5] * 5000, ["a"]):
                body = {"prompt": {"prompt_token_ids": ids}}
                statuses.append(client.post(f"{generate}/generate", json=body).status_code)
            group = {"tokens": [[5, 6]] * 16, "masks": [[-100]] * 16, "scores": [0] * 16}
            client.post(f"{api}/scored_data", json=group)

    (thread := threading.Thread(target=misbehave)).start()
    with pytest.raises(ratoon.ServiceError, match=r"No usable group .* masks\.0: has 1 values"):
        ratoon.train(**settings | {"remote_timeout": 20})
    thread.join()
    assert statuses == [400] * 4


def test_an_environment_that_dies_ends_the_run_with_its_log(settings):
    with pytest.raises(ratoon.ServiceError, match=r"(?s)environment ended with code 4.*no data"):
        ratoon.train(**settings, atropos_env="sh -c 'echo no data; exit 4'")


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"method": "sft"}, "cannot run with --method sft"),
        ({"atropos_env": "python e.py --openai.api_key k"}, "keys in the environment"),
        ({"atropos_env": "python e.py postgres://me:pw@127.0.0.1/a"}, "keys in the environment"),
        ({"atropos_env": "e.py serve"}, "must begin with a program"),
        ({"atropos_url": "127.0.0.1:9"}, "must be like http://localhost:8000"),
        ({"atropos_url": "http://me:secret@127.0.0.1:9"}, "with no password"),
        ({"vllm_host": "http://127.0.0.1"}, "--vllm-host"),
    ],
)
def test_wrong_settings_are_refused(settings, wrong, message):
    with pytest.raises(ratoon.ConfigError, match=message):
        ratoon.dry_run(**settings | wrong)
