from hypothesis import given
from hypothesis import strategies as st

from ratoon.core.backend import Completion
from ratoon.tokens import Renderer
from ratoon.tokens.renderer import TextStream
from ratoon.tokens.tools import without_tool_calls
from tests.models import make_tokenizer

TOKENIZER = make_tokenizer()
RENDERER = Renderer(TOKENIZER)
CALL = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
PARTS = ["a", "b", " ", "\n", "é", "🙂", "EN", "END", "<tool", "<tool_call>", "</tool_call>", CALL]


@given(st.lists(st.sampled_from(PARTS)), st.sampled_from([(), ("END", "b\n")]), st.booleans())
def test_what_was_given_out_is_how_the_whole_reply_begins(parts, stop, calls):
    tokens = (*TOKENIZER.encode("".join(parts)), TOKENIZER.eos_token_id)
    stream = TextStream(RENDERER, stop, calls)
    given_out = "".join(map(stream.add, tokens))
    text = RENDERER.reply(Completion(tokens, (), cut_off=False), stop).text
    assert (without_tool_calls(text) if calls else text).startswith(given_out)
    assert stream.sent == len(given_out)


def test_text_waits_only_while_it_may_be_the_start_of_a_stop():
    stream = TextStream(RENDERER, ["END"])
    assert [stream.add(token) for token in TOKENIZER.encode("xENx")] == ["x", "", "", "ENx"]
