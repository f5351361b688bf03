"""The real openai client, and the real weights of a tiny model."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest

import ratoon
from tests.serve.support import WEATHER, ask, said, stream, text_of
from tests.serving import serving


@pytest.fixture(scope="module")
def served(tiny_model, shared_url):
    settings = {"precision": "float32", "max_tokens": 12, "max_length": 600}
    with serving(model=tiny_model, database_url=shared_url, **settings) as served:
        yield served


def test_it_answers_as_the_model_does_in_a_chat(served, tiny_model):
    answer = ask(served, "Hello", temperature=0)
    alone = ratoon.Conversation(model=tiny_model, precision="float32", max_tokens=12)
    assert text_of(answer) == alone.say("Hello")
    assert (answer.model, answer.system_fingerprint) == ("default", "v0")
    assert (answer.choices[0].finish_reason, answer.usage.prompt_tokens) == ("stop", 24)

    cut = ask(served, "Hello", temperature=0, max_tokens=1)
    assert (cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("length", 1)


def test_a_seed_decides_the_answer_streamed_or_not_and_whatever_else_is_asked(served):
    alone = [text_of(ask(served, seed=seed)) for seed in range(8)]
    with ThreadPoolExecutor(8) as clients:
        together = clients.map(lambda seed: "".join(stream(served, seed=seed)[0]), range(8))
    assert list(together) == alone
    assert len(set(alone)) == 8


def test_choices_and_requests_with_no_seed_all_differ(served):
    texts = [choice.message.content for choice in ask(served, n=4, seed=1).choices]
    streamed = stream(served, n=4, seed=1, stream_options={"include_usage": True})[1]
    assert [choice.message.content for choice in streamed.choices] == texts
    assert streamed.usage.completion_tokens > 12
    assert len({*texts, text_of(ask(served)), text_of(ask(served))}) == 6


@pytest.mark.parametrize("options", [{"top_p": 0}, {"top_p": 1e-9}, {"temperature": 1e-300}])
def test_the_narrowest_sampling_is_greedy(served, options):
    assert text_of(ask(served, **options)) == text_of(ask(served, temperature=0))


def test_an_answer_ends_where_the_context_does(served):
    answer = ask(served, "x" * 578, max_completion_tokens=10**12, temperature=0)
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (600, "length")
    for streamed in (False, True):
        with pytest.raises(openai.BadRequestError, match="600 tokens") as refusal:
            ask(served, "x" * 581, stream=streamed)
        assert refusal.value.code == "context_length_exceeded"


def test_a_response_format_is_kept_to(served):
    class Verdict(pydantic.BaseModel):
        answer: Literal["yes", "no"]

    parsed = served.client.chat.completions.parse(
        model="default", messages=said("Well?"), response_format=Verdict, max_tokens=40, stop='"'
    )
    assert parsed.choices[0].message.parsed.answer in ("yes", "no")


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "now"}}])
def test_even_a_random_model_makes_the_call_that_it_must(served, choice):
    tools = [
        WEATHER,
        *([{"type": "function", "function": {"name": "now"}}] * (choice != "required")),
    ]
    options = {"tools": tools, "tool_choice": choice, "max_tokens": 60, "seed": 0}
    pieces, streamed = stream(served, **options)
    assert not any(pieces)
    for answer in (ask(served, **options), streamed):
        (call,) = answer.choices[0].message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) in (
            [("weather", {"city": city}) for city in ("Oslo", "Rome")]
            if choice == "required"
            else [("now", {})]
        )
        assert answer.choices[0].finish_reason == "tool_calls"


def test_a_schema_that_cannot_be_enforced_is_refused(served):
    schema = {"name": "x", "schema": {"$ref": "file:///no/such/schema.json"}}
    with pytest.raises(openai.BadRequestError, match="cannot be used") as refusal:
        ask(served, response_format={"type": "json_schema", "json_schema": schema})
    assert refusal.value.param == "response_format"


def test_the_model_is_listed_and_also_answers_to_its_base(served, tiny_model):
    assert [model.id for model in served.client.models.list()] == ["default"]
    assert served.client.models.retrieve("default").id == "default"
    assert ask(served, model=tiny_model).model == "default"
