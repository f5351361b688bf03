"""The Responses API, answered here and passed on, as the `openai` SDK sees it."""

import json
import shutil

import openai
import pytest

import ratoon
from ratoon.store.captures import Capture
from ratoon.store.store import Store
from tests.judges import endpoint
from tests.serve.support import WEATHER, captured, said
from tests.serve.test_upstream import ANSWER, events
from tests.serving import serving

TOOL = {"type": "function", **WEATHER["function"]}
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
PART = {"type": "output_text", "text": "Yes", "annotations": [], "unheard_of": 1}
NATIVE = {
    "id": "resp_" + "a" * 32,
    "model": "big",
    "status": "completed",
    "error": None,
    "output": [
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "secret"},
        {"type": "message", "id": "msg_1", "role": "assistant", "content": [PART]},
    ],
}


def respond(served, streamed=False, **options):
    options = {"model": "default", "input": "Hi", **options}
    if not streamed:
        return served.client.responses.create(**options)
    with served.client.responses.stream(**options) as stream:
        pieces = [event.delta for event in stream if event.type == "response.output_text.delta"]
        response = stream.get_final_response()
        assert "".join(pieces) == response.output_text
        return response


def call_of(url, response):
    return captured(url)[response.id].steps[0].calls[0]


@pytest.fixture(scope="module")
def proxied(shared_url):
    answers = []
    with (
        endpoint(lambda _: answers.pop(0)) as (url, requests),
        serving(upstream=url, database_url=shared_url) as proxy,
    ):
        yield proxy, requests, answers


@pytest.mark.parametrize("streamed", [False, True])
def test_a_response_is_answered_captured_and_rewarded(served, shared_url, streamed):
    hints = {"reasoning": {"effort": "low"}, "text": {"verbosity": "low"}, "truncation": "auto"}
    hints |= {"include": ["reasoning.encrypted_content"], "max_output_tokens": 8192}
    response = respond(served, streamed, input="Grüß", instructions="Be brief.", **hints)
    served.reward(1, completion_id=response.id)
    call = call_of(shared_url, response)
    assert (response.output_text, call.response, response.status) == ("Grüß", "Grüß", "completed")
    assert [message["role"] for message in call.messages] == ["system", "user"]
    assert response.usage.output_tokens == 7
    assert captured(shared_url)[response.id].total_reward == 1


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_is_called_and_its_result_comes_back(served, shared_url, streamed):
    asked = [{"role": "user", "content": [{"type": "input_text", "text": f"Wait.{CALL}"}]}]
    first = respond(served, streamed, input=asked, tools=[TOOL])
    _, call = first.output
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}
    history = [*asked, *first.output, result, {"role": "user", "content": "So?"}]
    second = respond(served, input=history, tools=[TOOL])
    _, calling, told, _ = call_of(shared_url, second).messages
    assert (calling["content"], calling["tool_calls"][0]["function"]["name"]) == (
        "Wait.",
        "weather",
    )
    assert (told["role"], told["content"]) == ("tool", "Rain")


def test_a_schema_and_a_limit_are_honoured(tiny_model, store_url):
    text = {"format": {"type": "json_schema", "name": "x", "schema": {"enum": ["yes"]}}}
    with serving(model=tiny_model, database_url=store_url) as served:
        assert json.loads(respond(served, text=text).output_text) == "yes"
        cut = respond(served, text=text, max_output_tokens=1)
        forced = respond(served, tools=[TOOL], tool_choice={"type": "function", "name": "weather"})
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.name for item in forced.output] == ["weather"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]"),
        ({"input": [5]}, "input[0]"),
        ({"input": []}, "input"),
        ({"text": 5}, "text"),
        ({"stream": "no"}, "stream"),
    ],
)
def test_what_cannot_be_answered_here_is_named(served, fields, param):
    refusal = served.http.post("/v1/responses", json={"input": "Hi"} | fields)
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, param)


def test_a_failure_in_a_stream_is_raised_and_no_response_can_be_fetched(served):
    with pytest.raises(openai.APIError, match="The server failed"):
        respond(served, True, input="ab†")
    with pytest.raises(openai.NotFoundError, match="only creates"):
        served.client.responses.retrieve("resp_1")


def test_an_upstream_gets_the_request_and_the_client_its_answer_unchanged(proxied, shared_url):
    proxy, requests, answers = proxied
    answers.append((200, NATIVE))
    asked = {"model": "big", "input": "Hi", "include": ["reasoning.encrypted_content"]}
    answer = proxy.http.post("/v1/responses", json=asked | {"metadata": {"episode": "e"}})
    assert answer.json() == NATIVE
    assert requests[-1].keys() - {"authorization", "headers"} == asked.keys()
    proxy.reward(1, completion_id=NATIVE["id"])
    assert captured(shared_url)[NATIVE["id"]].steps[0].calls[0].response == "Yes"
    answers.append((200, NATIVE))  # as a cache would repeat it
    assert proxy.http.post("/v1/responses", json=asked).json() == NATIVE


def test_an_upstreams_stream_is_captured_only_if_it_ends(proxied, shared_url):
    proxy, _, answers = proxied
    sent = [
        f"data: {json.dumps({'type': f'response.{kind}', 'response': NATIVE | {'id': 'same'}})}\n\n"
        for kind in ("created", "completed")
    ]
    answers += [(200, "".join(sent)), (200, sent[0])]
    first, last = proxy.client.responses.create(model="big", input="Hi", stream=True)
    assert first.response.id == last.response.id != "same"
    assert call_of(shared_url, last.response).response == "Yes"
    count = len(captured(shared_url))
    with pytest.raises(openai.APIError, match="ended before"):
        list(proxy.client.responses.create(model="big", input="Hi", stream=True))
    assert len(captured(shared_url)) == count


def test_a_call_that_leans_on_the_upstreams_memory_is_not_captured(proxied, shared_url, caplog):
    proxy, requests, answers = proxied
    answers += [(200, NATIVE | {"id": "resp_later"}), (404, "Not Found")]
    count = len(captured(shared_url))
    assert respond(proxy, previous_response_id=NATIVE["id"]).id == "resp_later"
    assert requests[-1]["previous_response_id"] == NATIVE["id"]
    assert len(captured(shared_url)) == count
    assert "not captured: previous_response_id" in caplog.text
    with pytest.raises(openai.BadRequestError, match=r"404.*whole conversation"):
        respond(proxy, previous_response_id=NATIVE["id"])


@pytest.mark.parametrize(("status", "streamed"), [(404, False), (405, True), (501, False)])
def test_an_upstream_without_the_route_is_asked_a_chat(proxied, shared_url, status, streamed):
    proxy, requests, answers = proxied
    answers += [(status, "No"), (200, events({"content": "Yes"}) if streamed else ANSWER)]
    response = respond(proxy, streamed, max_output_tokens=9, tools=[TOOL])
    assert response.output_text == call_of(shared_url, response).response == "Yes"
    assert requests[-1]["messages"] == [{"role": "user", "content": "Hi"}]
    assert (requests[-1]["max_tokens"], requests[-1]["tools"]) == (9, [WEATHER])


def test_by_default_a_prompt_of_6000_tokens_is_answered_and_trained_on(tiny_model, tmp_path):
    model, url = shutil.copytree(tiny_model, tmp_path / "model"), f"sqlite:///{tmp_path}/s"
    shape = json.loads((model / "config.json").read_text()) | {"max_position_embeddings": 32768}
    (model / "config.json").write_text(json.dumps(shape))
    settings = {"model": str(model), "precision": "float32", "database_url": url}
    with serving(**settings) as served:
        response = respond(served, input="x" * 6000, max_output_tokens=1)
    assert response.usage.input_tokens > 6000
    with Store(url) as store:
        for letter in "yz":
            call = Capture(messages=said(letter * 6000), reply="Yes", scenario=letter)
            store.captures.reward(1, call=store.captures.add(call))
    run = ratoon.train(task="logs", method="sft", steps=1, output=tmp_path / "run", **settings)
    assert run.adapter.is_dir()
