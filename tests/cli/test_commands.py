import io
import json
import subprocess
import sys
import tomllib

import pytest

import ratoon
from tests.runs import code, metrics


def resolved(finished):
    assert finished.code == 0, finished.err
    return json.loads(finished.out)["config"]


def test_train_ends_with_its_verdict_and_where_the_results_are(train, run, new_chats):
    finished = train("--eval-data", new_chats, "--steps", 6, "--lr", 0.01, "--output", run)

    assert finished.code == 0
    assert "Better: loss per token went from" in finished.out
    assert f"Weights: {run / 'adapter'}" in finished.out
    assert f"Report: {run / 'report.html'}" in finished.out
    assert "Training (sft) 6/6" in finished.err


def test_train_json_holds_the_adapter_the_scores_and_the_gain(train, run, new_chats):
    result = json.loads(
        train("--eval-data", new_chats, "--steps", 6, "--output", run, "--json").out
    )

    assert result["adapter"] == str(run / "adapter")
    assert result["gain"] == pytest.approx(result["before"] - result["after"])
    assert 0 < result["interval"][0] < result["gain"] < result["interval"][1]


@pytest.mark.parametrize("reward", ["printing", "printing_in_a_child"])
def test_what_a_reward_prints_stays_out_of_the_json(train, reward):
    finished = train("--reward", code(reward), "--steps", 1, "--group-size", 2, "--json")

    assert json.loads(finished.out)["after"] == 1
    assert "scoring a reply" in finished.err


def test_resume_needs_only_the_folder(cli, train, run):
    train("--steps", 1, "--output", run)

    assert cli("train", "--output", run, "--resume", "--steps", 3).code == 0
    assert [line["step"] for line in metrics(run)] == [1, 2, 3]


def test_a_dry_run_prints_the_resolved_config_and_writes_nothing(train, run, tmp_path):
    finished = train("--epochs", 2, "--batch-size", 10, "--output", run, "--dry-run")

    assert finished.code == 0
    assert tomllib.loads(finished.out)["sft_steps"] == 6
    assert "22 train, 2 validation, 6 test" in finished.out
    assert list(tmp_path.iterdir()) == []


def test_flags_override_the_config_file_and_leave_the_rest_of_it(train, tmp_path):
    file = tmp_path / "config.toml"
    file.write_text("seed = 1\nlora_rank = 4\nscale_rewards = false")

    config = resolved(train(file, "--seed", 0, "--scale-rewards", "--dry-run", "--json"))

    assert (config["seed"], config["scale_rewards"], config["lora_rank"]) == (0, True, 4)


def test_chat_template_arguments_are_json(train):
    arguments = '{"enable_thinking": false}'
    config = resolved(train("--chat-template-args", arguments, "--dry-run", "--json"))
    assert config["chat_template_args"] == {"enable_thinking": False}


def test_rewards_may_be_repeated(train):
    rewards = "--reward", code("letters"), "--reward", code("number:0.5")

    first, second = resolved(train(*rewards, "--dry-run", "--json"))["reward"]

    assert first == code("letters")
    assert second.startswith(code("number:0.5"))


@pytest.mark.parametrize("stops", [["</response>", "\n"], ["[END]"], ['{"done": 1}', "---"]])
def test_stop_strings_may_be_repeated_and_are_taken_as_typed(train, stops):
    flags = [word for stop in stops for word in ("--stop", stop)]
    assert resolved(train(*flags, "--dry-run", "--json"))["stop"] == stops


def test_eval_scores_the_whole_file_with_an_interval(cli, tiny, chats):
    finished = cli(
        "eval", "--task", "chat", "--data", chats, *tiny, "--reward", code("number"), "--json"
    )

    result = json.loads(finished.out)
    assert (result["score"], result["n"], result["failed"]) == (14.5, 30, 0)
    assert result["interval"] == pytest.approx([11.21, 17.79], abs=0.01)


def test_eval_shows_a_confusion_table_where_there_are_labels(cli, tiny):
    finished = cli("eval", "--task", "should-respond", "--no-view", *tiny, "--eval-size", 6)

    assert finished.code == 0
    assert "NONE" in finished.out
    assert "Balanced accuracy (95% interval): 0.0%" in finished.out
    assert "Valid format: 0.0%" in finished.out


def test_chat_answers_piped_input_with_the_adapter(cli, tiny, sft_run, monkeypatch):
    settings = {"precision": "float32", "max_tokens": 4}
    trained = ratoon.Conversation(adapter=sft_run.adapter, **settings).say("Q1\nQ2")
    monkeypatch.setattr("sys.stdin", io.StringIO("Q1\nQ2\n"))

    finished = cli("chat", *tiny, "--adapter", sft_run.adapter)

    assert (finished.code, finished.out) == (0, trained + "\n")
    assert trained.startswith("y")


def test_chat_can_take_each_line_as_a_turn(cli, tiny, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("One\n\nTwo\n"))

    finished = cli("chat", *tiny, "--system", "Be brief.", "--lines", "--json")

    messages = json.loads(finished.out)["messages"]
    assert [m["role"] for m in messages] == ["system", "user", "assistant", "user", "assistant"]
    assert [m["content"] for m in messages if m["role"] == "user"] == ["One", "Two"]


def test_doctor_says_what_the_machine_can_run(cli):
    checks = {check["name"]: check for check in json.loads(cli("doctor", "--json").out)["checks"]}

    assert checks["cpu"]["ok"]
    assert "torch" in checks["packages"]["detail"]
    table = cli("doctor")
    assert table.code == 0
    assert "cuda" in table.out


@pytest.mark.parametrize(
    ("arguments", "slow"),
    [
        (["-c", "import ratoon"], {"pydantic", "numpy"}),
        (["-m", "ratoon", "--help"], {"pydantic", "cyclopts", "rich"}),
        (["-m", "ratoon", "watch", "--help"], {"numpy", "sqlalchemy", "httpx"}),
    ],
)
def test_importing_and_asking_for_help_load_nothing_slow(arguments, slow):
    command = [sys.executable, "-X", "importtime", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr

    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "ratoon" in imported
    assert not imported & {"torch", "transformers", "peft", *slow}
