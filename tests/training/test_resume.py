"""A stopped run goes on to the very weights that it would have reached anyway."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch

import ratoon
from tests.models import CHATML
from tests.runs import (
    code,
    contents,
    metrics,
    read_jsonl,
    repeatable_metrics,
    weights,
    write_jsonl,
)

# The reward is called once as a trial, 6 times for each of two tests, then 8 times a GRPO step.
CALL_IN_FOURTH_GRPO_STEP = 1 + 2 * 6 + 3 * 8 + 4


@pytest.fixture(scope="module")
def whole(grpo, tmp_path_factory):
    """Two supervised steps and six of GRPO with an adaptive KL weight, never interrupted."""
    settings = grpo | {"reward": code("signalling"), "method": "sft+grpo", "grpo_steps": 6}
    output = tmp_path_factory.mktemp("whole") / "run"
    ratoon.train(**settings, kl_target=0.01, save_every=2, validate_every=0, output=output)
    return output


@pytest.fixture
def copy(whole, run):
    return shutil.copytree(whole, run)


def assert_same_run(resumed, whole):
    assert weights(resumed) == weights(whole)
    assert repeatable_metrics(resumed) == repeatable_metrics(whole)
    assert [line["step"] for line in metrics(resumed)] == [1, 2, 3, 4, 5, 6, 7, 8]
    assert len({line["run_id"] for line in metrics(resumed)}) == 1
    assert read_jsonl(resumed / "rollouts.jsonl") == read_jsonl(whole / "rollouts.jsonl")


def checkpoints(run):
    return sorted(int(path.name.removeprefix("step-")) for path in run.glob("checkpoints/step-*"))


def test_a_killed_run_resumes_to_the_weights_of_an_uninterrupted_one(whole, run):
    """That takes the shuffle, Adam's moments, the KL reference and the adapted KL weight."""
    command = [sys.executable, "-m", "ratoon", "train", whole / "config.toml", "--output", run]
    environment = os.environ | {
        "SIGNAL_AT": f"SIGKILL:{CALL_IN_FOURTH_GRPO_STEP}",
        "OMP_NUM_THREADS": str(torch.get_num_threads()),
    }
    killed = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert (checkpoints(run), len(metrics(run))) == ([2, 4], 5)

    ratoon.train(output=run, resume=True)

    assert_same_run(run, whole)
    assert len({line["kl_weight"] for line in metrics(run)[2:]}) == 6


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_the_first_signal_ends_the_step_saves_it_and_says_how_to_go_on(
    whole, run, monkeypatch, name
):
    handler = signal.getsignal(signal.Signals[name])
    monkeypatch.setenv("SIGNAL_AT", f"{name}:{CALL_IN_FOURTH_GRPO_STEP}")

    with pytest.raises(ratoon.RunInterruptedError) as stop:
        ratoon.train(whole / "config.toml", save_every=100, output=run)

    assert f"ratoon train --output {run} --resume" in str(stop.value)
    assert checkpoints(run) == [2, 6]
    assert signal.getsignal(signal.Signals[name]) == handler
    monkeypatch.delenv("SIGNAL_AT")
    ratoon.train(output=run, resume=True)
    assert_same_run(run, whole)


def test_a_run_that_stopped_between_its_stages_resumes_exactly(whole, run):
    def stop_after_sft(activity, *_):
        if activity == "Testing after sft":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ratoon.train(whole / "config.toml", output=run, progress=stop_after_sft)
    ratoon.train(run / "config.toml", resume=True)

    assert_same_run(run, whole)


@pytest.mark.parametrize("file", ["checkpoint.json", "training.safetensors"])
def test_a_half_written_newest_checkpoint_is_passed_over(whole, copy, caplog, file):
    shutil.rmtree(copy / "adapter")
    os.truncate(copy / "checkpoints" / "step-000008" / file, 100)

    ratoon.train(output=copy, resume=True)

    assert "step-000008 is incomplete" in caplog.text
    assert metrics(copy)[:6] == metrics(whole)[:6]
    assert_same_run(copy, whole)


def test_resuming_a_finished_run_trains_no_further(whole, copy):
    ratoon.train(output=copy, resume=True)

    assert metrics(copy) == metrics(whole)
    assert weights(copy) == weights(whole)


def test_a_resumed_run_may_be_given_more_steps(whole, copy):
    ratoon.train(output=copy, resume=True, grpo_steps=8)

    assert metrics(copy)[:8] == metrics(whole)
    assert [line["step"] for line in metrics(copy)[8:]] == [9, 10]
    assert weights(copy) != weights(whole)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "--seed was 0 and is now 1"),
        ({"grpo_lr": 0.5}, "--grpo-lr was 0.01 and is now 0.5"),
        ({"sft_steps": 3}, "--sft-steps was 2 and is now 3"),
        ({"grpo_steps": 5}, "grpo has already made 6 steps"),
    ],
)
def test_changed_settings_are_refused(copy, change, message):
    before = contents(copy)
    with pytest.raises(ratoon.ConfigError, match=message):
        ratoon.train(output=copy, resume=True, **change)
    assert contents(copy) == before


def test_a_finished_run_is_not_overwritten_once_its_checkpoints_are_deleted(copy):
    shutil.rmtree(copy / "checkpoints")
    before = contents(copy)

    with pytest.raises(ratoon.RatoonError):
        ratoon.train(output=copy, resume=True, seed=1)
    assert contents(copy) == before


def test_changed_data_is_refused(sft, tmp_path, run):
    rows = read_jsonl(sft["data"])
    data = write_jsonl(tmp_path / "chats.jsonl", rows)
    ratoon.train(**sft | {"data": data}, output=run)
    write_jsonl(data, [rows[0] | {"response": "no"}, *rows[1:]])

    with pytest.raises(ratoon.ConfigError, match="problems have changed"):
        ratoon.train(output=run, resume=True)


def test_a_changed_chat_template_is_refused(sft, tmp_path, run):
    template = tmp_path / "template.jinja"
    template.write_text(CHATML)
    ratoon.train(**sft, chat_template=template, output=run)
    template.write_text("Be brief." + CHATML)

    with pytest.raises(ratoon.ConfigError, match="cannot be resumed"):
        ratoon.train(output=run, resume=True, steps=3)


def test_recorded_answers_keep_the_fingerprint_that_saved_runs_have_of_them(sft, tmp_path, run):
    """A new field of a record must not look like a change of the data."""
    rows = [{"prompt": f"Q{n}", "chosen": "y", "rejected": "n"} for n in range(10)]

    ratoon.train(
        **sft | {"data": write_jsonl(tmp_path / "p.jsonl", rows)}, method="dpo", output=run
    )

    assert '"problems": "635e002bbbfb0a5e"' in (run / "run.json").read_text()
