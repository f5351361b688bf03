"""Playing against an endpoint, which here is a script on loopback or a real llama.cpp."""

import json
from functools import partial

import pytest

from ratoon.core.backend import Sampling
from ratoon.core.episodes import Problem
from ratoon.core.errors import ServiceError
from ratoon.core.task import Reply
from ratoon.evaluation.evaluator import Evaluator
from ratoon.rollout.client import run_agent
from ratoon.rollout.remote import Endpoint, RemotePlayer
from ratoon.services import openai_server
from ratoon.tasks.own import FunctionTask
from tests.judges import endpoint
from tests.llama_cpp import llama_server

SAMPLING = Sampling(24, 0.7, 0.9, ("END",))
PROBLEMS = [Problem(str(n)) for n in range(4)]
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}


def says(content, finish_reason="stop", **fields):
    message = {"content": content, **fields}
    return 200, {"choices": [{"message": message, "finish_reason": finish_reason}]}


def user(text):
    return [{"role": "user", "content": text}]


async def length(problem, policy):
    return len((await policy(user(problem.id))).text)


def play(loop, url, episode=length, problems=PROBLEMS, size=1, key=""):
    player = RemotePlayer(FunctionTask(episode), Endpoint(url, "m", key, 2), SAMPLING, loop)
    return [episode for group in player.play(problems, size, 0) for episode in group.episodes]


PARTS = [
    {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]},
    {"type": "text", "text": "Yes"},
]


@pytest.mark.parametrize(
    ("answer", "text"),
    [
        (says(PARTS), "Yes"),
        (
            says("Put </think> after <think>.", reasoning_content="Hm"),
            "Put </think> after <think>.",
        ),
        (says("<think>Hm</think>Yes", reasoning_content="Hm"), "Yes"),
        (says(None, reasoning="Hm"), ""),
    ],
)
def test_reasoning_is_kept_apart_and_a_stop_within_it_cuts_the_reply_off(loop, answer, text):
    with endpoint(lambda _: answer) as (url, _):
        (episode,) = play(loop, url, problems=PROBLEMS[:1])

    assert episode.messages[-1] == Reply(text, reasoning="Hm").message
    assert episode.turns[0].cut_off == (not text)


def test_each_rollout_has_its_own_seed_and_the_same_one_every_time(loop):
    with endpoint(lambda _: says("abc", "length")) as (url, requests):
        first = play(loop, url, size=2)
        play(loop, url, size=2)

    assert [(e.reward, e.turns[0].cut_off) for e in first] == [(3, True)] * 8
    assert first[0].messages == (*user("0"), {"role": "assistant", "content": "abc"})
    seeds = [{request["seed"] for request in half} for half in (requests[:8], requests[8:])]
    assert len(seeds[0]) == 8
    assert seeds[0] == seeds[1]
    sent = {"model": "m", "max_tokens": 24, "temperature": 0.7, "top_p": 0.9, "stop": ["END"]}
    assert requests[0].items() >= sent.items()


@pytest.mark.parametrize(
    "failure",
    [
        (500, "down"),
        (400, {"error": {"message": "too long"}}),
        (200, "<html>"),
        (200, {"choices": []}),
        (200, {"choices": [{}]}),
    ],
    ids=str,
)
def test_a_failed_request_costs_one_rollout_and_is_not_an_empty_answer(loop, failure):
    """Pitfall 17."""
    with endpoint(lambda r: failure if r["messages"] == user("2") else says("ab")) as (url, _):
        episodes = play(loop, url)

    assert [episode.reward for episode in episodes] == [2, 2, None, 2]
    assert url in episodes[2].error


def test_a_refused_key_ends_the_play_and_is_not_repeated(loop):
    with (
        endpoint(lambda r: (401, {"error": {"message": f"bad {r['authorization']}"}})) as (url, _),
        pytest.raises(ServiceError, match=r"401: 'bad Bearer \*\*\*'"),
    ):
        play(loop, url, key="sk-secret")


def test_a_rate_limit_costs_no_rollout_and_a_spent_quota_ends_the_play(loop):
    answers = [(429, "slow down")] * (openai_server.RETRIES + 1) + [says("ab")]
    spent = 429, {"error": {"message": "Pay.", "type": "insufficient_quota"}}
    with endpoint(lambda _: answers.pop(0) if answers else spent) as (url, _):
        assert play(loop, url, problems=PROBLEMS[:1])[0].reward == 2
        with pytest.raises(ServiceError, match="Pay"):
            play(loop, url)


def test_a_server_that_has_gone_ends_the_play(loop, monkeypatch):
    monkeypatch.setattr(openai_server, "RETRIES", 0)
    with endpoint(lambda _: says("")) as (url, _):
        loop.run((server := Endpoint(url, "m", "", 2)).check())
    player = RemotePlayer(FunctionTask(length), server, SAMPLING, loop)

    assert "does not answer" in player.play(PROBLEMS, 1, 0)[0].episodes[0].error
    with pytest.raises(ServiceError, match="does not answer"):
        player.play(PROBLEMS, 10, 0)


def test_a_task_that_never_asks_the_endpoint_is_warned_of(loop, caplog):
    async def forgetful(problem, policy):
        return 1.0

    with endpoint(lambda _: says("")) as (url, _):
        player = RemotePlayer(FunctionTask(forgetful), Endpoint(url, "m", "", 2), SAMPLING, loop)
        Evaluator(player, PROBLEMS, 0).evaluate()

    assert "never asked the model" in caplog.text


def test_a_tool_call_reaches_the_task_and_its_result_goes_back_with_its_id(loop):
    call = {"id": "c7", "type": "function", "function": {"name": "add", "arguments": '{"x":2}'}}

    async def adding(problem, policy):
        reply = await policy(user("Add"), [TOOL])
        result = {"role": "tool", "content": str(reply.tool_calls[0].arguments["x"] + 1)}
        return int((await policy([*user("Add"), reply.message, result], [TOOL])).text)

    def answer(request):
        last = request["messages"][-1]
        return says(last["content"]) if last["role"] == "tool" else says(None, tool_calls=[call])

    with endpoint(answer) as (url, requests):
        (episode,) = play(loop, url, adding, PROBLEMS[:1])

    assert (episode.reward, requests[0]["tools"]) == (3, [TOOL])
    assert requests[1]["messages"][1:] == [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "3", "tool_call_id": "c7"},
    ]


def test_an_agents_forced_call_and_its_ids_reach_the_endpoint_as_it_expects(loop):
    call = {"id": "c7", "type": "function", "function": {"name": "add", "arguments": '{"x":2}'}}

    async def agent(client):
        ask = partial(client.chat.completions.create, model="gpt-4o", tools=[TOOL])
        said = (await ask(messages=user("Add"), tool_choice="required")).choices[0].message
        result = {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": "3"}
        return int((await ask(messages=[*user("Add"), said, result])).choices[0].message.content)

    def answer(request):
        return says(None, tool_calls=[call]) if "tool_choice" in request else says("3")

    with endpoint(answer) as (url, requests):
        (episode,) = play(loop, url, lambda _, policy: run_agent(agent, policy), PROBLEMS[:1])

    assert (episode.reward, requests[0]["tool_choice"]) == (3, "required")
    assert "response_format" not in requests[0]
    _, asked, result = requests[1]["messages"]
    assert asked["tool_calls"][0]["id"] == result["tool_call_id"]


def test_a_web_page_in_place_of_an_endpoint_shows_at_the_first_check(loop):
    with (
        endpoint(lambda _: (200, "<html>")) as (url, _),
        pytest.raises(ServiceError, match="other than a chat completion"),
    ):
        loop.run(Endpoint(url, "m", "", 1).check())


def test_llama_cpp_names_its_model_and_keeps_to_a_schema(loop, tmp_path):
    async def choosing(problem, policy):
        return json.loads((await policy(user("Pick"), schema={"enum": [1, 2]})).text)

    with llama_server(tmp_path, "-c", 2048) as address:
        loop.run((server := Endpoint(f"{address}/v1", "", "", 2)).check())
        groups = RemotePlayer(FunctionTask(choosing), server, SAMPLING, loop).play(PROBLEMS, 1, 0)

    assert "tiny" in server.model
    assert {group.episodes[0].reward for group in groups} <= {1, 2}
    assert len(server.seconds) == 4
