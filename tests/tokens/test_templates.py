"""Every chat template that TRL ships: a chat is written, and each reply is read back unchanged."""

import re
from functools import cache

import pytest

from ratoon.core.backend import Completion
from ratoon.core.episodes import Chat, ToolCall
from ratoon.core.errors import DataError
from ratoon.core.task import Reply
from ratoon.tokens import Renderer
from tests.families import TEMPLATES, template
from tests.models import CHATML, make_tokenizer
from tests.tools import require

TYPES = {"city": "string", "code": "string", "days": "integer", "windy": "boolean", "at": "array"}
FIELDS = {name: {"type": kind, "description": "So"} for name, kind in TYPES.items()}
TOOLS = (
    {
        "type": "function",
        "function": {"name": "get_sky", "parameters": {"type": "object", "properties": FIELDS}},
    },
)
ARGUMENTS = {"city": "Tromsø, <N>", "code": "9008", "days": 2, "windy": False, "at": [{"h": 1.5}]}
CALLING = Reply("", (ToolCall("get_sky", ARGUMENTS),), reasoning="I must look.")
ANSWERING = Reply("Yes.\nTake one.", reasoning="It rains.\n\nA lot.")
CHAT = Chat(
    (
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hi"},
        Reply("Hello.").message,
        {"role": "user", "content": "Umbrella?"},
        CALLING.message,
        {"role": "tool", "content": "Downpour"},
        ANSWERING.message,
    ),
    TOOLS,
)
CONTROL = re.compile(
    r'<[|\uff5c][\w▁"]+[|\uff5c]?>|<\w+\|>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|</assistant>'
)


@cache
def all_controls():
    """A tokenizer with the control tokens of every template."""
    tokenizer = make_tokenizer()
    sources = (file.read_text() for file in TEMPLATES.glob("*.jinja"))
    controls = {token for source in sources for token in CONTROL.findall(source)}
    tokenizer.add_tokens(sorted(controls), special_tokens=True)
    tokenizer.add_special_tokens({"bos_token": "<bos>", "eos_token": "<eos>"})
    return tokenizer


def renderer_of(name, **arguments):
    tokenizer = all_controls()
    tokenizer.chat_template = template(name)
    return Renderer(tokenizer, arguments)


def read_back(renderer, chat):
    """The last reply, as it is read from the tokens that it is trained as."""
    turn, prompt = renderer.turn(chat), renderer.prompt(chat.messages[:-1], chat.tools)
    assert turn.prompt == prompt.tokens
    assert [token in renderer.stop_tokens for token in turn.tokens].index(True) + 1 == len(
        turn.tokens
    )
    return renderer.reply(Completion(turn.tokens, (), cut_off=False), prompt=prompt)


def round_trip(name):
    switches = re.findall(r"\b(enable_thinking|thinking(?= is defined))", template(name))
    renderer = renderer_of(name, **dict.fromkeys(switches, True))
    for end, reply in ((3, Reply("Hello.")), (5, CALLING), (7, ANSWERING)):
        assert read_back(renderer, Chat(CHAT.messages[:end], TOOLS)) == reply
    shown = renderer.prompt(CHAT.messages[:-1], TOOLS).text
    for text in ("Be brief.", "Hello.", "Umbrella?", "boolean", "Tromsø", "Downpour"):
        assert text.lower() in shown.lower()
    said = [*CHAT.messages[:4], CALLING.message | {"content": "Looking."}, CHAT.messages[5]]
    assert "Looking." not in renderer.prompt(said, TOOLS).text.partition("Downpour")[2]


def test_every_template_gives_back_the_reasoning_the_call_and_the_answer():
    names = require(sorted(file.stem for file in TEMPLATES.glob("*.jinja")), "TRL's chat templates")
    faults = {}
    for name in names:
        try:
            round_trip(name)
        except (AssertionError, DataError) as error:
            faults[name] = str(error)[:600]
    assert len(names) > 200
    assert faults == {}


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "nemotron_3_nano", "olmo3_think"])
@pytest.mark.parametrize(
    ("reply", "reasoning"),
    [
        ({"content": "7"}, ""),
        ({"content": "7", "reasoning_content": "Add."}, "Add."),
        ({"content": "<think>\nAdd.\n</think>\n\n7"}, "Add."),
    ],
)
def test_a_prompt_that_opens_the_reasoning_is_closed_by_the_reply(name, reply, reasoning):
    """Pitfall 26."""
    renderer = renderer_of(name)

    turn = renderer.turn(Chat((CHAT.messages[1], {"role": "assistant", **reply})))

    assert renderer.decode(turn.prompt).rstrip().endswith("<think>")
    assert renderer.decode(turn.tokens[:-1]).split() == [*reasoning.split(), "</think>", "7"]


@pytest.mark.parametrize("name", ["gemma", "gptoss", "qwen3_5_think", "deepseek_r1_distill"])
def test_no_system_turn_is_refused_or_dropped(name):
    roles = ["system", "system", "user", "assistant", "system", "user"]
    messages = [{"role": role, "content": f"Text {at}."} for at, role in enumerate(roles)]

    assert re.findall(r"Text (\d)", renderer_of(name).prompt(messages).text) == [*"012345"]


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v3", "gemma4_v5", "gemma4_v10"])
@pytest.mark.parametrize("thinks", [False, True])
def test_text_stays_before_its_call_where_the_template_would_end_the_turn_with_it(name, thinks):
    renderer = renderer_of(name, enable_thinking=thinks)
    reply = Reply("Looking.", CALLING.tool_calls, reasoning="Hm." * thinks)
    chat = Chat((CHAT.messages[1], reply.message), TOOLS)

    assert read_back(renderer, chat) == reply
    after = renderer.prompt([*chat.messages, CHAT.messages[5]], TOOLS).text
    assert "Looking.<|tool_call>" in after
    assert after.removesuffix("<|channel>thought\n").endswith("<tool_response|>")


@pytest.mark.parametrize(
    ("name", "arguments", "reasons"),
    [
        ("qwen3_5_think", {}, True),
        ("qwen3_5_nothink", {}, False),
        ("deepseek_r1_distill", {}, True),
        ("gptoss", {}, True),
        ("gemma4", {}, False),
        ("gemma4", {"enable_thinking": True}, True),
        ("mistral_medium_3_5", {}, False),
        ("mistral_medium_3_5", {"reasoning_effort": "high"}, True),
    ],
)
def test_it_is_known_whether_reasoning_is_on(name, arguments, reasons):
    assert renderer_of(name, **arguments).reasons == reasons


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "qwen3", "gptoss", "gemma4_v5"])
def test_only_a_label_itself_is_sampled_and_in_the_context_that_trains_it(name):
    renderer = renderer_of(name, enable_thinking=True)
    for messages in (CHAT.messages[:2], CHAT.messages[:6]):
        prompt = renderer.prompt(messages, TOOLS, labels=["yes", "no"])
        turn = renderer.turn(Chat((*messages, Reply("yes").message), TOOLS))

        whole, start = turn.prompt + turn.tokens, len(prompt.tokens)
        assert (whole[:start], renderer.decode(whole[start:-1])) == (prompt.tokens, "yes")
        assert prompt.labels.read(whole[start:]) == "yes"


def test_a_call_that_the_template_would_drop_is_refused():
    two = Reply("", CALLING.tool_calls * 2).message

    with pytest.raises(DataError, match=r"messages\[1\].*only one tool call"):
        renderer_of("gptoss").turn(Chat((CHAT.messages[1], two), TOOLS))


def with_calls(form):
    calls = "{% for c in m.tool_calls or [] %}" + form + "{% endfor %}<|im_end|>"
    return Renderer(make_tokenizer("{{ tools | tojson }}" + CHATML.replace("<|im_end|>", calls)))


def test_a_syntax_that_no_family_has_is_learned_from_its_template():
    renderer = with_calls(
        "<use {{ c.function.name }}>{% for k, v in c.function.arguments.items() %}"
        "<set {{ k }}>{{ v }}</set>{% endfor %}</use>"
    )

    assert read_back(renderer, Chat(CHAT.messages[:5], TOOLS)) == CALLING


def test_a_syntax_that_cannot_be_read_is_refused_as_soon_as_there_are_tools():
    renderer = with_calls("{{ c.function.name }} {{ c.function.arguments.values() | join(' ') }}")

    assert read_back(renderer, Chat(CHAT.messages[:3])) == Reply("Hello.")
    with pytest.raises(DataError, match="tools: cannot be given to this model: its chat template"):
        renderer.prompt(CHAT.messages[:2], TOOLS)
