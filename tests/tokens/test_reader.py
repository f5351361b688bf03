"""What each family writes is read, whole or streamed, and a forced call is in its own syntax."""

import random
import re
from functools import cache

import pytest

from ratoon.core.backend import Completion
from ratoon.core.episodes import ToolCall
from ratoon.core.task import Reply
from ratoon.formats.chat_requests import read_request
from ratoon.tokens import Renderer
from ratoon.tokens.renderer import Exchange, ReplyStream
from tests.families import family_tokenizer
from tests.models import make_sentencepiece, make_tokenizer
from tests.tokens.replies import ARGUMENTS, SKY, WRITTEN

ASKED = [{"role": "user", "content": "Umbrella?"}]
CALLS = (ToolCall("sky", ARGUMENTS),)
SYNTAXES = ["qwen3", "qwen3_5", "llama3", "mistral", "lfm2", "gpt_oss", "gemma4"]


@cache
def renderer_of(family):
    return Renderer(family_tokenizer(family))


def sampled(family, text, cut_off=False):
    renderer = renderer_of(family)
    tokens = renderer._tokenizer.encode(text, add_special_tokens=False)
    return Completion((*tokens, *renderer.stop_tokens[: 0 if cut_off else 1]), (), cut_off)


def read(family, text, cut_off=False):
    renderer = renderer_of(family)
    return renderer.reply(sampled(family, text, cut_off), prompt=renderer.prompt(ASKED, [SKY]))


@pytest.mark.parametrize("family", WRITTEN)
def test_a_stop_text_within_the_reasoning_cuts_the_reply_off(family):
    completion = sampled(family, WRITTEN[family][0].format("Hm; so.") + "No! Never.")

    assert renderer_of(family).reply(completion, [";"]) == Reply("", cut_off=True, reasoning="Hm")
    assert renderer_of(family).reply(completion, ["!"]) == Reply("No", reasoning="Hm; so.")


@pytest.mark.parametrize("family", WRITTEN)
def test_a_call_counts_after_the_reasoning_and_never_within_it(family):
    thinking, call = WRITTEN[family]

    assert read(family, thinking.format("Hm.") + call) == Reply("", CALLS, reasoning="Hm.")
    assert read(family, thinking.format(call) + "No.") == Reply("No.", reasoning=call)
    unfinished = thinking.partition("{}")[0] + call
    assert read(family, unfinished, cut_off=True) == Reply("", cut_off=True, reasoning=call)


@pytest.mark.parametrize("family", SYNTAXES)
def test_a_call_that_is_cut_off_or_malformed_stays_text_and_is_counted(family):
    thinking, call = WRITTEN[family]
    cut = [call[:end].strip() for end in range(call.index("sky"), len(call))]

    for text in [*cut, re.sub(r'days[">:=]+', "days ", call)]:
        reply = read(family, thinking.format("Hm.") + text, cut_off=True)
        assert (reply.text, reply.tool_calls, reply.malformed_calls) == (text, (), 1)


@pytest.mark.parametrize(
    ("family", "text", "reply"),
    [
        ("llama3", '{"name": "sky", "parameters": {}}', Reply("", (ToolCall("sky", {}),))),
        ("llama3", 'She is {"name": "Ada"}.', Reply('She is {"name": "Ada"}.')),
        (
            "gpt_oss",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            + WRITTEN["gpt_oss"][1],
            Reply("Wait.", CALLS),
        ),
        (
            "lfm2",
            """<|tool_call_start|>[a(x='it\\'s "so"', y=[None, {'z': -1e3}]), b()]"""
            "<|tool_call_end|>Hi",
            Reply(
                "Hi",
                (ToolCall("a", {"x": 'it\'s "so"', "y": [None, {"z": -1e3}]}), ToolCall("b", {})),
            ),
        ),
        (
            "qwen3_5",
            "</think><tool_call><function=sky><parameter=city>\n 7\n\n</parameter>"
            "</function></tool_call>",
            Reply("", (ToolCall("sky", {"city": " 7\n"}),)),
        ),
    ],
)
def test_what_else_a_family_writes(family, text, reply):
    assert read(family, text) == reply


@pytest.mark.parametrize("family", SYNTAXES)
def test_what_was_streamed_is_how_the_whole_reply_begins(family):
    renderer, (thinking, call), rng = renderer_of(family), WRITTEN[family], random.Random(0)
    parts = ["a", " ", "\n", "🙂", "EN", "END", call, call[:5], call[:20], *thinking.split("{}")]
    parts.append("<|channel|>final<|message|>")
    for tools, stop in [((), ()), ((), ["END"]), ([SKY], ()), ([SKY], ["END"])]:
        prompt = renderer.prompt(ASKED, tools)
        for _ in range(15):
            drawn = sampled(family, "".join(rng.choices(parts, k=6)))
            stream = ReplyStream(renderer, prompt, stop)
            reasoning, text = map("".join, zip(*map(stream.add, drawn.tokens), strict=True))
            whole = renderer.reply(drawn, stop, prompt=prompt)
            assert stream.sent == Reply(text, reasoning=reasoning)
            assert whole.text.startswith(text)
            assert whole.reasoning.startswith(reasoning)


def test_text_waits_only_while_it_may_be_the_start_of_a_stop():
    tokenizer = make_tokenizer()
    renderer = Renderer(tokenizer)
    stream = ReplyStream(renderer, renderer.prompt(ASKED), ["END"])
    assert [stream.add(token)[1] for token in tokenizer.encode("xENx")] == ["x", "", "", "ENx"]


@pytest.mark.parametrize("size", [1, 2, 5])
def test_a_stream_keeps_spaces_and_characters_that_depend_on_other_tokens(size):
    tokenizer, text = make_sentencepiece(), "a  b é🙂 a🙂🙂 b"
    renderer, tokens = Renderer(tokenizer), tokenizer.encode(text, add_special_tokens=False)
    stream = ReplyStream(renderer, renderer.prompt(ASKED))
    pieces = [stream.add(*tokens[at : at + size])[1] for at in range(0, len(tokens), size)]
    assert "".join(pieces) == text


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5", "mistral", "lfm2", "gpt_oss", "gemma4"])
def test_the_prompt_after_a_call_keeps_the_sampled_tokens(family):
    renderer, (thinking, call) = renderer_of(family), WRITTEN[family]
    first, drawn = renderer.prompt(ASKED, [SKY]), sampled(family, thinking.format("Hm. ") + call)
    reply = renderer.reply(drawn, prompt=first)

    messages = [*ASKED, reply.message, {"role": "tool", "content": "Rain"}]
    later = renderer.prompt(messages, [SKY], Exchange(first, drawn, reply))

    kept = first.tokens + drawn.tokens[:-1]
    assert later.tokens[: len(kept)] == kept
    assert later.text.endswith(renderer.decode(later.tokens[len(kept) :]))


def drawn_at_random(renderer, prompt, schema, rng):
    constraint, tokens = renderer.constraint(schema, prompt.must), ()
    while not tokens or tokens[-1] not in renderer.stop_tokens:
        tokens += (rng.choice(constraint(tokens)),)
    return renderer.reply(Completion(tokens, (), cut_off=False), prompt=prompt)


@pytest.mark.parametrize("family", SYNTAXES)
def test_whatever_a_forced_call_allows_is_read_as_a_fitting_call(family):
    fields = {
        "note": {"type": "string", "maxLength": 3},
        "code": {"type": "string", "pattern": "^[0-9]/[0-9]$"},
        "at": {"anyOf": [{"$ref": "#/$defs/hours"}, {"type": "null"}]},
    }
    hours = {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 2}
    shape = {"properties": fields, "required": ["code"], "additionalProperties": False}
    noting = {"name": "sky_note", "parameters": shape | {"$defs": {"hours": hours}}}
    tools = [SKY, noting, {"name": "now"}]
    asked = read_request({"messages": ASKED, "tools": tools, "tool_choice": "required"})
    renderer, rng = renderer_of(family), random.Random(1)
    prompt = renderer.prompt(asked.messages, asked.tools, must="call")

    replies = [drawn_at_random(renderer, prompt, asked.reply_schema, rng) for _ in range(24)]

    assert {(reply.text, reply.reasoning, len(reply.tool_calls)) for reply in replies} == {
        ("", "", 1)
    }
    calls = [reply.tool_calls[0] for reply in replies]
    assert {call.name for call in calls} == {"sky", "sky_note", "now"}
    for given in (call.arguments for call in calls if call.name == "sky_note"):
        assert re.fullmatch(r"\d/\d", given["code"])
        assert len(given.get("note", "")) <= 3
        assert set(given.get("at") or ()) <= {1, 2}


@pytest.mark.parametrize(
    ("family", "ending"),
    [("deepseek_r1_distill", "</think>\n\n"), ("gpt_oss", "<|channel|>final<|message|>")],
)
def test_a_reply_that_is_held_to_a_schema_is_an_answer_and_not_reasoning(family, ending):
    renderer = renderer_of(family)
    prompt = renderer.prompt(ASKED, must="answer")

    assert prompt.text.endswith(ending)
    assert drawn_at_random(renderer, prompt, {"const": 7}, random.Random(0)) == Reply("7")
