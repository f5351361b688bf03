"""Which tokens a conversation becomes, and which of them are trained."""

import pytest

from ratoon.core.backend import Completion
from ratoon.core.episodes import Chat
from ratoon.core.errors import DataError, ModelError
from ratoon.tokens import Renderer
from ratoon.tokens.renderer import Exchange
from tests.models import CHATML, make_tokenizer
from tests.tokens.templates import THINKING

TOKENIZER = make_tokenizer()
A, B, AB, END = TOKENIZER.convert_tokens_to_ids(["a", "b", "ab", "<|im_end|>"])
ASKED = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def completion(*tokens):
    return Completion(tokens, (0.0,) * len(tokens), cut_off=False)


def next_prompt(renderer, tokens, stop=()):
    """The prompt that follows a reply of these tokens, and the reply's place in it."""
    first, drawn = renderer.prompt([user("Q")]), completion(*tokens)
    reply = renderer.reply(drawn, stop)
    messages = [user("Q"), reply.message, user("R")]
    return renderer.prompt(messages, after=Exchange(first, drawn, reply)), len(first.tokens)


def spelled_turns(renderer, *messages):
    turns = renderer.turns(Chat(messages))
    return [(renderer.decode(turn.prompt), renderer.decode(turn.tokens)) for turn in turns]


def test_only_replies_are_trained_each_without_its_role_header():
    turns = spelled_turns(Renderer(TOKENIZER), user("Q"), assistant("1"), user("Q"), assistant("2"))

    assert turns == [(ASKED, "1<|im_end|>"), (f"{ASKED}1<|im_end|>\n{ASKED}", "2<|im_end|>")]


def test_the_end_token_is_trained_even_though_it_is_also_the_padding():
    (turn,) = Renderer(TOKENIZER).turns(Chat((user("Q"), assistant("b"))))

    assert TOKENIZER.pad_token_id == END
    assert turn.tokens == (B, END)


def test_a_reply_whose_first_letter_would_merge_into_the_prompt_keeps_it():
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"

    (turn,) = Renderer(make_tokenizer(template)).turns(Chat((user("a"), assistant("b"))))

    assert (turn.prompt, turn.tokens) == ((A,), (B, END))


def test_the_next_prompt_holds_the_sampled_ids_and_not_their_retokenized_text():
    renderer = Renderer(TOKENIZER)

    prompt, start = next_prompt(renderer, (A, B, END))

    assert TOKENIZER.encode("ab") == [AB]
    assert prompt.tokens[start : start + 3] == (A, B, END)
    assert renderer.decode(prompt.tokens) == prompt.text


@pytest.mark.parametrize(
    ("tokens", "stop"), [((A, B), ()), ((A, B, B, B), ("bbb",))], ids=["cut off", "stop string"]
)
def test_a_reply_without_an_end_token_is_closed_in_the_next_prompt(tokens, stop):
    prompt, start = next_prompt(Renderer(TOKENIZER), tokens, stop)

    kept = (A,) if stop else (A, B)
    assert prompt.tokens[start : start + len(kept) + 1] == (*kept, END)
    assert TOKENIZER.decode(prompt.tokens) == prompt.text


def test_a_reply_ends_before_the_earliest_stop_string():
    drawn = completion(*TOKENIZER.encode("yes. No;"))

    assert Renderer(TOKENIZER).reply(drawn, stop=(";", ".")).text == "yes"


def test_a_reply_stops_at_the_templates_closing_token_as_well_as_the_tokenizers():
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|endoftext|>"})

    assert Renderer(tokenizer).stop_tokens == (END, tokenizer.eos_token_id)


@pytest.mark.parametrize(
    "first",
    [assistant("<think>why</think>1"), assistant("1", reasoning_content="why")],
    ids=["in the text", "in its own field"],
)
def test_each_turn_is_trained_with_the_reasoning_that_the_template_later_drops(first):
    renderer = Renderer(make_tokenizer(THINKING))

    turns = spelled_turns(renderer, user("Q"), first, user("Q"), assistant("<think>so</think>2"))

    assert turns == [
        (ASKED, "<think>why</think>1<|im_end|>"),
        (f"{ASKED}1<|im_end|>\n{ASKED}", "<think>so</think>2<|im_end|>"),
    ]


def test_a_live_episode_loses_earlier_reasoning_as_it_would_when_served():
    renderer = Renderer(make_tokenizer(THINKING))

    prompt, _ = next_prompt(renderer, (*TOKENIZER.encode("<think>why</think>1"), END))

    assert renderer.decode(prompt.tokens).startswith(f"{ASKED}1<|im_end|>")


def test_recorded_reasoning_is_spelled_out_for_a_template_that_knows_none():
    turns = spelled_turns(Renderer(TOKENIZER), user("Q"), assistant("1", reasoning_content="why"))

    assert turns == [(ASKED, "<think>why</think>1<|im_end|>")]


def test_with_thinking_off_the_empty_block_is_prompt_and_not_answer():
    renderer = Renderer(make_tokenizer(THINKING), {"enable_thinking": False})

    turns = spelled_turns(renderer, user("Q"), assistant("1"))

    assert turns == [(f"{ASKED}<think></think>", "1<|im_end|>")]


def test_with_thinking_off_a_reply_that_reasons_is_refused():
    renderer = Renderer(make_tokenizer(THINKING), {"enable_thinking": False})

    with pytest.raises(DataError, match=r"messages\[1\].*--chat-template-args"):
        renderer.turns(Chat((user("Q"), assistant("<think>why</think>1"))))


def test_an_argument_that_the_template_lacks_is_named_in_a_warning(caplog):
    Renderer(TOKENIZER, {"enable_thinking": False})

    assert "no argument 'enable_thinking'" in caplog.text


def test_an_adapter_is_rendered_as_it_was_in_training(tiny_model, tmp_path):
    Renderer(make_tokenizer(THINKING), {"enable_thinking": False}).save(tmp_path)

    as_trained = Renderer.load(tiny_model, adapter=tmp_path)
    overridden = Renderer.load(
        tiny_model, adapter=tmp_path, template_args={"enable_thinking": True}
    )

    assert as_trained.prompt([user("Q")]).text == f"{ASKED}<think></think>"
    assert overridden.prompt([user("Q")]).text == ASKED


def test_a_model_without_a_template_is_refused_with_the_remedy():
    with pytest.raises(ModelError, match="--chat-template"):
        Renderer(make_tokenizer(template=None))


def test_a_templates_own_refusal_reaches_the_user():
    strict = "{% if messages[0].role != 'user' %}{{ raise_exception('User first') }}{% endif %}"

    with pytest.raises(DataError, match="User first"):
        Renderer(make_tokenizer(strict + CHATML)).prompt([assistant("1")])
