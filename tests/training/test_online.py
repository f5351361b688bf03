"""Whole runs with credit by turn, with a curriculum, and with a server that fails."""

from pathlib import Path
from statistics import fmean

import pytest

import ratoon
from tests.runs import metrics, read_jsonl, repeatable_metrics, weights

TASKS = Path(__file__).with_name("online_tasks.py")
HARVEST = Path(__file__).parents[2] / "examples" / "harvest.py"


@pytest.fixture(scope="module")
def tiny(tiny_model):
    return {"model": tiny_model, "backend": "cpu", "precision": "float32"}


@pytest.mark.parametrize(
    ("credit", "learns"), [("episode", False), ("return", True), ("gae", True)]
)
def test_a_delayed_reward_is_learned_through_noise_only_with_credit_by_turn(
    tiny, run, credit, learns
):
    settings = {"steps": 20, "lr": 0.01, "max_tokens": 1, "batch_size": 1, "group_size": 32}
    settings |= {"kl_weight": 0, "eval_temperature": 1.0, "task": f"{TASKS}:Delayed"}

    result = ratoon.train(**tiny, **settings, credit=credit, output=run)

    assert (result.gain > 0.3) == learns, result.gain


def test_the_example_of_a_delayed_reward_runs(tiny, run):
    settings = {"task": f"{HARVEST}:Harvest", "steps": 1, "batch_size": 1, "eval_size": 2}

    ratoon.train(**tiny, **settings, output=run)

    assert {len(episode["turn_rewards"]) for episode in read_jsonl(run / "rollouts.jsonl")} == {4}
    assert metrics(run)[0]["train/successful_steps"] == 1


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"gamma": 0.5}, "with --credit episode: --gamma."),
        ({"credit": "return", "gamma": 0, "gae_lambda": 0}, "with --credit return: --gae-lambda."),
        ({"method": "sft", "curriculum": True, "gamma": 1}, "a grpo stage: --curriculum, --gamma."),
    ],
)
def test_a_setting_without_effect_is_named_once(grpo, caplog, settings, warning):
    ratoon.dry_run(**grpo | {"group_size": None} | settings)

    assert warning in caplog.text
    assert caplog.text.count("--ga") == 1


@pytest.fixture(scope="module")
def whole(tiny, tmp_path_factory):
    """Six steps of 16 episodes on a curriculum, validated after the third and the sixth."""
    settings = {"task": f"{TASKS}:Levels", "steps": 6, "batch_size": 8, "group_size": 2}
    settings |= {"max_tokens": 3, "lr": 0.01, "validate_every": 3, "kl_target": 0.01}
    return ratoon.train(**tiny, **settings, output=tmp_path_factory.mktemp("whole") / "run")


def test_a_task_turns_the_curriculum_on_and_a_user_turns_it_off(whole, run):
    lines = metrics(whole.output)
    assert fmean(line["level_share/open"] for line in lines[1:]) > 0.7
    assert {line["level_share/open"] + line["level_share/solved"] for line in lines} == {1}

    ratoon.train(whole.output / "config.toml", curriculum=False, output=run)
    assert fmean(line["tied_share"] for line in metrics(run)[1:]) > 0.35


@pytest.mark.parametrize(
    ("episode", "said"),
    [
        pytest.param(2, "No step was made", id="first test"),
        pytest.param(3 + 5, "No step was made", id="first step"),
        pytest.param(3 + 2 * 16 + 5, "Step 2 has a checkpoint", id="step"),
        pytest.param(3 + 3 * 16 + 1, "Step 3 has a checkpoint", id="validation"),
        pytest.param(3 + 6 * 16 + 2 + 1, "Step 6 has a checkpoint", id="last validation"),
        pytest.param(3 + 6 * 16 + 4 + 1, "Step 6 has a checkpoint", id="last test"),
    ],
)
def test_after_a_server_fails_the_run_goes_on_as_if_it_never_had(
    whole, run, monkeypatch, episode, said
):
    monkeypatch.setenv("FAIL_AT", str(episode))
    with pytest.raises(ratoon.ServiceError, match=f"hangs.\n{said}.*--output {run} --resume"):
        ratoon.train(whole.output / "config.toml", output=run)
    steps = len(metrics(run))
    assert not steps or (run / "checkpoints" / f"step-{steps:06d}").is_dir()

    monkeypatch.delenv("FAIL_AT")
    resumed = ratoon.train(output=run, resume=True)

    assert weights(run) == weights(whole.output)
    assert repeatable_metrics(run) == repeatable_metrics(whole.output)
    assert read_jsonl(run / "rollouts.jsonl") == read_jsonl(whole.output / "rollouts.jsonl")
    assert resumed.best_checkpoint.name == whole.best_checkpoint.name
