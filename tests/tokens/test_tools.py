"""Tools reach the model whether or not its template knows them."""

import json

import pytest

from ratoon.core.backend import Completion
from ratoon.core.episodes import Chat, ToolCall
from ratoon.core.task import Reply
from ratoon.tokens import Renderer
from ratoon.tokens.reader import Framing, Reader
from tests.models import CHATML, make_tokenizer
from tests.tokens.templates import THINKING

TOOL = {"type": "function", "function": {"name": "weather", "description": "The sky today"}}
CALL = {"name": "weather", "arguments": {"city": "Tromsø"}}
WRITTEN = '<tool_call>{"name": "weather", "arguments": {"city": "Tromsø"}}</tool_call>'
CHAT = Chat(
    (
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Umbrella?"},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": CALL}],
        },
        {"role": "tool", "content": "rain"},
        {"role": "assistant", "content": "Yes."},
    ),
    (TOOL,),
)


@pytest.mark.parametrize(
    ("template", "result"),
    [
        pytest.param(THINKING, "tool\nrain<|im_end|>", id="knows tools"),
        pytest.param(CHATML, "user\n<tool_response>rain</tool_response>", id="knows none"),
    ],
)
def test_calls_are_trained_while_tools_and_their_results_are_only_read(template, result):
    renderer = Renderer(make_tokenizer(template))

    call, answer = renderer.turns(CHAT)

    assert renderer.decode(call.prompt).count(json.dumps(TOOL)) == 1
    assert renderer.decode(call.tokens).endswith(f"{WRITTEN}<|im_end|>")
    assert result in renderer.decode(answer.prompt)
    assert "rain" not in renderer.decode(call.tokens + answer.tokens)


@pytest.mark.parametrize("template", [THINKING, CHATML], ids=["knows tools", "knows none"])
def test_a_call_as_it_is_trained_is_read_back_as_that_call(template):
    renderer = Renderer(make_tokenizer(template))
    call, _ = renderer.turns(CHAT)

    reply = renderer.reply(
        Completion(call.tokens, (), cut_off=False),
        prompt=renderer.prompt(CHAT.messages[:2], CHAT.tools),
    )

    assert reply.tool_calls == (ToolCall(**CALL),)


@pytest.mark.parametrize(
    ("start", "opening"), [(0, "Be brief.\n\nThese tools"), (1, "These tools")]
)
def test_spelled_out_tools_join_the_system_message_or_become_one(start, opening):
    text = Renderer(make_tokenizer()).prompt(CHAT.messages[start:2], CHAT.tools).text

    assert text.startswith(f"<|im_start|>system\n{opening}")
    assert text.count("<|im_start|>system") == 1


@pytest.mark.parametrize(
    "malformed",
    [
        "<tool_call>not JSON</tool_call>",
        '<tool_call>{"name": "weather"}</tool_call>',
        '<tool_call>{"name": 1, "arguments": {}}</tool_call>',
        '<tool_call>{"name": "never closed", "arguments": {}}',
        '<tool_call>{"name": "weather", "arguments": {"x": NaN}}</tool_call>',
        pytest.param(f"<tool_call>{'[' * 5000}</tool_call>", id="nested without end"),
    ],
)
def test_a_malformed_call_stays_text_and_spares_its_neighbours(malformed):
    reply = Reader(Framing()).read(WRITTEN + malformed + WRITTEN, [TOOL])

    assert reply == Reply(malformed, (ToolCall(**CALL),) * 2, malformed_calls=1)
