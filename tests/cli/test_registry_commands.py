import json

from ratoon.store.database import LOCAL_URL
from ratoon.store.store import Store
from tests.runs import code, write_jsonl


def test_promote_list_and_roll_back(cli, sft_run):
    assert "no models" in cli("models").out
    started = cli("promote", sft_run.output, "--canary", "0.25")
    assert started.code == 0
    assert "Version 1 of default is the canary, with 25% of the users." in started.out
    promoted = cli("promote", "1", "--force", "--json")
    assert (promoted.code, json.loads(promoted.out)["live"]) == (0, 1)

    listed = cli("models").out
    assert all(text in listed for text in ("live", "chat", "is the canary"))
    assert cli("rollback").out == "Version 1 of default is rolled back. The base model is live.\n"
    [model] = json.loads(cli("models", "--json").out)["models"]
    assert [change["action"] for change in model["history"]] == ["canary", "promote", "rollback"]
    again = cli("rollback")
    assert (again.code, "Nothing to roll back" in again.err) == (1, True)


def test_a_decline_exits_with_1_and_force_shows_in_the_history(cli, sft_run, tmp_path):
    few = write_jsonl(tmp_path / "few.jsonl", [{"prompt": "Hi"}])
    promote = ["promote", sft_run.output, "--data", few, "--name", "[red]x", "--task", "chat"]
    promote += ["--reward", code("letters"), "--max-tokens", 2]
    declined = cli(*promote)
    assert (declined.code, "--reward-range" in declined.out) == (1, True)
    assert cli(*promote, "--force").code == 0
    assert "Version 1 of [red]x is live, by force." in cli("models", "--name", "[red]x").out


def test_mistakes_are_named(cli, sft_run):
    mistakes = [
        (["rollback", "--name", "absent"], 1, "no model 'absent'"),
        (["models", "--name", "absent"], 1, "no model 'absent'"),
        (["promote", sft_run.output, "--canary", "10"], 2, "--canary"),
        (["promote"], 2, "CANDIDATE"),
    ]
    for arguments, status, message in mistakes:
        finished = cli(*arguments)
        assert (finished.code, finished.out, message in finished.err) == (status, "", True)


def test_the_base_that_is_listed_is_not_that_of_a_declined_version(cli, sft_run):
    with Store(LOCAL_URL) as store:
        registry = store.registry
        first, second = (registry.register("default", sft_run.adapter, base) for base in "ab")
        registry.decline(second, {})
        registry.promote(first, against=0)
    assert cli("models").out.startswith("Model default, on a\n")
