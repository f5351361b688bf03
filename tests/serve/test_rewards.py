"""What the server keeps, and the rewards that follow."""

import json

import openai
import pytest

from ratoon.store.captures import Captures
from ratoon.store.database import StoreError
from tests.serve.support import CHAT, WEATHER, ask, captured, parroting, said, stream

CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'


def reward(served, **body):
    return served.http.post("/v1/rewards", json=body)


def test_a_call_is_a_trajectory_with_its_labels_and_later_its_reward(served, shared_url):
    labels = {"scenario": "q1", "window": "w1", "archetype": "trader", "app": "shop"}
    key = ask(served, f"See {CALL}", tools=[WEATHER], user="ada", metadata=labels).id
    assert captured(shared_url)[key].total_reward is None
    assert served.reward(0.5, completion_id=key).json()["new"]

    kept = captured(shared_url)[key]
    ((call,),) = (step.calls for step in kept.steps)
    assert (kept.agent_id, kept.window_id, kept.scenario_id) == ("ada", "w1", "q1")
    assert (kept.archetype, kept.total_reward) == ("trader", 0.5)
    assert (call.messages, call.tools, call.response) == (
        (*said(f"See {CALL}"),),
        (WEATHER,),
        "See",
    )
    assert call.tool_calls[0]["function"] == {"name": "weather", "arguments": {"city": "Oslo"}}
    assert call.extra["metadata"]["app"] == "shop"


def test_an_episode_is_one_trajectory_whether_or_not_its_calls_stream(served, shared_url):
    key = ask(served, "one", metadata={"episode": "game"}).id
    stream(served, "two", metadata={"episode": "game"})
    served.client.post("/rewards", body={"episode": "game", "reward": -2}, cast_to=object)
    kept = captured(shared_url)[key]
    assert [step.calls[0].response for step in kept.steps] == ["one", "two"]
    assert kept.total_reward == -2


def test_two_users_with_one_episode_label_are_rewarded_apart(served, shared_url):
    ada, bob = (ask(served, user=user, metadata={"episode": "1"}).id for user in ("ada", "bob"))
    assert reward(served, reward=1, episode="1").status_code == 409
    served.client.post(
        "/rewards", body={"episode": "1", "user": "bob", "reward": 1}, cast_to=object
    )
    kept = captured(shared_url)
    assert [(len(kept[key].steps), kept[key].total_reward) for key in (ada, bob)] == [
        (1, None),
        (1, 1),
    ]


def test_each_choice_has_a_reward_of_its_own(served, shared_url):
    key = stream(served, n=3)[1].id
    for choice in range(3):
        served.reward(choice, completion_id=key, choice=choice)
    kept = captured(shared_url)
    assert [kept[name].total_reward for name in (key, f"{key}-1", f"{key}-2")] == [0, 1, 2]


def test_a_reward_may_be_sent_again_but_not_changed(served):
    key = ask(served).id
    assert [served.reward(1, completion_id=key).json()["new"] for _ in "12"] == [True, False]
    refusal = reward(served, reward=2, completion_id=key)
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (409, "conflict")


@pytest.mark.parametrize(
    ("body", "status", "param"),
    [
        ('{"reward": 1, "completion_id": "unknown"}', 404, None),
        ('{"reward": 1, "episode": "\\u0000\' OR 1=1"}', 404, None),
        ('{"reward": 1, "completion_id": ""}', 400, "completion_id"),
        ('{"reward": 1}', 400, None),
        ('{"reward": 1, "episode": "e", "completion_id": "c"}', 400, None),
        ('{"reward": 1, "episode": "e", "score": 2}', 400, "score"),
        *(
            (f'{{"reward": {value}, "episode": "e"}}', 400, "reward")
            for value in ("NaN", "1e999", "1e300", "true", '"1"', "null", "9" * 400)
        ),
    ],
)
def test_a_bad_reward_is_refused(served, body, status, param):
    headers = {"Content-Type": "application/json"}
    refusal = served.http.post("/v1/rewards", content=body, headers=headers)
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (status, param)


def test_an_answer_is_not_finished_unless_it_is_kept(served, monkeypatch):
    def fail(*_):
        raise StoreError("The disk is full.")

    monkeypatch.setattr(Captures, "add", fail)
    with pytest.raises(openai.InternalServerError, match=r"503.*disk is full"):
        ask(served)
    events = served.http.post(CHAT, json={"messages": said("Hi"), "stream": True}).text
    assert "disk is full" in events
    assert '"stop"' not in events
    assert "[DONE]" not in events


def test_a_call_that_asks_not_to_be_stored_is_not(served):
    assert reward(served, reward=1, completion_id=ask(served, store=False).id).status_code == 404


def test_without_capture_no_store_is_made(tiny_model, store_url, tmp_path):
    with parroting(tiny_model, database_url=store_url, capture=False) as (served, _):
        ask(served)
    assert not list(tmp_path.iterdir())


def test_text_that_a_database_refuses_is_kept(tiny_model, database_url):
    body = json.dumps({"messages": said("a\0b\ud83d"), "user": "\0\ud83d"})
    with parroting(tiny_model, database_url=database_url) as (served, _):
        answer = served.http.post(CHAT, content=body, headers={"Content-Type": "application/json"})
        served.reward(1, completion_id=answer.json()["id"])
    (kept,) = captured(database_url).values()
    assert (kept.steps[0].calls[0].response, kept.total_reward) == ("a\0b\ufffd", 1)
