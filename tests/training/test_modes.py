"""A live task that learns from logs, alone or beside its own play."""

import json
import shutil
from pathlib import Path

import pytest

import ratoon
from tests.runs import code, metrics, repeatable_metrics, weights, write_jsonl
from tests.training.test_offline_runs import window

SAY_Y = f"{Path(__file__).with_name('online_tasks.py')}:say_y"


@pytest.fixture(autouse=True)
def _no_ratio_in_the_environment(monkeypatch):
    monkeypatch.delenv("HYBRID_ONLINE_RATIO", raising=False)


@pytest.fixture(scope="module")
def live(sft, tmp_path_factory):
    """A task that pays for y, with logs of it. Two of their groups are of held-out scenarios."""
    scenarios = [*(f"train-{n}" for n in range(6)), "validation-1", "test-199"]
    rows = [row for hour, name in enumerate(scenarios) for row in window(hour, scenarioId=name)]
    data = write_jsonl(tmp_path_factory.mktemp("logs") / "logs.jsonl", rows)
    return sft | {"task": SAY_Y, "data": data, "eval_size": 4, "purpose": ["action"]}


def trained_windows(run):
    pinned = json.loads((run / "run.json").read_text())["trajectories"]
    return {int(name.split("-")[1]) for name in pinned}


@pytest.mark.parametrize(
    "form", [{}, {"method": "sft", "top_share": 0.3}, {"mode": "hybrid", "group_size": 2}], ids=str
)
def test_what_paid_in_the_logs_is_learned_and_tested_in_the_live_task(live, run, caplog, form):
    result = ratoon.train(**live | {"mode": "offline", "steps": 20} | form, output=run)

    assert (result.summary()["metric"], result.before, result.after) == ("mean reward", 0, 1)
    assert trained_windows(run) == set(range(6))
    assert "their scenario is held out: 2." in caplog.text


@pytest.mark.parametrize(
    ("form", "metric"),
    [
        ({"method": "dpo"}, "margin"),
        ({"offline": "resample", "reward": code("checksum"), "group_size": 2}, "reward/checksum"),
    ],
)
def test_the_other_offline_forms_train_without_playing_the_task(live, run, form, metric):
    result = ratoon.train(**live, **form, mode="offline", output=run)

    assert metrics(run)[-1][metric]
    assert {trial.problem[:5] for trial in result.evidence.last.trials} == {"test-"}


@pytest.mark.parametrize("form", [{}, {"offline": "resample", "reward": code("checksum")}], ids=str)
def test_a_hybrid_run_from_the_store_resumes_exactly_although_more_logs_arrived(
    live, tmp_path, monkeypatch, form
):
    url, whole, cut = f"sqlite:///{tmp_path / 'store.db'}", tmp_path / "whole", tmp_path / "cut"
    ratoon.import_logs(live["data"], database_url=url)
    settings = {"data": None, "steps": 5, "batch_size": 2, "group_size": 3, "save_every": 3}
    monkeypatch.setenv("HYBRID_ONLINE_RATIO", "0.3")
    ratoon.train(**live | settings, **form, mode="hybrid", database_url=url, output=whole)
    shutil.copytree(whole, cut)
    shutil.rmtree(cut / "checkpoints" / "step-000005")
    ratoon.import_logs(write_jsonl(tmp_path / "later.jsonl", window(23)), database_url=url)
    monkeypatch.setenv("HYBRID_ONLINE_RATIO", "0.9")

    ratoon.train(output=cut, resume=True)

    assert [line["online/groups"] for line in metrics(whole)] == [1, 0, 1, 0, 1]
    assert weights(cut) == weights(whole)
    assert repeatable_metrics(cut) == repeatable_metrics(whole)


def test_the_ratio_comes_from_the_flag_then_the_environment_then_the_default(live, monkeypatch):
    def ratio(**given):
        return ratoon.dry_run(**live, mode="hybrid", **given).config.hybrid_online_ratio

    assert ratio() == 0.2
    monkeypatch.setenv("HYBRID_ONLINE_RATIO", " 0.5 ")
    assert (ratio(), ratio(hybrid_online_ratio=0)) == (0.5, 0)
    monkeypatch.setenv("HYBRID_ONLINE_RATIO", "20")
    with pytest.raises(ratoon.ConfigError, match=r"HYBRID_ONLINE_RATIO .* less than or equal to 1"):
        ratio()


@pytest.mark.parametrize(("ratio", "steps"), [(0, 3), (0.5, 6)])
def test_a_hybrid_epoch_lasts_until_the_logs_have_gone_round(live, ratio, steps):
    settings = live | {"steps": None, "epochs": 1, "batch_size": 2, "hybrid_online_ratio": ratio}

    assert ratoon.dry_run(**settings, mode="hybrid").config.grpo_steps == steps


@pytest.mark.parametrize("task", [SAY_Y, "logs"], ids=["live", "logs"])
def test_resampling_by_the_rules_alone_is_warned_of(live, caplog, task):
    ratoon.dry_run(**live | {"task": task, "method": "grpo"}, mode="offline", offline="resample")

    assert "scores only the form of an answer" in caplog.text


def test_a_broken_log_is_reported_with_the_result(live, tmp_path):
    data = tmp_path / "logs.jsonl"
    data.write_text(live["data"].read_text() + "{broken\n")

    (refused,) = ratoon.dry_run(**live | {"data": data}, mode="hybrid").refused

    assert "logs.jsonl:25" in refused


def test_logs_that_are_all_held_out_are_refused(live, tmp_path):
    data = write_jsonl(tmp_path / "logs.jsonl", window(0, scenarioId="test-0"))

    with pytest.raises(ratoon.DataError, match="No logs are left to train on"):
        ratoon.dry_run(**live | {"data": data}, mode="offline")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hybrid_online_ratio": 0.5}, "needs --mode hybrid"),
        ({"mode": "hybrid", "hybrid_online_ratio": 1.5}, "--hybrid-online-ratio"),
        ({"mode": "hybrid", "task": "logs"}, "no world to play in"),
        ({"mode": "offline", "task": "chat"}, "reads no logs"),
        ({"mode": "hybrid", "method": "sft"}, "--method sft does not"),
        ({"mode": "hybrid", "reward": code("checksum")}, "only --offline resample"),
    ],
)
def test_a_mode_that_makes_no_sense_is_refused(live, settings, message):
    with pytest.raises(ratoon.ConfigError, match=message):
        ratoon.dry_run(**live | settings)


def test_trading_learns_in_every_mode_and_is_tested_on_the_same_worlds(
    tiny_model, tmp_path, caplog
):
    logs = tmp_path / "logs"
    for split in ("train", "test"):
        ratoon.simulate(agent=["informed", "random"], episodes=2, split=split, output=logs / split)
    shared = {"task": "trading", "model": tiny_model, "precision": "float32", "steps": 1}
    shared |= {"batch_size": 2, "eval_size": 2, "validate_every": 0}
    live = {"method": "grpo", "group_size": 2}
    forms = {
        "online": live,
        "offline": {"data": logs},
        "hybrid": live | {"data": logs, "hybrid_online_ratio": 0.5},
    }

    results = [
        ratoon.train(**shared, **form, mode=mode, output=tmp_path / mode)
        for mode, form in forms.items()
    ]

    assert {result.summary()["metric"] for result in results} == {"mean profit"}
    assert len({tuple(t.problem for t in r.evidence.last.trials) for r in results}) == 1
    assert len({result.before for result in results}) == 1
    assert len(json.loads((tmp_path / "hybrid" / "run.json").read_text())["trajectories"]) == 4
    assert "marked for evaluation: 2." in caplog.text
    for mode, name in [("offline", "pos_advantage_mean"), ("hybrid", "offline/pos_advantage_mean")]:
        assert metrics(tmp_path / mode)[0][name] == pytest.approx(0.5**0.5)  # and not in money
