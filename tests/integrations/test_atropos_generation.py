"""Environments that sample through OpenAI's routes, and encode the answers themselves."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import httpx
import openai
import pytest

from ratoon.core.backend import Completion, Sampling
from ratoon.integrations.atropos.feed import Feed
from ratoon.integrations.atropos.generation import Generations, generating
from ratoon.tokens import Renderer
from tests.models import make_tokenizer
from tests.tools import free_port

TOKENIZER = make_tokenizer()
CHAT = [{"role": "user", "content": "Q"}]
PROMPT = TOKENIZER.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
TEXT = "<think>ab</think>ab"


def encode(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


class Speller:
    """Spells its answer letter by letter, which encoding the text does not."""

    def __init__(self):
        self.prompts = []

    def sample(self, requests, sampling):
        self.prompts += [list(request.prompt) for request in requests]
        tokens = (*(encode(letter)[0] for letter in TEXT), TOKENIZER.eos_token_id)
        return [Completion(tokens, (-1.0,) * len(tokens), False) for _ in requests]


@pytest.fixture(scope="module")
def served():
    renderer, port = Renderer(TOKENIZER), free_port()
    generations = Generations(renderer, Sampling(30, stop_tokens=renderer.stop_tokens), 300, 100, 0)
    url, http = f"http://127.0.0.1:{port}/v1", httpx.Client(trust_env=False)
    client = openai.OpenAI(base_url=url, api_key="none", max_retries=0, http_client=http)
    with generating(generations, port), client:
        yield generations, client


def answering(ask, work):
    with ThreadPoolExecutor(1) as thread:
        asked = thread.submit(ask)
        while not asked.done():
            work()
        return asked.result()


@pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions
def test_a_chat_and_a_completion_get_the_whole_text(served):
    (generations, client), sampler = served, Speller()

    def ask():
        chat = client.chat.completions.create(model="m", messages=CHAT, n=32, logprobs=False)
        return chat, client.completions.create(model="m", prompt=PROMPT, stop="</think>")

    chat, completion = answering(ask, lambda: generations.answer(sampler, 64))
    assert [(c.message.content, c.finish_reason) for c in chat.choices] == [(TEXT, "stop")] * 32
    assert completion.choices[0].text == "<think>ab"
    assert sampler.prompts == [encode(PROMPT)] * 33


def test_an_answer_that_was_encoded_anew_still_grows_old(served):
    (generations, client), api, clock = served, mock.Mock(), mock.Mock(return_value=0)
    feed = Feed(
        refused=[],
        api=api,
        generations=generations,
        loop=mock.Mock(run=list),
        rows=1,
        vocabulary=300,
        max_length=100,
        remote_timeout=0.001,
        updates=clock,
        services=[],
    )
    api.batch.return_value = []
    answering(
        lambda: client.chat.completions.create(model="m", messages=CHAT),
        lambda: feed._next(Speller(), 0),
    )
    prompt, answer = encode(PROMPT), encode(f"{TEXT}<|im_end|>\n")
    row = {"tokens": [prompt + answer], "masks": [[-100] * len(prompt) + answer], "scores": [1]}
    api.batch.return_value, clock.return_value = [row], 2
    assert [bool(feed._next(Speller(), max_age)) for max_age in (1, 2)] == [False, True]


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        (
            "generate",
            {"prompt": {"prompt_token_ids": [5]}, "prompt_logprobs": 0},
            "prompt_logprobs",
        ),
        ("v1/completions", {"prompt": "Q", "logprobs": 1}, "logprobs"),
        ("v1/completions", {"prompt": "Q" * 100}, "prompt"),
        ("v1/chat/completions", {"messages": CHAT, "stream": True}, "stream"),
        ("v1/chat/completions", {"messages": CHAT, "tools": [{}]}, "tools"),
        ("v1/chat/completions", {"messages": [{"role": "?"}]}, "messages[0].role"),
    ],
)
def test_what_cannot_be_given_is_refused_and_logged(served, caplog, route, body, field):
    url = str(served[1].base_url).removesuffix("v1/") + route
    response = httpx.post(url, json=body, trust_env=False)
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)
    assert f"request was refused: {field}: " in caplog.text
