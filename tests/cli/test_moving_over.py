"""The flags, profiles and variables of ``@elizaos/training``."""

import json
import os
from unittest import mock

import pytest

from ratoon.integrations.elizaos.old_trainer import RETIRED, RETIRED_BY_COMMAND, translate


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        yield


def resolved(finished):
    assert finished.code == 0, finished.err
    return json.loads(finished.out)["config"]


def test_renamed_flags_work_and_say_so(cli, tiny_model, chats):
    old = ["--base-model", tiny_model, f"--input={chats}", "--iters", 7, "--no-validate"]
    finished = cli("train", "--task", "chat", *old, "--dry-run", "--json")
    config = resolved(finished)
    assert (config["model"], config["data"]) == (tiny_model, str(chats))
    assert (config["sft_steps"], config["validate_every"]) == (7, 0)
    assert "--iters is read as --steps" in finished.err


def test_each_retired_flag_says_what_replaced_it(train):
    for flag, advice in RETIRED.items():
        finished = train(flag)
        assert finished.code == 2
        assert advice in " ".join(finished.err.split())


def test_a_profile_lies_under_the_flags(train, tmp_path):
    (folder := tmp_path / "config" / "profiles").mkdir(parents=True)
    profile = {"name": "L4", "model": "other", "batch_size": 3, "max_token_length": 512}
    (folder / "l4.json").write_text(json.dumps(profile | {"training_gpu": "1", "notes": ""}))
    finished = train("--profile", "l4", "--dry-run", "--json")
    config = resolved(finished)
    assert (config["sft_batch_size"], config["max_length"]) == (3, 512)
    assert "profile" not in config
    assert "CUDA_VISIBLE_DEVICES" in finished.err

    assert "which has l4" in " ".join(train("--profile", "12gb").err.split())
    (folder / "l4.json").write_text('{"batch_size": 0}')
    assert "l4.json: batch_size" in train("--profile", "l4").err


def test_the_environment_beats_env_local_which_beats_env(cli, tmp_path):
    (tmp_path / ".env").write_text("\ufeffA=env\nB=env\nexport TINKER_API_KEY='tml-secret'\r\n")
    (tmp_path / ".env.local").write_text("A=local\nB=local\nDATABASE_URL=nonsense")
    os.environ["B"] = "set"
    finished = cli("doctor", "--json")
    assert (os.environ["A"], os.environ["B"]) == ("local", "set")
    checks = {check["name"]: check["ok"] for check in json.loads(finished.out)["checks"]}
    assert (checks["tinker"], checks["mlx"], checks["database"]) == (True, True, False)
    assert "tml-secret" not in finished.out + finished.err


def test_a_variable_that_is_not_read_says_so(train):
    os.environ["JUDGE_MODEL"] = "gpt-4o-mini"
    assert "JUDGE_MODEL is not read" in train("--dry-run").err


def test_resume_with_a_path_says_what_replaced_it(train, tmp_path):
    assert "--resume takes no path" in " ".join(train("--resume", tmp_path).err.split())


def test_doctor_makes_no_store(cli, tmp_path):
    assert cli("doctor").code == 0
    assert not (tmp_path / ".ratoon").exists()


@pytest.mark.parametrize("command", RETIRED_BY_COMMAND)
def test_the_flags_of_the_other_scripts_say_what_replaced_them(cli, command):
    for flag, advice in RETIRED_BY_COMMAND[command].items():
        finished = cli(command, *flag.split())
        assert finished.code == 2
        assert advice in " ".join(finished.err.split())


def test_a_flag_is_translated_only_for_its_own_command():
    ranking = ["score", "--input", "logs.jsonl", "--model=judge"]
    assert translate(ranking) == ["score", "--data", "logs.jsonl", "--judge-model", "judge"]
    for words in (["import", "--verbose"], ["watch", "--mode", "hybrid", "--model", "m"]):
        assert translate(words) == words
