"""Whole runs on Ray, each in a network of its own."""

import tomllib
from ipaddress import ip_address
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import tomli_w
from safetensors.numpy import load_file

import ratoon
from ratoon.core.errors import ConfigError
from tests.integrations.on_a_cluster import copy_as_of
from tests.namespace import python_in_namespace
from tests.runs import metrics, read_jsonl, repeatable_metrics, weights, write_jsonl

CODE = Path(__file__).with_name("worker_code.py")
STEPS, BATCH, GROUP, STALENESS = 30, 2, 24, 2


def write_config(folder, settings):
    texts = {name: str(v) if isinstance(v, Path) else v for name, v in settings.items()}
    (folder / "given.toml").write_text(tomli_w.dumps(texts))
    return folder / "given.toml"


@pytest.fixture(scope="module")
def spread(grpo, tmp_path_factory):
    """One run alone, and all but its first step on two workers and two learners, without overlap.

    The second's settings name other layers than its checkpoint has, and it loses a learner.
    """
    folder = tmp_path_factory.mktemp("spread")
    changes = {"reward": f"{CODE}:listening", "method": "sft+grpo", "batch_size": 3, "lr": 0.001}
    changes |= {"lora_targets": "mlp", "save_every": 1, "keep_checkpoints": 9}
    ratoon.train(write_config(folder, grpo | changes), output=folder / "alone")
    copy_as_of(1, folder / "alone", run := folder / "on ray")
    saved = tomllib.loads((run / "config.toml").read_text())
    del saved["lora_targets"]
    (run / "config.toml").write_text(tomli_w.dumps(saved | {"workers": 2, "max_staleness": 0}))
    flags = "--resume", "--learners", 2, "--output", run
    done = python_in_namespace("-m", "ratoon", "train", *flags, WITNESS=str(folder))
    assert done.returncode == 0, done.stderr
    (folder / "said").write_text(done.stderr)
    return folder


@pytest.fixture(scope="module")
def overlapping(grpo, tmp_path_factory):
    """A run on a cluster that loses a worker halfway, and its resume from before that."""
    folder = tmp_path_factory.mktemp("overlapping")
    changes = {
        "data": write_jsonl(folder / "prompts.jsonl", [{"prompt": f"Q{n}"} for n in range(150)]),
        "reward": f"{CODE}:fatal",
        "steps": STEPS,
        "batch_size": BATCH,
        "group_size": GROUP,
        "max_tokens": 2,
        "lr": 0.004,
        "kl_weight": 0.001,
        "validate_every": 0,
        "eval_size": 4,
        "save_every": 5,
        "keep_checkpoints": 9,
        "workers": 2,
        "max_staleness": STALENESS,
    }
    arguments = (
        "-m",
        "tests.integrations.on_a_cluster",
        write_config(folder, grpo | changes),
        folder,
    )
    done = python_in_namespace(*arguments, WITNESS=str(folder), DIE_AT=str(GROUP * 12 + 5))
    assert done.returncode == 0, done.stderr
    (folder / "said").write_text(done.stdout + done.stderr)
    return folder


def test_two_learners_and_two_workers_make_the_run_of_one_process(spread):
    one, many = spread / "alone", spread / "on ray"
    for alone, shared in zip(repeatable_metrics(one), repeatable_metrics(many), strict=True):
        assert shared.pop("stage") == (stage := alone.pop("stage"))
        assert shared.pop("staleness", None) == {"sft": None, "grpo": 0}[stage]
        shared, alone = ({k: v for k, v in m.items() if v is not None} for m in (shared, alone))
        assert shared == pytest.approx(alone, rel=1e-3, abs=1e-5)
    assert read_jsonl(many / "rollouts.jsonl") == read_jsonl(one / "rollouts.jsonl")
    first, second = (load_file(run / "adapter/adapter_model.safetensors") for run in (one, many))
    for name, weight in first.items():
        np.testing.assert_allclose(second[name], weight, atol=2e-5)


def test_a_killed_learner_is_replaced(spread):
    said = (spread / "said").read_text()
    assert said.count("A learner died.") == 1
    assert "fewer learners" not in said


def test_a_local_ray_and_its_process_group_listen_on_loopback_alone(spread):
    addresses = [ip_address(text) for text in (spread / "addresses").read_text().split()]
    assert addresses
    assert all((getattr(a, "ipv4_mapped", None) or a).is_loopback for a in addresses), addresses


def test_reward_rises_with_stale_samples(overlapping):
    rewards = [line["avg_score"] for line in metrics(overlapping / "whole")]
    assert fmean(rewards[-5:]) > fmean(rewards[:5]) + 0.1


def test_staleness_reaches_its_bound_and_stays_there(overlapping):
    lines = metrics(overlapping / "whole")
    assert [line["staleness"] for line in lines] == [0, 1] + [STALENESS] * (STEPS - 2)
    assert [line["logprob_gap"] > 1e-4 for line in lines[:4]] == [False, True, True, True]


def test_a_killed_worker_costs_only_the_group_that_it_was_playing(overlapping):
    assert (overlapping / "killed").exists()
    assert (overlapping / "said").read_text().count("A rollout worker died.") == 1
    episodes = read_jsonl(overlapping / "whole" / "rollouts.jsonl")
    assert [episode["error"] for episode in episodes] == [None] * (STEPS * BATCH * GROUP)
    assert len(episodes) < int((overlapping / "calls").read_text()) <= len(episodes) + GROUP


def test_a_job_outlasts_the_loss_of_many_processes_at_once(overlapping):
    said = (overlapping / "said").read_text()
    assert said.count("A clerk died.") == 4
    assert "The crew answers 42" in said


def test_a_resume_with_batches_in_flight_and_no_death_is_the_same_run(overlapping):
    whole, resumed = overlapping / "whole", overlapping / "resumed"
    assert weights(resumed) == weights(whole)
    assert repeatable_metrics(resumed) == repeatable_metrics(whole)


def test_a_cluster_that_is_too_small_is_refused(overlapping):
    assert "need 3 CPUs" in (overlapping / "said").read_text()
    assert not (overlapping / "too large").exists()


def test_an_unreachable_cluster_fails_before_the_model_loads(grpo, tmp_path, run):
    flags = "--workers", 1, "--ray-address", "127.0.0.1:6379", "--output", run
    done = python_in_namespace("-m", "ratoon", "train", write_config(tmp_path, grpo), *flags)

    assert done.returncode == 1
    assert "No Ray cluster answers at 127.0.0.1:6379: Connection refused" in done.stderr
    assert "Loading" not in done.stderr
    assert not run.exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"workers": 1, "backend": "tinker"}, "--workers cannot run with --backend tinker"),
        ({"learners": 2, "backend": "mlx"}, "--learners cannot run with --backend mlx"),
        ({"learners": 2, "lora": False}, "--learners cannot run with --no-lora"),
        ({"workers": 1, "sampler": "vllm"}, "with --sampler vllm"),
        ({"workers": 1, "weight_sync_interval": 2}, "set by --max-staleness"),
        ({"workers": 1, "task": "logs"}, "with --task logs"),
        ({"workers": 1, "task": "trading", "mode": "hybrid"}, "with --mode hybrid"),
        ({"workers": 1, "task": "trading", "bridge": True}, "with --bridge"),
        ({"workers": 1, "method": "sft"}, "use --learners"),
        ({"workers": 1, "task": f"{CODE}:Locked", "data": None, "reward": ()}, "cannot be copied"),
        ({"ray_address": "127.0.0.1:9"}, "--ray-address needs --workers"),
        ({"workers": 1, "ray_address": "ray://127.0.0.1:9"}, "host:port"),
    ],
)
def test_what_cannot_work_is_refused_by_a_dry_run(grpo, changes, message):
    with pytest.raises(ConfigError, match=message):
        ratoon.dry_run(**grpo | changes)
