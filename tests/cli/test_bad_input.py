"""Bad input gets a message and an exit code: 2 for a usage error, 1 for a job that failed."""

import json
import sqlite3
from contextlib import closing

import pytest

from tests import user_code
from tests.runs import USER_CODE, code, contents


@pytest.fixture
def refused(monkeypatch, tmp_path):
    """Checks a refusal, which must come before the model loads and before a run's folder."""
    monkeypatch.setattr(
        "ratoon.backends.torch.backend.TorchBackend.__init__",
        lambda *_: pytest.fail("The model was loaded."),
    )

    def refused(finished, exit_code, *phrases):
        assert (finished.code, finished.out) == (exit_code, ""), finished.err
        assert "Traceback" not in finished.err
        assert [phrase for phrase in phrases if phrase not in finished.err] == [], finished.err
        assert not (tmp_path / "runs").exists()

    return refused


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--stepz", "3"], "--stepz"),
        (["--steps", "many"], "many"),
        (["--lr", "nan"], "lr"),
        (["--lr", "0"], "--lr: input should be greater than 0"),
        (["--reward-range", "5", "1"], "--reward-range: value error, give the least"),
        (["--method", "ppo"], "ppo"),
        (["--chat-template-args", "{enable_thinking"], "chat-template-args"),
        (["--steps", "2", "--epochs", "1"], "--steps or --epochs, not both"),
        (["--method", "grpo"], "GRPO needs a reward"),
        (["--reset-adapter"], "needs --adapter"),
        (["--steps", "2", "a.toml", "stray"], "No flag comes before: stray"),
        (["absent.jsonl"], "Data goes after --data"),
        (["--output", f"{__file__}/run"], "is a file, so nothing can be written under it"),
        (["--resume"], "--resume needs the run's folder"),
        (["--format-only"], "it is for --task should-respond"),
        (["--wandb-entity", "team"], "needs --wandb-project"),
        (["--reward", "letters"], "use file.py:name"),
        (["--reward", "absent.py:letters"], "absent.py does not exist"),
        (["--reward", code("leters")], "defines no 'leters'. It has: letters"),
        (["--reward", code("short_of_arguments")], "a function of (messages, reply, row)"),
        (["--reward", code("letters"), "--reward", code("letters:2")], "Two rewards are called"),
    ],
)
def test_a_wrong_flag_is_a_usage_error(train, refused, flags, message):
    refused(train(*flags), 2, message)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--task"),
        (["--task", "chess"], "'chess' is not a task"),
        (["--task", "chat"], "needs --data"),
        (["--task", code("letters")], "neither a ratoon.Task nor an `async def"),
    ],
)
def test_a_missing_or_unknown_task_is_a_usage_error(cli, tiny, refused, flags, message):
    refused(cli("train", *tiny, *flags), 2, message)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lora_rnak = 4", "lora_rnak: no such setting; did you mean lora_rank?"),
        ("group_size = 0", "group_size: input should be greater than or equal to 1"),
        ("[train]\nsteps = 2", "remove the line [train]"),
        ("steps = ", "is not valid TOML"),
        ("lora-rank = 4\nlora_rank = 8", "gives a setting twice"),
    ],
)
def test_a_bad_config_is_a_usage_error_that_names_the_file(train, refused, tmp_path, text, message):
    file = tmp_path / "bad.toml"
    file.write_text(text)
    refused(train(file), 2, str(file), message)


def test_a_flag_out_of_range_is_named_as_it_was_typed(train, refused):
    refused(train("--group-size", 0), 2, "--group-size", "greater than or equal to 1")


def test_a_missing_config_is_a_usage_error(train, refused):
    refused(train("absent.toml"), 2, "Cannot read the config absent.toml")


@pytest.mark.parametrize("command", ["train", "eval"])
def test_a_missing_model_folder_is_named(cli, chats, refused, tmp_path, command):
    finished = cli(command, "--task", "chat", "--data", chats, "--model", tmp_path / "absent")
    refused(finished, 1, f"The model folder {tmp_path / 'absent'} does not exist")


def test_a_folder_that_holds_no_model_is_named(cli, refused, tmp_path):
    refused(cli("chat", "--model", tmp_path), 1, f"Cannot load the model '{tmp_path}'")


def test_an_adapter_given_as_the_model_is_recognised(cli, sft_run, refused):
    refused(cli("chat", "--model", sft_run.adapter), 1, "Pass it as --adapter")


def test_an_adapter_made_for_another_model_is_refused(cli, chats, tiny_models, sft_run, refused):
    flags = "--model", tiny_models("wide"), "--adapter", sft_run.adapter
    finished = cli("train", "--task", "chat", "--data", chats, *flags)
    refused(finished, 1, f"made for {tiny_models('llama')}", f"not fit {tiny_models('wide')}")


def test_the_rank_of_a_given_adapter_cannot_change(train, sft_run, refused):
    refused(train("--adapter", sft_run.adapter, "--lora-rank", 4), 2, "--lora-rank", "is 16")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no usable row"),
        ('{"riddle": "Why?"}\n{broken\n', "data.jsonl:1: needs 'messages', 'prompt'"),
        ('{"prompt": "A", "response": "B", "score": 0.1}\n', "1 below the minimum score"),
        ('{"prompt": "A", "response": "B"}\n', "No problem is left to train on"),
        ('{"prompt": "A"}\n{"prompt": "B"}\n', "no answer to imitate"),
    ],
)
def test_a_file_with_nothing_to_train_on_says_why(cli, tiny, refused, tmp_path, text, message):
    (tmp_path / "data.jsonl").write_text(text)
    refused(cli("train", "--task", "chat", "--data", "data.jsonl", *tiny), 1, message)


def test_held_out_rows_that_cannot_be_scored_are_refused(train, refused, tmp_path):
    (tmp_path / "held.jsonl").write_text('{"prompt": "A"}\n')
    refused(train("--eval-data", "held.jsonl"), 1, "no answer to imitate")


def test_a_reward_that_raises_is_named_with_its_file_and_line(train, refused):
    line = user_code.raising.__code__.co_firstlineno + 1
    finished = train("--reward", code("raising"))
    refused(finished, 1, "KeyError: 'no such field'", f"{USER_CODE}:{line}")


def test_a_reward_file_that_fails_to_load_is_named_with_its_line(train, refused, tmp_path):
    (tmp_path / "broken.py").write_text("\nimport no_such_package\n")
    refused(train("--reward", "broken.py:score"), 2, "no_such_package", "broken.py:2")


def test_a_reward_file_that_exits_when_imported_is_no_success(train, refused, tmp_path):
    (tmp_path / "script.py").write_text("raise SystemExit(0)")
    refused(train("--reward", "script.py:score"), 2, "script.py exited as it was imported")


def test_a_task_that_forgets_to_await_the_model_is_warned_of(cli, tiny, tmp_path):
    (tmp_path / "mine.py").write_text("async def play(problem, policy):\n    return 1.0\n")
    finished = cli("eval", "--task", "mine.py:play", "--eval-size", 2, *tiny)
    assert "never asked the model" in finished.err


def test_a_mistyped_adapter_is_said_not_to_exist(cli, tiny, refused):
    refused(cli("chat", *tiny, "--adapter", "default@lvie"), 1, "does not exist", "NAME@live")


def test_a_chat_template_with_a_syntax_error_is_named_with_its_line(cli, tiny, refused, tmp_path):
    (tmp_path / "bad.jinja").write_text("\n{{ messages }")
    refused(cli("chat", *tiny, "--chat-template", "bad.jinja"), 1, "Line 2 of the chat template")


def test_a_database_given_as_data_is_recognised(cli, tiny, refused):
    with closing(sqlite3.connect("store.db")) as database:
        database.execute("CREATE TABLE t (x)")
    refused(cli("train", "--task", "chat", "--data", "store.db", *tiny), 1, "--database-url")


def test_a_sweep_does_not_go_into_a_single_run(cli, tiny, sft_run, refused):
    refused(cli("sweep", *tiny, "--output", sft_run.output, "--resume"), 2, "a single run")


def test_an_existing_run_is_left_untouched(train, sft_run, refused):
    before = contents(sft_run.output)
    refused(train("--output", sft_run.output), 2, "never overwritten", "--resume")
    assert contents(sft_run.output) == before


@pytest.mark.parametrize("flags", [[], ["--resume"]])
def test_a_folder_of_other_files_is_left_untouched(train, run, refused, flags):
    run.mkdir()
    (run / "config.toml").write_text("mine = true")

    refused(train("--output", run, *flags), 2, "already exists")
    assert contents(run) == {run / "config.toml": b"mine = true"}


def test_a_partly_refused_file_still_trains_but_exits_with_1(cli, tiny, chats, tmp_path, run):
    (tmp_path / "data.jsonl").write_text(chats.read_text() + "{broken\n")
    flags = "--data", "data.jsonl", "--steps", 1, "--output", run, "--json"

    finished = cli("train", "--task", "chat", *tiny, *flags)

    assert finished.code == 1
    (refusal,) = json.loads(finished.out)["refused"]
    assert "data.jsonl:31" in refusal
    assert refusal in finished.err
    assert (run / "adapter" / "adapter_model.safetensors").exists()
