"""What a run leaves behind."""

import re
from datetime import datetime
from pathlib import Path

import pytest

import ratoon
from tests.models import CHATML
from tests.runs import code, metrics, read_jsonl, repeatable_metrics, weights

NUMBERS_OF_A_GRPO_STEP = """
    train/loss train/grad_norm train/learning_rate train/pos_logp train/neg_logp
    train/successful_steps loss num_samples logprobs_mean pos_advantage_mean neg_advantage_mean
    avg_score windows_processed reward/checksum kl entropy clipped_share tied_share logprob_gap
    seconds/sample seconds/reference seconds/update seconds/step
"""


@pytest.fixture(scope="module")
def finished(grpo, tmp_path_factory):
    output = tmp_path_factory.mktemp("finished") / "run"
    return ratoon.train(**grpo, method="sft+grpo", seed=3, output=output).output


def names(folder):
    return {path.name for path in folder.iterdir() if not path.name.startswith(".")}


def test_the_folder_holds_the_settings_the_record_the_weights_and_the_report(finished):
    assert names(finished) == {
        "adapter",
        "checkpoints",
        "config.toml",
        "evaluations",
        "metrics.jsonl",
        "report.html",
        "rollouts.jsonl",
        "run.json",
        "status.json",
    }
    assert names(finished / "adapter") >= {"adapter_config.json", "adapter_model.safetensors"}
    assert names(finished / "evaluations") == {"start.json", "sft.json", "grpo.json"}


def test_every_metrics_line_says_when_and_where_it_was_written(finished):
    lines = metrics(finished)

    assert [line["step"] for line in lines] == [1, 2, 3, 4]
    (run_id,) = {line["run_id"] for line in lines}
    assert re.fullmatch(r"\d{8}-\d{6}-[0-9a-f]{6}", run_id)
    assert all(datetime.fromisoformat(line["timestamp"]).tzinfo for line in lines)


def test_a_grpo_step_has_a_number_for_every_metric(finished):
    line = metrics(finished)[-1]

    assert [key for key in NUMBERS_OF_A_GRPO_STEP.split() if line.get(key) is None] == []
    assert line["neg_advantage_mean"] < 0 < line["pos_advantage_mean"]
    assert (line["num_samples"], line["tied_share"]) == (8, 0)


def test_a_metric_that_does_not_apply_is_null_and_not_zero(finished):
    supervised = metrics(finished)[0]
    assert [supervised[key] for key in ("avg_score", "kl", "tied_share")] == [None] * 3


def test_rollouts_hold_the_sampled_episodes_and_no_demonstrations(finished):
    assert [line["step"] for line in read_jsonl(finished / "rollouts.jsonl")] == [3] * 8 + [4] * 8


def test_the_report_has_curves_and_needs_no_other_file(finished):
    page = (finished / "report.html").read_text()
    assert "data-chart=" in page
    assert not re.search(r"<(script|link|img)\b[^>]*\b(src|href)=", page)


def test_the_saved_config_reproduces_the_run(finished, run):
    ratoon.train(finished / "config.toml", output=run)

    assert weights(run) == weights(finished)
    assert repeatable_metrics(run) == repeatable_metrics(finished)


def test_another_seed_gives_other_weights(finished, run):
    ratoon.train(finished / "config.toml", seed=4, output=run)
    assert weights(run) != weights(finished)


def test_the_saved_config_keeps_a_reward_weight_exactly(grpo):
    (saved,) = ratoon.dry_run(**grpo | {"reward": code("checksum:0.0000125")}).config.reward
    assert float(saved.rpartition(":")[2]) == 0.0000125


def test_only_the_latest_checkpoints_and_the_best_are_kept(grpo, run):
    steps = iter(range(1000))

    def falling(messages, reply, row):
        return -next(steps)

    settings = grpo | {"reward": falling, "steps": 5}
    result = ratoon.train(
        **settings, save_every=1, validate_every=1, keep_checkpoints=2, output=run
    )

    assert names(run / "checkpoints") == {"step-000001", "step-000004", "step-000005"}
    assert result.best_checkpoint == run / "checkpoints" / "step-000001"


def test_runs_without_an_output_get_a_folder_each(sft, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outputs = {ratoon.train(**sft).output for _ in range(2)}
    assert outputs == set(Path("runs").resolve().glob("chat-*"))
    assert len(outputs) == 2


@pytest.mark.parametrize("kept_in", ["adapter", "best_checkpoint"])
def test_the_chat_template_and_its_arguments_travel_with_the_weights(sft, tmp_path, run, kept_in):
    """Otherwise the adapter would later be asked in a format that it was not trained on."""
    template = tmp_path / "template.jinja"
    template.write_text("{% if enable_thinking is false %}Do not think.{% endif %}" + CHATML)
    result = ratoon.train(
        **sft, chat_template=template, chat_template_args={"enable_thinking": False}, output=run
    )
    scoring = {"task": "chat", "data": sft["data"], "split": "test", "precision": "float32"}
    scoring["adapter"] = getattr(result, kept_in)

    assert ratoon.evaluate(**scoring).score == pytest.approx(result.after, abs=1e-5)
    thinking = ratoon.evaluate(**scoring, chat_template_args={"enable_thinking": True})
    assert thinking.score != pytest.approx(result.after, abs=1e-3)
