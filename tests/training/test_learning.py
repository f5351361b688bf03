"""Whole runs on a tiny model with random weights."""

from statistics import fmean

import pytest

import ratoon
from ratoon.evaluation.settings import EvalConfig
from tests import user_code
from tests.runs import code, metrics, read_jsonl, weights, write_jsonl

LEARN_LETTERS = {
    "steps": 30,
    "lr": 0.006,
    "max_tokens": 2,
    "batch_size": 2,
    "group_size": 24,
    "kl_weight": 0,
    "eval_temperature": 1.0,
    "eval_size": 40,
    "reward_range": (0, 1),
    "validate_every": 0,
}


def held_out_score(settings, **changes):
    shared = {name: settings[name] for name in settings.keys() & EvalConfig.model_fields}
    return ratoon.evaluate(**shared | changes, split="test").score


def test_supervised_training_lowers_the_loss_on_unseen_chats(sft_run):
    assert sft_run.after < sft_run.before - 2
    assert sft_run.gain == pytest.approx(sft_run.before - sft_run.after)
    assert (sft_run.interval, sft_run.summary()["verdict"]) == (None, "inconclusive")
    assert "it takes 183 unrelated problems" in sft_run.evidence.conclusion


def test_evaluate_reproduces_the_scores_before_and_after(sft, sft_run):
    assert held_out_score(sft) == pytest.approx(sft_run.before, abs=1e-5)
    assert held_out_score(sft, adapter=sft_run.adapter) == pytest.approx(sft_run.after, abs=1e-5)


def test_evaluate_finds_the_model_that_an_adapter_was_made_for(sft, sft_run):
    score = held_out_score(sft, model=None, adapter=sft_run.adapter)
    assert score == pytest.approx(sft_run.after, abs=1e-5)


def test_full_tuning_leaves_a_model_that_loads_with_the_same_score(sft, run):
    result = ratoon.train(**sft | {"steps": 8}, lora=False, output=run)

    assert result.adapter == run / "model"
    assert not (run / "adapter").exists()
    assert result.gain > 1
    assert held_out_score(sft, model=str(run / "model")) == pytest.approx(result.after, abs=1e-5)


def test_the_best_checkpoint_of_full_tuning_loads_as_a_model(sft, run):
    result = ratoon.train(**sft, lora=False, output=run)
    score = held_out_score(sft, model=str(result.best_checkpoint))
    assert score == pytest.approx(result.after, abs=1e-5)


def test_epochs_apply_the_last_shorter_batch(sft, run):
    ratoon.train(**sft | {"steps": None}, epochs=2, batch_size=10, output=run)

    assert [line["num_samples"] for line in metrics(run)] == [10, 10, 2, 10, 10, 2]
    assert [line["train/successful_steps"] for line in metrics(run)] == [1, 2, 3, 4, 5, 6]


def test_grpo_raises_a_reward_on_rows_that_hold_only_a_prompt(grpo, tmp_path, run):
    data = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": f"Q{n}"} for n in range(150)])
    settings = grpo | LEARN_LETTERS | {"data": data, "reward": code("letters")}

    result = ratoon.train(**settings, output=run)

    assert result.gain > 0.2
    assert result.summary()["verdict"] == "better"
    score = held_out_score(settings, adapter=result.adapter, temperature=1.0)
    assert score == pytest.approx(result.after)


def test_grpo_learns_every_turn_of_a_function_task(sft, run):
    settings = (
        sft | LEARN_LETTERS | {"task": code("two_turns"), "data": None, "reward_range": (0, 2)}
    )

    result = ratoon.train(**settings, output=run)

    assert result.summary()["verdict"] == "better"
    episodes = read_jsonl(run / "rollouts.jsonl")
    assert [m["role"] for m in episodes[0]["messages"]] == ["user", "assistant"] * 2
    for turn in (0, 1):
        earned = [episode["turn_rewards"][turn] for episode in episodes]
        assert fmean(earned[-96:]) > fmean(earned[:96]) + 0.2


def test_grpo_learns_from_scores_that_a_task_gives_to_a_whole_group(sft, run):
    settings = sft | LEARN_LETTERS | {"task": user_code.Judged(), "data": None}

    result = ratoon.train(**settings, output=run)

    assert result.gain > 0.2
    assert result.summary()["verdict"] == "better"


def test_sync_and_async_rewards_are_weighted_and_reported_apart(grpo, run):
    ratoon.train(**grpo | {"reward": [code("checksum:2"), code("number:-0.5")]}, output=run)

    for line in metrics(run):
        total = 2 * line["reward/checksum"] - 0.5 * line["reward/number"]
        assert line["avg_score"] == pytest.approx(total)
    for episode in read_jsonl(run / "rollouts.jsonl"):
        assert episode["messages"][0]["content"] == f"Q{episode['parts']['number']:.0f}"


def test_the_kl_reference_is_the_result_of_the_supervised_stage(grpo, run):
    """With the base model as the reference, GRPO would undo what was just taught."""
    result = ratoon.train(**grpo, method="sft+grpo", output=run)

    lines = metrics(run)
    assert [line["stage"] for line in lines] == ["sft", "sft", "grpo", "grpo"]
    assert lines[2]["kl"] < 1e-8
    assert lines[3]["kl"] > 1e-3
    assert list(result.evidence.gains) == ["sft", "grpo"]


def test_the_kl_reference_is_the_adapter_that_the_run_starts_from(grpo, sft_run, run):
    ratoon.train(**grpo, adapter=sft_run.adapter, output=run)

    first, second = metrics(run)
    assert first["kl"] < 1e-8
    assert second["kl"] > 1e-4


def test_a_run_starts_from_its_adapter_unless_that_is_reset(sft, sft_run, tmp_path):
    kept = ratoon.train(**sft, adapter=sft_run.adapter, output=tmp_path / "kept")
    reset = ratoon.train(**sft, adapter=sft_run.adapter, reset_adapter=True, output=tmp_path / "r")

    assert kept.before == pytest.approx(sft_run.after, abs=1e-5)
    assert reset.before == pytest.approx(sft_run.before, abs=1e-5)


def test_trainer_and_sampler_agree_at_a_temperature_other_than_one(grpo, run):
    ratoon.train(**grpo | {"steps": 3}, temperature=0.7, output=run)

    assert max(line["logprob_gap"] for line in metrics(run)) < 1e-4
    assert [line["clipped_share"] for line in metrics(run)] == [0, 0, 0]


def test_grpo_ends_early_once_kl_is_above_the_limit(grpo, run):
    result = ratoon.train(**grpo | {"steps": 5}, kl_max=1e-4, output=run)

    assert [line["train/successful_steps"] for line in metrics(run)] == [1, 1]
    assert any("--kl-max" in warning for warning in result.warnings)


def test_a_run_that_cannot_learn_says_why_and_claims_no_gain(grpo, run):
    result = ratoon.train(**grpo | {"reward": code("constant"), "reward_range": (0, 1)}, output=run)

    assert result.evidence.conclusion.startswith("No measurable gain")
    assert any("All groups are tied" in warning for warning in result.warnings)
    assert any("cut off" in warning for warning in result.warnings)
    assert not any(any(data) for name, data in weights(run).items() if "lora_B" in name)


def test_evaluation_goes_on_past_failures_and_counts_them(grpo):
    names = ("task", "data", "model", "precision", "max_tokens")
    result = ratoon.evaluate(**{n: grpo[n] for n in names}, reward=code("raising_on_odd_rows"))
    assert (result.evaluation.n, result.evaluation.failed) == (15, 15)
