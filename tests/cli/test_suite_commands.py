"""Saving, scoring and dumping a suite, as a user does."""

import json

import pytest

from tests.runs import code, read_jsonl, write_jsonl

ESCAPE = "\x1b]0;title\x07"


@pytest.fixture
def model(tiny_model):
    return ["--model", tiny_model, "--precision", "float32"]


@pytest.fixture
def task(tmp_path):
    """Chats of two archetypes, whose reward fails on every other row."""
    rows = [
        {"prompt": f"Q{n}", "number": n, "archetype": "degen" if n < 12 else ESCAPE}
        for n in range(24)
    ]
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    reward = code("raising_on_odd_rows")
    return ["--task", "chat", "--data", data, "--reward", reward, "--max-tokens", 4]


def test_a_suite_is_saved_scored_and_listed_with_its_failure_rate(cli, task, model, tmp_path):
    empty = cli("suites")
    saved = cli("suites", "nightly", "--save", *task)
    first = cli("eval", "--suite", "nightly", *model, "--dump", "dump")
    second = json.loads(cli("eval", "--suite", "nightly", *model, "--json").out)

    assert "No suite is saved yet" in empty.out
    assert "Suite nightly: 24 problems of chat" in saved.out
    assert first.code == 0
    assert all(text in first.out for text in ("with 50.0% failed", "is the baseline", "degen"))
    assert "\x1b" not in first.out
    assert sum("error" in row for row in read_jsonl(tmp_path / "dump" / "failed.jsonl")) == 12
    assert (second["n"], second["failed"], second["failure_rate"]) == (12, 12, 0.5)
    low, high = second["by_archetype"]["degen"]["interval"]
    assert low < second["by_archetype"]["degen"]["score"] < high
    assert second["suite"]["runs"][1]["over_baseline"]["gain"] == 0
    assert json.loads(cli("suites", "--json").out)["suites"] == [second["suite"]]
    assert cli("suites", "nightly").out.count("50.0%") == 2
    assert "nightly" in cli("suites").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["eval", "--suite", "other"], "no suite 'other'"),
        (["suites", "other"], "which has: s."),
        (["eval", "--suite", "s", "--seed", "1"], "fixes --seed"),
        (["eval", "--suite", "s", "--task", "trading"], "no longer the same"),
        (["eval", "--suite", "s", "--pair-gap", "1"], "--pair-gap needs --dump"),
        (["eval", "--suite", "s", "--dump", "."], "is not empty"),
        (["eval", "--suite", "s", "--dump", "d", "--success-at", "0"], "could be both"),
        (["eval", "--task", "should-respond", "--baseline"], "needs --suite"),
        (["eval", "--task", "should-respond", "--database-url", "sqlite://"], "does not apply"),
        (["eval", "--task", "should-respond", "--samples", "2", "--temperature", "0"], "the same"),
        (["suites", "t", "--task", "trading"], "--task is for a new suite"),
        (["suites", "--save", "--task", "trading"], "needs a name"),
        (["suites", "../t", "--save", "--task", "trading"], "needs a name"),
        (["suites", "t", "--save", "--task", "trading", "--model", "m"], "no part of a suite"),
        (["suites", "t", "--save", "--task", code("counting"), "--split", "train"], "held-out"),
    ],
)
def test_what_cannot_work_is_a_usage_error_that_stores_nothing(
    cli, task, model, arguments, message
):
    cli("suites", "s", "--save", *task)

    finished = cli(*arguments, *(model if arguments[0] == "eval" else []))

    assert (finished.code, message in finished.err) == (2, True), finished.err
    (suite,) = json.loads(cli("suites", "--json").out)["suites"]
    assert suite["runs"] == []


@pytest.mark.parametrize("flags", [["--dump", "d"], ["--samples", "2"]])
def test_a_loss_draws_no_answers_to_dump_or_repeat(cli, chats, model, flags):
    finished = cli("eval", "--task", "chat", "--data", chats, *model, *flags)

    assert finished.code == 2
    assert "loss per token draws no answers" in finished.err
