"""Streams, tool calls and the queue, with a model that repeats what it is told."""

import json
import socket
from contextlib import ExitStack

import openai
import pytest

from tests.serve.support import CHAT, WEATHER, ask, captured, said, stream, text_of
from tests.serving import eventually

CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Zürich"}}</tool_call>'


def test_a_stream_is_sent_as_it_is_drawn_and_in_whole_characters(served, parrot):
    chunks = ask(served, "né🙂…!", stream=True)
    text = ""
    while text != "né🙂":  # a chunk may hold several tokens
        text += next(chunks).choices[0].delta.content
        assert "né🙂".startswith(text)
    parrot.go_on.set()
    *rest, last = (chunk.choices[0] for chunk in chunks)
    assert "".join(choice.delta.content for choice in rest) == "…!"
    assert ({choice.finish_reason for choice in rest}, last.finish_reason) == ({None}, "stop")


def test_a_stream_is_server_sent_events_that_end_in_done(served):
    response = served.http.post(CHAT, json={"messages": said("a"), "stream": True})
    assert response.headers["Content-Type"].startswith("text/event-stream")
    assert response.text.endswith('"finish_reason":"stop","logprobs":null}]}\n\ndata: [DONE]\n\n')


def test_no_part_of_a_stop_text_is_sent(served):
    assert text_of(ask(served, "one EN two END", stop="END")) == "one EN two "
    assert "".join(stream(served, "one EN two END", stop=["END"])[0]) == "one EN two "


def test_tool_calls_go_to_the_client_and_their_results_come_back(served, parrot):
    text = f"Let me see.\n{CALL}\n{CALL}"
    whole, streamed = ask(served, text, tools=[WEATHER]), stream(served, text, tools=[WEATHER])[1]
    for (choice,) in (whole.choices, streamed.choices):
        first, second = choice.message.tool_calls
        assert (choice.message.content, choice.finish_reason) == ("Let me see.", "tool_calls")
        assert json.loads(first.function.arguments) == {"city": "Zürich"}
        assert first.id != second.id
    assert '"name": "weather"' in parrot.prompts[-1].partition("user")[0]

    result = {"role": "tool", "tool_call_id": first.id, "content": "Rain"}
    ask(served, messages=[*said("?"), whole.choices[0].message, result], tools=[WEATHER])
    assert f"assistant\n{text}<|im_end|>" in parrot.prompts[-1]
    assert "<tool_response>Rain</tool_response>" in parrot.prompts[-1]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("So <tool_call>{broken</tool_call> ", {"tools": [WEATHER]}),
        (CALL, {"tools": [WEATHER], "tool_choice": "none"}),
        (CALL, {}),
    ],
)
def test_what_is_no_call_stays_text(served, text, options):
    for answer in (ask(served, text, **options), stream(served, text, **options)[1]):
        assert (text_of(answer), answer.choices[0].message.tool_calls) == (text, None)


def test_without_parallel_calls_there_is_one(served):
    message = ask(served, CALL * 2, tools=[WEATHER], parallel_tool_calls=False).choices[0].message
    assert (message.content, len(message.tool_calls)) == (None, 1)


def test_a_conversation_goes_on_after_an_empty_reply(served):
    reply = ask(served, "").choices[0].message
    parts = [{"type": "text", "text": "again"}]
    assert text_of(ask(served, messages=[*said(""), reply, *said(parts)])) == "again"


def test_one_failure_is_an_error_and_ends_nothing_else(served, parrot, shared_url):
    bystander, before = ask(served, "a…b", stream=True), set(captured(shared_url))
    with pytest.raises(openai.InternalServerError, match="See its log") as failure:
        ask(served, "†")
    assert "secret" not in failure.value.response.text
    with pytest.raises(openai.APIError, match="See its log"):
        list(ask(served, "half†", stream=True))
    assert set(captured(shared_url)) == before
    parrot.go_on.set()
    assert "".join(chunk.choices[0].delta.content or "" for chunk in bystander) == "a…b"


@pytest.mark.parametrize("streamed", [False, True])
def test_a_full_queue_refuses_until_its_clients_go_away(served, parrot, shared_url, streamed):
    body = json.dumps({"messages": said("…"), "stream": streamed})
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    before = set(captured(shared_url))
    with ExitStack() as clients:
        for _ in range(4):
            address = served.http.base_url.host, served.http.base_url.port
            client = clients.enter_context(socket.create_connection(address))
            client.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        eventually(lambda: len(parrot.answers) == 4)
        with pytest.raises(openai.RateLimitError) as refusal:
            ask(served, stream=streamed)
        assert refusal.value.code == "queue_full"
        assert refusal.value.response.headers["Retry-After"] == "1"
    eventually(lambda: not parrot.answers and served.status()["in_flight"] == 0)
    assert set(captured(shared_url)) == before
    assert len(ask(served, n=4).choices) == 4


def test_choices_that_overflow_the_queue_give_back_their_places(served, parrot):
    with ask(served, "…", stream=True), pytest.raises(openai.RateLimitError):
        ask(served, "…", n=4)
    eventually(lambda: not parrot.answers and served.status()["in_flight"] == 0)
    with pytest.raises(openai.BadRequestError, match="n: must be at most 4"):
        ask(served, n=5)
