"""A tiny model of each family serves tool calls and reasoning to the real `openai` client."""

import json

import pytest

from ratoon.serve.local import LocalModel
from tests.families import family_tokenizer, tiny_family
from tests.serve.support import ask, captured, said, stream
from tests.serving import serving
from tests.tokens.replies import ARGUMENTS, SKY, WRITTEN


def dictate(monkeypatch, family, text):
    """Hold the random weights to a text, token by token."""
    tokenizer = family_tokenizer(family)
    tokens = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
    monkeypatch.setattr(LocalModel, "_constraint", lambda *_: lambda so_far: (tokens[len(so_far)],))


def both_ways(served, **options):
    return [a.choices[0] for a in (ask(served, **options), stream(served, **options)[1])]


@pytest.mark.parametrize("family", WRITTEN)
def test_a_family_serves_its_calls(family, tmp_path, shared_url, monkeypatch):
    thinking, written = WRITTEN[family]
    settings = {"precision": "float32", "max_tokens": 200, "database_url": shared_url}
    with serving(model=tiny_family(family, tmp_path), **settings) as served:
        forced = ask(served, tools=[SKY], tool_choice="required").choices[0].message
        (call,) = forced.tool_calls
        assert json.loads(call.function.arguments)["city"] in ("Oslo", "Rome")

        dictate(monkeypatch, family, thinking.format("Hm.") + written)
        history = [*said("Hi"), forced, {"role": "tool", "tool_call_id": call.id, "content": "?"}]
        for choice in both_ways(served, messages=history, tools=[SKY]):
            (call,) = choice.message.tool_calls
            assert (call.function.name, json.loads(call.function.arguments)) == ("sky", ARGUMENTS)
            assert (choice.message.reasoning_content, choice.message.content or "") == ("Hm.", "")
            assert choice.finish_reason == "tool_calls"


def test_reasoning_is_sent_and_logged_apart_and_a_broken_call_is_counted(
    tmp_path, shared_url, monkeypatch, caplog
):
    settings = {"precision": "float32", "database_url": shared_url}
    with serving(model=tiny_family("deepseek_r1_distill", tmp_path), **settings) as served:
        dictate(monkeypatch, "deepseek_r1_distill", "Hm.\n</think>\n\nSo <tool_call>{")
        asked = {"model": "default", "input": "Hi", "tools": [{"type": "function", "name": "sky"}]}
        whole = served.client.responses.create(**asked)
        with served.client.responses.stream(**asked) as events:
            deltas = [e.delta for e in events if e.type == "response.reasoning_text.delta"]
            streamed = events.get_final_response()
        again = served.client.responses.create(
            **asked | {"input": [*said("Hi"), *whole.output, *said("?")]}
        )

    assert "".join(deltas) == "Hm."
    for response in (whole, streamed):
        assert [item.type for item in response.output] == ["reasoning", "message"]
        assert (response.output[0].content[0].text, response.output_text) == (
            "Hm.",
            "So <tool_call>{",
        )
    (call,) = captured(shared_url)[again.id].steps[0].calls
    assert call.messages[1]["reasoning_content"] == "Hm."
    assert call.response.startswith("<think>Hm.</think>")  # so that `watch` trains on it
    assert "malformed, and was sent as text. Such replies of v0 so far: 3." in caplog.text
