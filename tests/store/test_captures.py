import json
import math
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from ratoon.core.errors import DataError
from ratoon.store import captures as captured
from ratoon.store.database import ConflictError, NotFoundError
from ratoon.store.records import Entry
from ratoon.store.store import Store
from tests.postgres import Cluster
from tests.store.samples import AWKWARD, NOON, at_once, capture, logged

WRITER = """
import itertools, sys
from ratoon.store.captures import Capture
from ratoon.store import Store
captures = Store(sys.argv[1]).captures
for n in itertools.count():
    call = captures.add(Capture(messages=[{"role": "user", "content": "Hi"}], reply=str(n)))
    captures.reward(n, call=call)
    print(call, n, flush=True)
"""


def trajectories(store):
    return {item.id: item.trajectory for item in store.read()}


def replies(trajectory):
    return [call.response for step in trajectory.steps for call in step.calls]


def test_the_calls_of_an_episode_are_one_trajectory_whose_outcome_is_its_reward(store):
    tool = {"type": "function", "function": {"name": "add", "parameters": {}}}
    used = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    labels = {"episode": "e", "user": "ada", "scenario": "sums", "time": NOON}
    first = store.captures.add(capture("", tools=[tool], tool_calls=[used], **labels))
    last = store.captures.add(capture("Two.", episode="e", user="ada", scenario="other"))
    waiting = Entry(first, "default/2026-01-01T12:00:00Z", "sums", None, NOON, 2, True, False)
    assert list(store.entries()) == [waiting._replace(served_by="default", awaits_reward=True)]
    assert trajectories(store)[first].total_reward is None

    assert store.captures.reward(0.0, call=last)
    assert list(store.entries()) == [waiting._replace(served_by="default")]
    [whole] = trajectories(store).values()
    assert (whole.total_reward, whole.agent_id, replies(whole)) == (0.0, "ada", ["", "Two."])
    assert whole.steps[0].calls[0].tools == (tool,)
    assert whole.steps[0].calls[0].tool_calls[0]["function"]["arguments"] == {"a": 1}


@pytest.mark.parametrize("label", ["1", "\N{GRINNING FACE}" * 256], ids=["short", "longest"])
def test_users_who_choose_one_label_each_have_their_own_episode(store, label):
    users = ["ada", "bob", None, "cy"]
    calls = [capture(f"{user} {n}", episode=label, user=user) for n in (1, 2) for user in users]
    firsts = list(map(store.captures.add, calls))[: len(users)]
    with pytest.raises(ConflictError, match="Several users"):
        store.captures.reward(9, episode=label)
    for wrong in ({"episode": label}, {"call": firsts[0]}):
        with pytest.raises(NotFoundError, match="of the user 'eve'"):
            store.captures.reward(9, user="eve", **wrong)
    for reward, user in enumerate(users):
        whose = {"episode": label, "user": user} if user else {"call": firsts[reward]}
        store.captures.reward(reward, **whose)

    found = trajectories(store)
    assert [(replies(found[first]), found[first].total_reward) for first in firsts] == [
        ([f"{user} 1", f"{user} 2"], reward) for reward, user in enumerate(users)
    ]
    assert {json.loads(item.text)["metadata"]["episode"] for item in store.read()} == {label}


def test_a_repeat_changes_nothing_and_a_contradiction_is_refused(store):
    call = capture(episode="e")
    assert store.captures.add(call) == store.captures.add(call)
    with pytest.raises(ConflictError, match="Another call"):
        store.captures.add(capture("Other.", id=call.id))
    assert store.captures.reward(1, episode="e")
    assert not store.captures.reward(1.0, call=call.id)
    with pytest.raises(ConflictError, match=r"reward 1\.0 already"):
        store.captures.reward(2, episode="e")
    with pytest.raises(NotFoundError, match="No episode"):
        store.captures.reward(1, episode=call.id)
    assert [(replies(t), t.total_reward) for t in trajectories(store).values()] == [(["Hello."], 1)]


def test_a_call_after_the_reward_or_beyond_the_limit_stands_alone(store, monkeypatch):
    store.captures.add(capture(episode="rewarded"))
    store.captures.reward(1, episode="rewarded")
    late = store.captures.add(capture("Late.", episode="rewarded"))
    monkeypatch.setattr(captured, "MAX_RECORD_CHARS", 2000)
    long = [store.captures.add(capture("x" * 1000, episode="full")) for _ in range(2)]
    found = trajectories(store)
    assert [(len(found[i].steps), found[i].total_reward) for i in (late, *long)] == [(1, None)] * 3
    store.captures.reward(2, call=late)
    assert [found.reward for found in store.captures.rewards("default")] == [1]


def test_bad_input_names_its_field_and_writes_nothing(tmp_path):
    with Store(f"sqlite:///{tmp_path}/store.sqlite") as store:
        for value in (math.nan, math.inf, 10**400, True, "1", None):
            with pytest.raises(DataError, match=r"^reward: "):
                store.captures.reward(value, call="c")
        for ids in ({}, {"call": "c", "episode": "e"}):
            with pytest.raises(DataError, match="either"):
                store.captures.reward(1, **ids)
        faults = {
            "user": {"user": "u" * 257},
            "episode": {"episode": ""},
            "role": {"messages": [{"content": "Hi"}]},
            "is empty": {"messages": []},
            "longer than": {"reply": "x" * 10**7},
        }
        for text, fields in faults.items():
            with pytest.raises(DataError, match=text):
                store.captures.add(capture(**fields))
    assert not list(tmp_path.iterdir())


def test_text_that_postgres_refuses_is_captured(store):
    for n, text in enumerate(AWKWARD):
        store.captures.add(capture(text, user=text, episode=text, scenario=text, name=text))
        store.captures.reward(n, episode=text)
        assert [(r.user, r.reward) for r in store.captures.rewards(text)] == [(text, n)]
    calls = [json.loads(item.text)["steps"][0]["llmCalls"][0] for item in store.read()]
    assert {call["response"] for call in calls} == set(AWKWARD)


def test_a_canary_hears_only_of_later_trajectories_that_one_arm_answered(store):
    canary = {"arm": "canary", "version": 2}
    calls = [
        capture(episode="early", time=NOON - timedelta(seconds=1)),
        capture(episode="mixed"),
        capture(episode="mixed", **canary),
        capture(episode="recorded", arm=None),
        capture(episode="other", name="other"),
        capture(episode="live", user="ada"),
        capture(episode="canary", user="bob", **canary),
        capture(episode="unrewarded"),
    ]
    for call in calls:
        store.captures.add(call)
    for reward, episode in enumerate(["canary", "live", "early", "mixed", "recorded", "other"]):
        store.captures.reward(reward, episode=episode)
    found = [rewarded[1:] for rewarded in store.captures.rewards("default", NOON)]
    assert found == [("canary", 2, "bob", 0), ("live", 0, "ada", 1)]
    now = datetime.now(UTC)
    store.captures.reward(9, episode="unrewarded")
    assert [found.reward for found in store.captures.rewards("default", NOON, now)] == [9]


def test_a_capture_that_is_written_out_and_imported_again_is_a_duplicate(store):
    call = store.captures.add(capture())
    [item] = store.read()
    assert store.add([item, logged("other")]) == {"other": None}
    assert store.compare([item]) == {call: None}


def test_many_writers_to_a_new_store_lose_nothing(store, database_url):
    def write(own, writer):
        for n in range(5):
            own.captures.add(capture(f"{writer}.{n}", episode="shared"))
            own.captures.reward(n, call=own.captures.add(capture()))

    assert at_once(database_url, write, 6) == [None] * 6
    [shared] = [t for t in trajectories(store).values() if t.total_reward is None]
    assert sorted(replies(shared)) == [f"{writer}.{n}" for writer in range(6) for n in range(5)]
    assert sorted(r.reward for r in store.captures.rewards("default")) == sorted([*range(5)] * 6)


def test_of_rival_rewards_one_is_acknowledged_and_it_is_the_one_kept(store, database_url):
    calls = [store.captures.add(capture(episode="e")) for _ in range(4)]
    outcomes = at_once(database_url, lambda own, n: own.captures.reward(n, call=calls[n]), 4)
    assert sum(isinstance(outcome, ConflictError) for outcome in outcomes) == 3
    assert trajectories(store)[calls[0]].total_reward == outcomes.index(True)


def test_what_a_killed_writer_acknowledged_is_kept(store, database_url):
    command = [sys.executable, "-c", WRITER, database_url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as writer:
        lines = [writer.stdout.readline() for _ in range(20)]
        writer.kill()
        lines += [line for line in writer.stdout if line.endswith("\n")]
    kept = trajectories(store)
    assert all(kept[call].total_reward == int(n) for call, n in map(str.split, lines))


def test_what_a_crashed_server_acknowledged_is_kept():
    with Cluster() as cluster, Store(cluster.url()) as store:
        call = store.captures.add(capture())
        store.captures.reward(0.5, call=call)
        cluster.crash()
        cluster.start()
        assert trajectories(store)[call].total_reward == 0.5
