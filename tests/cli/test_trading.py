"""Training, scoring and sweeping on the market, as a user does."""

import json

import pytest

from ratoon.tasks.trading import builder
from ratoon.training.run import Run
from tests.market.worlds import snapshot, state


@pytest.fixture(autouse=True)
def few_scenarios(monkeypatch):
    monkeypatch.setattr(builder, "SIZES", {"train": 8, "validation": 2, "test": 24})


@pytest.fixture
def model(tiny_model):
    return ["--model", tiny_model, "--precision", "float32"]


@pytest.fixture
def short(model):
    return [*model, "--steps", 1, "--batch-size", 2, "--group-size", 4, "--validate-every", 0]


def test_a_run_reports_profit_beside_the_scripted_agents_and_eval_agrees(cli, short, run):
    trained = cli("train", "--task", "trading", *short, "--output", run, "--json")
    scored = cli(
        "eval", "--task", "trading", "--adapter", run / "adapter", "--precision", "float32"
    )

    result = json.loads(trained.out)
    informed = result["baselines"]["informed"]["value"]
    assert [stage["name"] for stage in result["stages"]] == ["start", "sft", "grpo"]
    assert (result["metric"], result["valid_format"]) == ("mean profit", 1)
    assert result["over_wait"]["value"] == pytest.approx(result["after"])
    assert result["share_of_informed"]["value"] == pytest.approx(result["after"] / informed)
    assert f"Mean profit (95% interval): {result['after']:.2f}" in scored.out
    for text in (scored.out, (run / "report.html").read_text()):
        assert f"informed {informed:.2f}" in text


def test_simulated_logs_can_be_trained_on(cli, model):
    agents = ["--agent", "informed", "--agent", "Random"]
    simulated = cli("simulate", *agents, "--episodes", 8, "--output", "logs", "--json")

    trained = cli(
        "train", "--task", "logs", "--data", "logs", *model, "--steps", 1, "--max-tokens", 4
    )

    assert json.loads(simulated.out).keys() >= {"mean_pnl", "interval"}
    assert (simulated.code, trained.code) == (0, 0)


def test_eval_plays_a_snapshot_and_training_holds_out_the_pool(cli, model, tmp_path):
    (tmp_path / "game.json").write_text(json.dumps(snapshot(state(), state())))
    flags = ["--task", "trading", "--snapshot", "game.json", *model, "--json"]

    assert json.loads(cli("eval", *flags).out)["n"] == 1
    problems = json.loads(cli("train", *flags, "--dry-run").out)["problems"]
    assert problems == {"train": 1, "validation": 2, "test": 24}


def test_scoring_the_snapshot_that_was_trained_on_says_so(cli, short, run, tmp_path, caplog):
    (tmp_path / "game.json").write_text(json.dumps(snapshot(state(), state())))
    flags = ["--task", "trading", "--snapshot", "game.json", "--eval-size", 2]
    cli("train", *flags, *short, "--method", "sft", "--output", run)

    cli("eval", *flags, "--adapter", run / "adapter", "--precision", "float32")

    assert "was trained on 1 of these 1 problems" in caplog.text
    assert str(tmp_path / "game.json") in (run / "config.toml").read_text()


def test_a_larger_test_can_be_asked_for(model, cli):
    finished = cli("train", "--task", "trading", "--eval-size", 30, *model, "--dry-run", "--json")

    assert json.loads(finished.out)["problems"]["test"] == 30


def test_a_sweep_goes_on_past_a_failure_reports_it_and_can_be_resumed(cli, short, run, monkeypatch):
    execute = Run.execute

    def failing(run):
        if run.plan.config.archetype == "trader":
            raise ZeroDivisionError("no room")
        return execute(run)

    flags = ["sweep", "--archetype", "trader,Degen", *short, "--method", "grpo", "--eval-size", 4]
    with monkeypatch.context() as patched:
        patched.setattr(Run, "execute", failing)
        failed = cli(*flags, "--output", run)
    refused = cli(*flags, "--output", run)
    resumed = cli(*flags, "--output", run, "--resume", "--json")

    assert (failed.code, refused.code, resumed.code) == (1, 2, 0)
    assert "trader failed: ZeroDivisionError: no room" in failed.out
    assert all(word in failed.out for word in ("degen", "Bet size", "Trades a turn"))
    assert json.loads(resumed.out) == json.loads((run / "summary.json").read_text())
    adapters = [
        run / name / "adapter" / "adapter_model.safetensors" for name in ("trader", "degen")
    ]
    assert adapters[0].read_bytes() != adapters[1].read_bytes()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            ["train", "--task", "logs", "--no-constrain"],
            "it is for --task classify or should-respond or trading",
        ),
        (["train", "--task", "should-respond", "--difficulty", "hard"], "it is for --task trading"),
        (["train", "--task", "trading", "--judge-model", "m"], "--judge-model does not apply"),
        (["train", "--task", "trading", "--eval-data", "f"], "--eval-data does not apply"),
        (["train", "--task", "trading", "--lookback-hours", "2"], "no logs are read"),
        (["train", "--task", "trading", "--archetype", "whale"], "no archetype 'whale'"),
        (["eval", "--task", "trading", "--eval-size", "1001"], "only 1000 test scenarios"),
        (["sweep", "--archetype", "trader,whale"], "no archetype 'whale'"),
        (["sweep", "--task", "should-respond"], "--archetype does not apply"),
    ],
)
def test_a_setting_that_cannot_work_is_a_usage_error(cli, flags, message, tmp_path):
    finished = cli(*flags)

    assert finished.code == 2
    assert message in finished.err
    assert not any(tmp_path.iterdir())
