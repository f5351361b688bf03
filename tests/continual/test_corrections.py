"""The rounds that teach a served model its corrections."""

from pathlib import Path

import pytest

import ratoon
from ratoon.store.store import Store
from tests.continual.watching import (  # noqa: F401
    capture,
    frozen_heap,
    one_round,
    settings_for,
    used_by,
    why_waiting,
)
from tests.dashboard.dashboards import Reader, add_version
from tests.runs import write_jsonl
from tests.serving import serving


@pytest.fixture
def settings(tiny_model, tmp_path):
    return settings_for(tiny_model, tmp_path)


@pytest.fixture
def store(settings):
    with Store(settings["database_url"]) as store:
        yield store


def answers(settings, *prompts):
    where = {name: settings[name] for name in ("model", "database_url", "precision")}
    with serving(**where, capture=False, temperature=0, max_tokens=4) as served:
        ask = served.client.chat.completions.create
        replies = (ask(model="default", messages=[{"role": "user", "content": p}]) for p in prompts)
        return [reply.choices[0].message.content for reply in replies]


def test_a_spent_call_is_learned_again_and_a_rollback_stands(settings, store, cli, tmp_path):
    ids = capture(settings, hour=0, count=4, user="ada")
    store.ledger.advance(store.ledger.begin("default", ids, "training"), "declined", finish=True)
    store.corrections.add(ids[0], "corrected", "ok")
    store.corrections.add(ids[1], "bad")
    store.corrections.add(ids[2], "corrected", "zz", is_test=True)
    store.corrections.add(ids[3], "corrected", "long " * 9000)

    reader = Reader(store, tmp_path)
    assert "has used it yet" in reader.read(f"/call?id={ids[0]}")

    result = ratoon.watch(once=True, **settings)

    [done], [refused] = result.rounds, result.refused
    assert done.state == "promoted"
    assert "follows 2 of 2 corrections" in done.details["result"]
    assert "passes 0 of 1 kept for tests" in done.details["result"]
    assert ids[3] in refused
    assert answers(settings, "Q0.0") == ["ok"]
    assert store.calls.get(ids[2]).is_tested
    assert not Path(done.details["output"]).exists()
    page = reader.read("/models", "default")
    assert f"live {done.details['result']} Round 2 corrections 2 corrections" in page
    assert "is gone" not in page
    assert "It follows 2 of 2" in cli("models", "--database-url", settings["database_url"]).out
    fates = [reader.read(f"/call?id={key}") for key in ids]
    assert "default@1 was trained on it, and follows it. That version is live." in fates[0]
    assert "default@1 was tested on it, and does not follow it." in fates[2]
    traces = ratoon.forget(user="ada", dry_run=True, database_url=settings["database_url"]).traces
    assert [version.version for version in traces.versions] == [1]
    for _ in range(2):
        assert why_waiting(settings).startswith("0 new trajectories")
        if store.registry.state("default").live:
            ratoon.rollback(database_url=settings["database_url"])


def test_a_round_of_rewards_leaves_it_out_and_what_that_undoes_is_learned_again(settings, store):
    ids = capture(settings, hour=0, count=40)
    store.corrections.add(ids[0], "corrected", "n")
    assert one_round(settings, lr=0.004).state == "promoted"

    of_rewards = one_round(settings, steps=12)
    assert used_by(of_rewards) == set(ids[1:])
    store.registry.promote(store.registry.version("default", 2), against=1)
    assert answers(settings, "Q0.0") != ["n"]

    again = one_round(settings)
    assert again.details["parent"] == 2
    assert "follows 1 of 1 corrections, against 0" in again.details["result"]


def test_a_correction_of_a_guards_question_is_a_test(settings, store, tmp_path):
    ids = capture(settings, hour=0, count=2)
    rows = [{"prompt": f"Q0.{n}", "response": "yes"} for n in range(1, 20)]
    write_jsonl(data := tmp_path / "chats.jsonl", rows)
    ratoon.suites("kept", save=True, task="chat", data=data, database_url=settings["database_url"])
    for key in ids:
        store.corrections.add(key, "corrected", "no")

    done = one_round(settings, guard="kept")

    assert "follows 1 of 1 corrections" in done.details["result"]
    assert [one.is_test for one in store.corrections.current()] == [False, True]
    assert done.state == "declined"
    assert done.details["reasons"] == [
        "On the suite kept, it is not shown to be as good as version 0."
    ]
    assert "was declined. On the suite kept" in Reader(store, tmp_path).read(f"/call?id={ids[0]}")


def test_corrections_say_that_they_wait_for_a_canary(settings, store, tmp_path):
    [key] = capture(settings, hour=0, count=1)
    store.corrections.add(key, "bad")
    add_version(store, "default", tmp_path / "adapter")
    version = store.registry.register("default", tmp_path / "adapter", str(settings["model"]))
    store.registry.promote(version, against=0, share=0.5)

    assert "Waiting for the canary to end: 1 correction." in why_waiting(settings)
