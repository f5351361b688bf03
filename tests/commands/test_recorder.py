import asyncio
import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from pydantic import BaseModel

import ratoon
from ratoon.formats.chat_completions import Choice, chunk, completion, last_chunks, usage_chunk
from ratoon.formats.openai_responses import ResponseWriter, to_chat
from ratoon.store.store import Store
from tests.judges import endpoint
from tests.runs import read_jsonl

HEAD = {"id": "chatcmpl-7", "created": 0, "model": "m"}
"""Some servers, such as Ollama, repeat their ids."""
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
USED = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}


class Echo(BaseModel):
    said: str


def ask(text):
    return {"model": "m", "messages": [{"role": "user", "content": text}]}


def respond(request):
    status, body = answer(to_chat(request) | {"stream": False})
    writer, head = ResponseWriter(request), {"id": f"resp_{uuid.uuid4().hex}"}
    if not request.get("stream"):
        return status, writer.whole(body | head)
    events = [*writer.events(body | head), *writer.last_events()]
    return status, "".join(f"data: {json.dumps(event)}\n\n" for event in events)


def answer(request):
    if "input" in request:
        return respond({k: v for k, v in request.items() if k != "previous_response_id"})
    text = request["messages"][-1]["content"]
    choice = Choice("", (USED,), "tool_calls") if "tools" in request else Choice(echo(text))
    if text == "fail":
        return 400, {"error": {"message": "No."}}
    if not request.get("stream"):
        return 200, completion(HEAD, [choice])
    chunks = [chunk(HEAD, 0, {"role": "assistant", "content": choice.content[:3]})]
    if text != "break off":
        chunks += [*last_chunks(HEAD, 0, choice, 3), usage_chunk(HEAD, None)]
    return 200, "".join(f"data: {json.dumps(piece)}\n\n" for piece in chunks)


def echo(text):
    return json.dumps({"said": text})


@pytest.fixture(scope="module")
def address():
    with endpoint(answer) as (url, _):
        yield {"base_url": url, "api_key": "secret-key", "max_retries": 0}


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/store.sqlite"


@pytest.fixture
def recorder(url):
    with ratoon.Recorder(database_url=url) as recorder:
        yield recorder


@pytest.fixture
def client(recorder, address):
    with openai.OpenAI(**address) as plain:
        yield recorder.wrap(plain)


def stored(url):
    with Store(url) as store:
        return {item.id: item.trajectory for item in store.read()}


def replies(trajectory):
    return [call.response for step in trajectory.steps for call in step.calls]


def test_an_agent_with_tools_is_one_trajectory_and_is_rewarded_later(client, recorder, url):
    messages = ask("Add")["messages"]
    with recorder.episode(scenario="sums") as episode:
        first = client.chat.completions.create(
            model="m", messages=iter(messages), tools=[TOOL], temperature=0.5, user="ada"
        )
        messages += [first.choices[0].message, {"role": "tool", "content": "2"}]
        client.chat.completions.create(model="m", messages=messages, tools=openai.omit)
    with ratoon.Recorder(database_url=url) as later:
        later.reward(0.75, episode=episode)

    [found] = stored(url).values()
    assert (found.id, found.agent_id, found.scenario_id) == (first.id, "ada", "sums")
    assert (found.total_reward, replies(found)) == (0.75, ["", echo("2")])
    one, two = (step.calls[0] for step in found.steps)
    assert (one.model, one.temperature, one.tools, len(one.messages)) == ("m", 0.5, (TOOL,), 1)
    assert list(one.tool_calls) == two.messages[1]["tool_calls"]
    assert one.extra["upstreamId"] == HEAD["id"]
    assert "secret-key" not in repr(found)


def test_every_way_to_ask_is_recorded_once_under_the_id_that_the_agent_sees(client, recorder, url):
    completions = client.chat.completions
    with completions.stream(**ask("helper")) as stream:
        ids = {"helper": stream.get_final_completion().id}
    with completions.create(**ask("stream"), stream=True) as stream:
        assert isinstance(stream, openai.Stream)
        ids["stream"] = next(piece.id for piece in stream if piece.choices[0].finish_reason)
    ids["parse"] = completions.parse(**ask("parse"), response_format=Echo).id
    ids["raw"] = client.with_raw_response.chat.completions.create(**ask("raw")).parse().id
    ids["copy"] = client.with_options(timeout=99).copy().chat.completions.create(**ask("copy")).id
    ids["twice"] = recorder.wrap(client).chat.completions.create(**ask("twice")).id
    found = {key: replies(trajectory) for key, trajectory in stored(url).items()}
    assert found == {key: [echo(text)] for text, key in ids.items()}


def test_a_streamed_tool_call_is_recorded_and_the_plain_client_is_not(recorder, address, url):
    with openai.OpenAI(**address) as plain:
        list(recorder.wrap(plain).chat.completions.create(**ask("Add"), tools=[TOOL], stream=True))
        assert plain.chat.completions.create(**ask("Hi")).id == HEAD["id"]
    [found] = stored(url).values()
    assert found.steps[0].calls[0].tool_calls[0]["function"]["arguments"] == {"a": 1}


def test_async_agents_at_once_keep_to_their_own_episodes(recorder, address, url):
    async def agent(client, n):
        with recorder.episode(f"e{n}"):
            await client.chat.completions.create(**ask(f"{n}a"))
            async with await client.chat.completions.create(**ask(f"{n}b"), stream=True) as stream:
                pieces = [await anext(stream), *[piece async for piece in stream]]
        recorder.reward(n, call=pieces[0].id)

    async def agents():
        async with recorder.wrap(openai.AsyncOpenAI(**address)) as client:
            await asyncio.gather(*(agent(client, n) for n in range(4)))

    asyncio.run(agents())
    found = {t.total_reward: replies(t) for t in stored(url).values()}
    assert found == {n: [echo(f"{n}a"), echo(f"{n}b")] for n in range(4)}


def test_threads_join_an_episode_by_its_id_and_no_canary_hears_of_it(database_url):
    def work(n):
        with recorder.episode("shared"):
            recorder.record(ask("Hi")["messages"], str(n))

    with ratoon.Recorder(database_url=database_url) as recorder, ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))
        recorder.reward(1, episode="shared")
    [found] = stored(database_url).values()
    assert sorted(replies(found)) == list("01234567")
    with Store(database_url) as store:
        assert store.captures.rewards("default") == []


def test_what_cannot_be_recorded_is_still_answered_with_a_warning(client, url, caplog):
    completions = client.chat.completions
    with pytest.raises(openai.BadRequestError):
        completions.create(**ask("fail"))
    assert not caplog.messages
    assert len(list(completions.create(**ask("break off"), stream=True))) == 1
    with completions.with_streaming_response.create(**ask("raw")) as response:
        assert response.parse().choices[0].message.content == echo("raw")
    assert completions.create(**ask("Hi"), user="u" * 300).choices[0].message.content == echo("Hi")
    assert completions.create(**ask("Hi"), n=2).id == HEAD["id"]
    causes = ["ended before", "raw response", "user: must be text", "n: must be 1"]
    assert all(cause in line for cause, line in zip(causes, caplog.messages, strict=True))
    assert stored(url) == {}


def test_a_call_is_recorded_by_hand_from_the_objects_of_the_client(recorder, address, url):
    messages = ask("Add")["messages"]
    with openai.OpenAI(**address) as plain:
        said = plain.chat.completions.create(**ask("Add"), tools=[TOOL]).choices[0].message
    first = recorder.record(messages, said.content, tools=[TOOL], tool_calls=said.tool_calls)
    second = recorder.record([*messages, said, {"role": "tool", "content": "2"}], "Two.")
    recorder.reward(True, call=first)
    recorder.reward(np.float32(0.5), call=second)
    one, two = (stored(url)[key] for key in (first, second))
    assert (one.total_reward, two.total_reward) == (1.0, 0.5)
    assert list(one.steps[0].calls[0].tool_calls) == two.steps[0].calls[0].messages[1]["tool_calls"]


def test_misuse_is_named(recorder):
    messages = ask("Hi")["messages"]
    for given, reply, fault in [
        ("Hi", "Hello.", "messages: must be a list"),
        ([{"role": "user", "content": b"Hi"}], "Hello.", "messages: is not JSON"),
        (messages, None, "reply: must be text"),
        (messages, {"content": "Hello."}, "reply: must be text"),
    ]:
        with pytest.raises(ratoon.DataError, match=fault):
            recorder.record(given, reply)
    with pytest.raises(ratoon.ConfigError, match="not str"):
        recorder.wrap("client")
    with pytest.raises(ratoon.ConfigError, match="window-minutes"):
        ratoon.Recorder(window_minutes=0)
    with pytest.raises(ratoon.DataError, match="scenario"), recorder.episode(scenario=3):
        pass
    with pytest.raises(ratoon.RatoonError, match="No episode 'absent'"):
        recorder.reward(1, episode="absent")


def test_rewarded_calls_are_ordinary_logs_and_the_others_are_never_scored_zero(
    database_url, tiny_model, tmp_path
):
    with ratoon.Recorder(database_url=database_url) as recorder:
        for window in "12345":
            for reply, reward in {"good": -1, "bad": -2, "unrewarded": None}.items():
                with recorder.episode(window=window, scenario="greeting"):
                    call = recorder.record(ask(f"Hi {window}")["messages"], reply)
                if reward:
                    recorder.reward(reward, call=call)
    store = {"database_url": database_url}

    listed = ratoon.windows(**store)
    assert (listed.ready, listed.left_out) == (10, {"awaiting a reward, or --unrewarded": 5})
    assert ratoon.windows(**store, served_by="other").ready == 0
    scored = ratoon.score(**store, unrewarded=True).cohorts
    assert [[t.reward for t in cohort.trajectories] for cohort in scored] == [[-1, -2, None]] * 5

    pairs = tmp_path / "pairs.jsonl"
    ratoon.write_dataset(**store, unrewarded=True, format="preference", output=pairs)
    assert len(read_jsonl(pairs)) == 5
    assert "unrewarded" not in pairs.read_text()

    settings = {"model": tiny_model, "precision": "float32", "steps": 6, "lr": 0.01}
    run = ratoon.train(task="logs", **store, **settings, output=tmp_path / "run")
    rewards = json.loads((run.output / "run.json").read_text())["trajectories"].values()
    assert sorted(rewards) == [-2] * 5 + [-1] * 5
    assert run.after > run.before


def test_responses_are_recorded_however_they_are_asked_for(address, tmp_path, caplog):
    url, tool = f"sqlite:///{tmp_path}/s.sqlite", {"type": "function", **TOOL["function"]}

    async def ask_async(client):
        whole = await client.responses.create(model="m", input="d")
        async with client.responses.stream(model="m", input="e") as events:
            return [whole, await events.get_final_response()]

    with ratoon.Recorder(database_url=url) as recorder:
        client = recorder.wrap(openai.OpenAI(**address))
        answers = [client.responses.create(model="m", input="a", instructions="Be brief.")]
        answers.append(client.responses.parse(model="m", input="b", text_format=Echo))
        with client.responses.stream(model="m", input="c") as events:
            answers.append(events.get_final_response())
        answers += asyncio.run(ask_async(recorder.wrap(openai.AsyncOpenAI(**address))))
        history = [*answers[0].output, {"role": "user", "content": "f"}]
        calling = client.responses.create(model="m", input=history, tools=[tool])
        recorder.reward(1, call=answers[2].id)
        assert not caplog.text
        later = client.responses.create(model="m", input="g", previous_response_id=calling.id)
    with Store(url) as store:
        kept = {logged.id: logged.trajectory for logged in store.read()}
    calls = [kept[answer.id].steps[0].calls[0] for answer in [*answers, calling]]
    assert [call.response for call in calls] == [*map(echo, "abcde"), ""]
    assert [message["content"] for message in calls[0].messages] == ["Be brief.", "a"]
    assert [message["content"] for message in calls[5].messages] == [echo("a"), "f"]
    assert [call["function"]["name"] for call in calls[5].tool_calls] == ["add"]
    assert kept[answers[2].id].total_reward == 1
    assert (later.output_text, len(kept)) == (echo("g"), 6)
    assert "not recorded: previous_response_id" in caplog.text
