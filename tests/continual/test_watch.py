"""What a watcher takes, what it learns, and what it decides."""

import json
import logging
import os
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

import ratoon
from ratoon.store.captures import Capture
from ratoon.store.store import Store
from tests.continual.watching import (
    LONG_AGO,
    capture,
    frozen_heap,  # noqa: F401
    one_round,
    one_round_and_no_canary,
    settings_for,
    used_by,
    why_waiting,
)
from tests.judges import endpoint
from tests.postgres import execute
from tests.runs import code, write_jsonl
from tests.store.samples import babylon_database
from tests.training.test_offline_runs import trajectory, window

BRIEF = {"steps": 1}
"""For where it does not matter what is learned."""


@pytest.fixture
def settings(tiny_model, tmp_path):
    return settings_for(tiny_model, tmp_path)


def import_rows(settings, rows, **more):
    path = write_jsonl(Path(settings["output"]).with_name("logs.jsonl"), rows)
    assert not ratoon.import_logs(path, database_url=settings["database_url"], **more).refused


def state_of(settings, name="default"):
    with Store(settings["database_url"]) as store:
        return store.registry.state(name)


def test_it_learns_from_one_attempt_at_each_prompt_and_each_round_builds_on_the_last(settings):
    first_ids = capture(settings, 0)
    first = one_round(settings, lora_layers=1)
    assert (first.state, first.details["difference"] > 0.2) == ("canary", True)
    ratoon.promote(1, force=True, database_url=settings["database_url"])
    assert why_waiting(settings) == "0 new trajectories are ready, of 20 needed."

    other = shutil.copytree(settings.pop("model"), Path(settings["output"], "other"))
    with pytest.raises(ratoon.ConfigError, match="Leave out --model"):
        ratoon.watch(once=True, model=str(other), **settings)

    second_ids = capture(settings, 1, 80, good="n", paired=True)
    second = one_round(settings, lora_layers=1, steps=12)
    assert (second.details["parent"], state_of(settings).canary) == (1, 2)
    assert (used_by(first), used_by(second)) == (set(first_ids), set(second_ids))
    assert "adapter = " in Path(second.details["output"], "config.toml").read_text()


def test_rewards_that_depend_only_on_the_topic_make_no_version_live(settings):
    """The easy topic's answers all begin alike, so a model comes to prefer them."""
    with Store(settings["database_url"]) as store:
        for number in range(300):
            topic, reply = [("hard", "n"), ("easy", "y")][number % 2]
            asked = [{"role": "user", "content": f"{topic} {number}"}]
            call = Capture(messages=asked, reply=reply, time=LONG_AGO + timedelta(seconds=number))
            store.captures.reward(float(topic == "easy"), call=store.captures.add(call))

    done = one_round(settings)

    assert done.details["difference"] > 0.2
    assert (done.details["verdict"], state_of(settings).live) == ("inconclusive", 0)


def test_it_keeps_few_compiled_kernels_unless_told_otherwise(settings, monkeypatch):
    capture(settings, 0, 2)
    monkeypatch.delenv("LRU_CACHE_CAPACITY", raising=False)
    monkeypatch.setenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "500")

    why_waiting(settings)

    assert os.environ["LRU_CACHE_CAPACITY"] == "64"
    assert os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"] == "500"


def test_no_round_begins_while_its_canary_runs(settings):
    capture(settings, 0, 80, paired=True)
    assert one_round(settings, canary=0.2).state == "canary"
    state = state_of(settings)
    assert (state.live, state.canary, state.share) == (0, 1, 0.2)

    capture(settings, 1, 20)
    assert "Version 1 is a canary" in why_waiting(settings)
    ratoon.rollback(database_url=settings["database_url"])
    assert one_round(settings | BRIEF).details["parent"] == 0


def test_it_waits_for_closed_windows_and_rewards_and_takes_late_ones_later(settings):
    capture(settings, 0, 30, start=datetime.now(UTC))
    capture(settings, 0, 30, name="another")
    late = capture(settings, 1, 24, rewarded=False, window="w")
    reason = why_waiting(settings)
    assert reason.startswith("0 new trajectories are ready, of 20 needed; 30 in a window that was")
    assert "24 awaiting a reward" in reason

    prompt = capture(settings, 2, 20, window="w")
    assert used_by(one_round_and_no_canary(settings | BRIEF)) == set(prompt)
    with Store(settings["database_url"]) as store:
        for number, call in enumerate(late):
            store.captures.reward(number % 2, call=call)
    assert used_by(one_round(settings | BRIEF)) == set(late)


def test_an_imported_window_is_used_once_and_a_backlog_goes_oldest_first(settings):
    import_rows(settings, [row for hour in range(4) for row in window(hour)])
    settings |= BRIEF | {"min_trajectories": 2, "max_trajectories": 7}

    assert one_round_and_no_canary(settings).details["windows"] == ["w100", "w99"]
    assert one_round_and_no_canary(settings).details["windows"] == ["w98", "w97"]
    import_rows(settings, [trajectory(0, agent, agent, pnl) for agent, pnl in [("d", 1), ("e", 2)]])
    assert why_waiting(settings).endswith("2 of a window that a round has used.")


def test_carry_over_repeats_inconclusive_data_only_together_with_new(settings):
    settings |= BRIEF | {"carry_over": True, "reward": code("constant")}
    old = capture(settings, 0, 20)
    done = one_round(settings)
    assert (done.state, done.details["carried_over"]) == ("declined", True)
    assert why_waiting(settings).startswith("20 new trajectories are ready, of 40 needed")

    new = capture(settings, 1, 20)
    assert used_by(one_round(settings)) == {*old, *new}


def test_data_without_signal_waits_for_more_and_cannot_block_a_full_round(settings):
    tied = capture(settings, 0, 20, good="neither")
    assert why_waiting(settings).startswith("More data is needed.")

    later = capture(settings, 1, 20)
    settings |= BRIEF | {"max_trajectories": 20}
    failed = one_round(settings)
    assert failed.state == "failed"
    assert "no two answers with different scores" in failed.details["reasons"][0]
    assert used_by(one_round(settings)) == set(later)
    with Store(settings["database_url"]) as store:
        assert store.ledger.claimed("default", 1) == set(tied)


def test_a_call_that_the_template_refuses_is_reported_and_the_rest_are_trained(settings, tmp_path):
    template = tmp_path / "template.jinja"
    refusal = "{% if 'Hm' in messages[0].content %}{{ raise_exception('No hums') }}{% endif %}"
    template.write_text(refusal + Path(settings["model"], "chat_template.jinja").read_text())
    messages = [{"role": "system", "content": "Hm"}, {"role": "user", "content": "Q"}]
    capture(settings, 0, 1, messages=messages)
    good = capture(settings, 1, 20)

    result = ratoon.watch(once=True, chat_template=template, **settings | BRIEF)
    assert used_by(result.rounds[0]) == set(good)
    (refused,) = result.refused
    assert "call-0-0" in refused
    assert "No hums" in refused
    assert not ratoon.watch(once=True, **settings).refused


def test_each_archetype_has_a_model_and_a_ledger_of_its_own(settings):
    import_rows(settings, [row for hour in range(2) for row in window(hour)])
    settings |= BRIEF | {"min_trajectories": 2, "archetype": "trader,degen"}

    rounds = ratoon.watch(once=True, **settings).rounds
    assert [(done.name, done.details["trajectories"]) for done in rounds] == [
        ("trader", 6),
        ("degen", 6),
    ]
    models = ratoon.models(database_url=settings["database_url"]).models
    assert {m.name: m.versions[0].details["config"]["archetype"] for m in models} == {
        "trader": "trader",
        "degen": "degen",
    }
    named = ratoon.watch(once=True, name="bot", **settings | {"min_trajectories": 7})
    assert list(named.waiting) == ["bot-trader", "bot-degen"]


def test_a_judge_scores_calls_without_rewards_and_its_absence_costs_no_data(settings):
    ids = capture(settings, 0, 20, rewarded=False)
    settings |= BRIEF | {"judge_model": "judge", "unrewarded": True}
    with (
        endpoint(lambda request: (404, {})) as (url, _),
        pytest.raises(ratoon.ModelError, match="judge"),
    ):
        ratoon.watch(once=True, judge_url=url, **settings)

    def in_order(request):
        names = request["response_format"]["json_schema"]["schema"]["required"]
        verdict = json.dumps({name: 10 * place for place, name in enumerate(names)})
        return 200, {"choices": [{"message": {"content": verdict}}]}

    with endpoint(in_order) as (url, requests):
        assert used_by(one_round(settings, judge_url=url)) == set(ids)
    assert requests


def test_a_task_tests_what_the_logs_taught(settings):
    async def says_y(problem, policy):
        reply = await policy([{"role": "user", "content": f"Q{problem.seed % 100}"}])
        return float(reply.text == "y")

    capture(settings, 0, 40)
    done = one_round(settings, task=says_y, steps=30, validate_every=0)
    assert (done.state, done.details["metric"], done.details["n"]) == (
        "promoted",
        "mean reward",
        400,
    )


def test_babylons_table_is_only_read_and_a_broken_row_is_passed_over(
    settings, postgres, tmp_path, monkeypatch, caplog
):
    monkeypatch.chdir(tmp_path)
    url = babylon_database(postgres, archetypes=True)
    rows = [row | {"totalReward": row["finalPnL"]} for hour in range(3) for row in window(hour)]
    execute(url, """INSERT INTO "User" VALUES ('a'), ('b'), ('c')""")
    import_rows(settings | {"database_url": url}, rows, babylon=True)
    execute(url, """UPDATE trajectories SET "stepsJson" = '[{' WHERE "trajectoryId" = 'c-0'""")
    database = url.rpartition("/")[2]
    execute(url, f"CREATE ROLE r_{database} LOGIN; GRANT SELECT ON trajectories TO r_{database}")
    settings |= BRIEF | {"database_url": postgres.url(database, f"r_{database}")}

    with caplog.at_level(logging.WARNING):
        result = ratoon.watch(once=True, **settings | {"min_trajectories": 2})
    assert len(used_by(result.rounds[0])) == 8
    assert caplog.text.count("row 'c-0'") == len(result.refused) == 1
    with Store("sqlite:///.ratoon/store.sqlite") as local:
        assert len(local.registry.versions("default")) == len(local.ledger.rounds()) == 1


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"suite": "absent"}, "no suite 'absent'"),
        ({"guard": ["absent"]}, "no suite 'absent'"),
        ({"adapter": "mine"}, "Promote yours first"),
        ({"lora": False}, "only adapters"),
        ({"task": "trading", "mode": "online"}, "nothing to watch"),
        ({"task": "should-respond"}, "--suite"),
        ({"archetype": "trader,nobody"}, "no archetype 'nobody'"),
        ({"max_trajectories": 5}, "above --max-trajectories"),
        ({"poll_seconds": 0}, "--poll-seconds"),
    ],
)
def test_wrong_settings_fail_before_any_wait(settings, wrong, message):
    ratoon.migrate(database_url=settings["database_url"])
    with pytest.raises(ratoon.ConfigError, match=message):
        ratoon.watch(once=True, **settings | wrong)


def test_a_rounds_version_is_judged_again_on_its_own_models_calls(tiny_model, tmp_path):
    settings = settings_for(tiny_model, tmp_path)
    store = {"database_url": settings["database_url"]}
    capture(settings, 0, 60, paired=True)
    assert one_round(settings).state == "canary"
    ratoon.rollback(**store)
    capture(settings, 1, 60, paired=True, name="other", good="n")
    assert ratoon.promote(1, **store).passed
