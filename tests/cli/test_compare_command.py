"""The ``compare`` command."""

import json

import pytest


@pytest.fixture
def compare(cli, new_chats):
    flags = ["--task", "chat", "--data", new_chats, "--precision", "float32"]
    return lambda *arguments: cli("compare", *arguments, *flags)


def test_it_names_both_sides_in_its_table_and_its_verdict(compare, sft_run):
    finished = compare("base", sft_run.output)

    assert finished.code == 0
    assert "A: base model" in finished.out
    assert f"B ({sft_run.output}) is better than A (base model): B's gain" in finished.out


def test_its_json_is_about_b_and_a_worse_b_is_no_failure(compare, sft_run):
    finished = compare(sft_run.adapter, "base", "--json")

    result = json.loads(finished.out)
    assert (finished.code, result["verdict"], result["winner"]) == (0, "worse", "a")
    assert result["conclusion"].startswith("B (base) is worse")
    assert result["interval"][0] < result["difference"] < result["interval"][1] < 0


def test_too_few_problems_give_no_verdict_and_say_how_many_would(compare, sft_run):
    result = json.loads(compare("base", sft_run.adapter, "--eval-size", 3, "--json").out)

    assert (result["verdict"], result["interval"], result["needed"]) == ("inconclusive", None, 183)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["base", "base"], 2, "there is no adapter"),
        (["base", "MODEL"], 2, "there is no adapter"),
        (["base", "runs/frist"], 2, "no folder runs/frist"),
        (["MODEL", "localhost:8080/v1"], 2, "begins with http://"),
        (["MODEL", ""], 2, "cannot be empty"),
        (["MODEL", "./missing"], 1, "./missing does not exist"),
        (["MODEL", "."], 1, "not the folder of a run, an adapter or a model"),
        (["MODEL", "bot@2"], 1, "no model 'bot'"),
        (["MODEL", "http://me:hunter2@127.0.0.1/v1#m"], 2, "with no password"),
        (["MODEL", "http://127.0.0.1:9/v1#m"], 2, "which an endpoint does not give"),
        (["MODEL", "MODEL", "--adapter", "x"], 2, "--adapter does not apply"),
        (["MODEL", "MODEL", "--model", "x"], 2, "neither side is one"),
        (["MODEL", "MODEL", "--concurrency", "0"], 2, "--concurrency"),
    ],
)
def test_bad_input_gets_a_message(compare, tiny_model, arguments, code, message):
    finished = compare(*(tiny_model if word == "MODEL" else word for word in arguments))

    assert (finished.code, finished.out) == (code, "")
    assert message in finished.err
    assert "hunter2" not in finished.err
