"""One config on each backend."""

import json
import signal
from pathlib import Path

import pytest

import ratoon
from ratoon.config import plugins
from tests.judges import endpoint
from tests.runs import write_jsonl
from tests.training.test_offline_runs import window


def column(folder, name):
    return [json.loads(line)[name] for line in (folder / "metrics.jsonl").read_text().splitlines()]


def train_until(step, **settings):
    def interrupt(activity, done, total, detail=""):
        if activity == "Training (grpo)" and done == step:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(ratoon.RunInterruptedError):
        ratoon.train(**settings, progress=interrupt)


def on_torch(settings, adapter):
    eval_set = {name: settings[name] for name in ("task", "data", "reward") if name in settings}
    return ratoon.evaluate(
        **eval_set, adapter=adapter, precision="float32", max_tokens=4, split="test"
    ).score


@pytest.fixture
def remote(on_tinker):
    return {"backend": "tinker", "precision": None, "lora_rank": 8, "validate_every": 0}


def test_a_run_on_mlx_is_the_run_on_torch_and_may_move_there(grpo, tmp_path):
    settings = grpo | {"method": "sft+grpo", "steps": 3, "lr": 1e-3, "entropy_bonus": 0.01}
    expected = ratoon.train(**settings, output=tmp_path / "cpu")
    own = ratoon.train(**settings | {"backend": "mlx"}, output=tmp_path / "mlx")
    assert own.after == expected.after == on_torch(settings, own.adapter)
    train_until(1, **settings | {"backend": "mlx"}, output=tmp_path / "moved")
    moved = ratoon.train(output=tmp_path / "moved", resume=True, backend="cpu")
    for run in (own, moved):
        assert column(run.output, "avg_score") == column(expected.output, "avg_score")
        losses = column(expected.output, "loss")
        assert column(run.output, "loss") == pytest.approx(losses, abs=1e-3)


def test_a_lagging_sampler_is_synced_on_time_and_resumes_exactly(grpo, tmp_path):
    settings = grpo | {"steps": 5, "weight_sync_interval": 3}
    whole = ratoon.train(**settings, output=tmp_path / "whole").output
    assert [gap < 1e-3 for gap in column(whole, "logprob_gap")] == [True, False, False, True, False]
    train_until(2, **settings, output=tmp_path / "broken")
    resumed = ratoon.train(output=tmp_path / "broken", resume=True).output
    assert column(resumed, "loss") == column(whole, "loss")


def test_grpo_on_tinker_syncs_and_resumes_as_one_run(grpo, remote, tmp_path):
    settings = grpo | remote | {"steps": 3, "weight_sync_interval": 2, "eval_size": 2}
    whole = ratoon.train(**settings, output=tmp_path / "whole").output
    assert [gap < 1e-3 for gap in column(whole, "logprob_gap")] == [True, False, True]
    assert column(whole, "kl")[0] == pytest.approx(0, abs=1e-5)
    train_until(1, **settings, output=tmp_path / "broken")
    with pytest.raises(ratoon.ConfigError, match="cannot move to or from a hosted backend"):
        ratoon.train(output=tmp_path / "broken", resume=True, backend="cpu")
    resumed = ratoon.train(output=tmp_path / "broken", resume=True).output
    assert column(resumed, "loss") == pytest.approx(column(whole, "loss"), abs=1e-3)


def test_judged_windows_from_postgresql_train_on_tinker(sft, remote, postgres, tmp_path, run):
    url = postgres.new_database()
    logs = write_jsonl(tmp_path / "logs.jsonl", [r for hour in range(10) for r in window(hour)])
    ratoon.import_logs(logs, database_url=url)
    settings = sft | remote | {"task": "logs", "data": None, "database_url": url, "steps": 4}
    example = Path(__file__).parents[2] / "examples" / "tinker_judge.toml"
    with endpoint() as (judge, requests):
        result = ratoon.train(example, **settings, lookback_hours=1e6, judge_url=judge, output=run)
    assert len(requests) >= 10
    assert result.gain > 0
    assert not any(b"tml-local" in path.read_bytes() for path in run.rglob("*") if path.is_file())


def test_a_dry_run_on_tinker_checks_the_model_and_counts_tokens(grpo, remote, tiny_models):
    settings = grpo | remote | {"kl_weight": 0.0}
    tokens = ratoon.dry_run(**settings).tokens
    episodes, tested = 2 * 2 * 4, 2 * 6
    assert tokens.sample == 4 * (episodes + tested)
    assert 21 * (episodes + tested) <= tokens.prefill <= 22 * (episodes + tested)
    assert 25 * episodes <= tokens.train <= 26 * episodes
    with pytest.raises(ratoon.ModelError, match="Tinker does not offer"):
        ratoon.dry_run(**settings | {"model": tiny_models("wide")})


def test_a_tasks_defaults_give_way_to_tinkers_limits(tiny_model, remote, caplog):
    config = ratoon.dry_run(task="trading", model=tiny_model, method="grpo", **remote).config
    assert (config.optimizer, config.constrain, config.lora_layers) == ("adamw", False, None)
    assert (config.lora_alpha, config.entropy_bonus, config.grpo_lr) == (32, 0, 1e-4)
    assert "--optimizer muon" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backend": "mlx", "lora": False}, "MLX cannot run with --no-lora"),
        ({"backend": "tinker", "lora_alpha": 16}, "Tinker cannot run with --lora-alpha 16"),
        ({"backend": "tinker", "temperature": 0.7}, "Tinker cannot run with --temperature 0.7"),
        ({"backend": "tinker"}, "needs TINKER_API_KEY"),
        ({"sampler": "vllm", "weight_sync_interval": 2}, "vLLM cannot run with --weight-sync"),
        ({"sampler": "vllm"}, "uv tool install vllm"),
    ],
)
def test_what_cannot_run_is_refused_before_loading(grpo, settings, message, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(ratoon.ConfigError, match=message):
        ratoon.dry_run(**grpo | {"precision": None} | settings)


@pytest.mark.parametrize("backend", ["mlx", "tinker"])
def test_a_missing_extra_names_its_fix(backend, monkeypatch):
    monkeypatch.setattr(plugins, "find_spec", lambda _: None)
    with pytest.raises(ratoon.ConfigError, match=rf"pip install 'ratoon\[{backend}\]'"):
        ratoon.Conversation(backend=backend)


def test_a_run_whose_data_had_a_relative_path_resumes(grpo, run, monkeypatch):
    monkeypatch.chdir(grpo["data"].parent)
    train_until(1, **grpo | {"data": grpo["data"].name}, output=run)
    assert ratoon.train(output=run, resume=True).gain is not None
