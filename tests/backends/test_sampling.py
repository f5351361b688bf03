"""Answers are drawn from the model's distribution, by the run's settings and their own seeds."""

import json
import shutil

import pytest
import torch
from scipy.stats import chisquare
from transformers import AutoModelForCausalLM

from ratoon.backends.answers import Answer
from ratoon.backends.torch.backend import TorchBackend
from ratoon.backends.torch.loading import TorchSettings
from ratoon.core.backend import Continuation, Example, Request, Sampling, Update
from tests.models import make_sentencepiece, make_tokenizer

PROMPT = (10, 20, 30)


def requests(count):
    return [Request(PROMPT, seed) for seed in range(count)]


@torch.no_grad()
def stock_logits(folder):
    return AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([PROMPT])).logits[0, -1]


@pytest.mark.parametrize("temperature", [0.6, 1.5])
def test_frequencies_follow_the_softmax_at_the_temperature(make_backend, tiny_model, temperature):
    answers = make_backend(tuning="none").sample(requests(4000), Sampling(1, temperature))

    expected = 4000 * (stock_logits(tiny_model).double() / temperature).softmax(-1)
    seen = torch.bincount(torch.tensor([a.tokens[0] for a in answers]), minlength=len(expected))
    common = expected >= 10
    pooled = [
        [*counts[common].tolist(), counts[~common].sum().item()] for counts in (seen, expected)
    ]
    assert common.sum() > 20
    assert chisquare(*pooled).pvalue > 0.01


def test_greedy_gives_the_stock_models_answer_whatever_the_seed(make_backend, tiny_model):
    answers = make_backend(tuning="none").sample(requests(3), Sampling(8, temperature=0))

    stock = AutoModelForCausalLM.from_pretrained(tiny_model).generate(
        torch.tensor([PROMPT]), do_sample=False, max_new_tokens=8
    )
    assert {answer.tokens for answer in answers} == {tuple(stock[0, len(PROMPT) :].tolist())}


def test_the_models_own_generation_defaults_never_apply(tiny_model, tmp_path):
    """Hidden defaults such as top-k would make a group nearly identical."""
    folder = shutil.copytree(tiny_model, tmp_path / "opinionated")
    defaults = {"top_k": 1, "top_p": 0.1, "temperature": 0.01, "repetition_penalty": 5.0}
    (folder / "generation_config.json").write_text(json.dumps(defaults | {"do_sample": True}))

    opinionated, plain = (
        TorchBackend(TorchSettings(model=str(model))).sample(requests(8), Sampling(6))
        for model in (folder, tiny_model)
    )

    assert [answer.tokens for answer in opinionated] == [answer.tokens for answer in plain]
    assert len({answer.tokens for answer in opinionated}) == 8


def test_an_answer_depends_on_its_seed_and_not_on_its_batch(make_backend):
    backend, sampling = make_backend(), Sampling(10)
    others = [Request((10, 20), 7), Request((*PROMPT, 40), 7), Request(PROMPT, 8)]

    (alone,) = backend.sample([Request(PROMPT, 7)], sampling)
    *_, other_seed, in_batch = backend.sample([*others, Request(PROMPT, 7)], sampling)

    assert in_batch.tokens == alone.tokens
    assert other_seed.tokens != alone.tokens


@pytest.mark.parametrize("length", [1, 3], ids=["one token", "across tokens"])
def test_an_answer_ends_with_the_token_that_completes_a_stop_string(make_backend, length):
    backend, decode = make_backend(), make_tokenizer().decode
    seed, tokens, end = next(
        (seed, answer.tokens, end)
        for seed, answer in enumerate(backend.sample(requests(8), Sampling(12)))
        for end in range(5, 12)
        if decode(answer.tokens[end - length : end]).isascii()
    )
    stop = decode(tokens[end - length : end])

    (answer,) = backend.sample([Request(PROMPT, seed)], Sampling(12, stop=("unseen", stop)))

    assert answer.tokens == tokens[:end]
    assert not answer.cut_off


@pytest.mark.parametrize(("stop", "said"), [("b ", "a b a"), ("🙂", "a b a 🙂"), (" b", "a b")])
def test_a_stop_string_may_end_in_a_space_or_a_character_that_no_token_has_alone(stop, said):
    tokenizer = make_sentencepiece()
    tokens = tokenizer.encode("a b a 🙂 a", add_special_tokens=False)
    answer = Answer(Request(PROMPT, 0), Sampling(99, stop=(stop,)), 999, tokenizer.decode, None)

    assert tokenizer.decode(answer.replay(tokens, [0.0] * len(tokens)).tokens) == said


def test_only_an_answer_without_its_stop_token_counts_as_cut_off(make_backend):
    backend = make_backend()
    (free,) = backend.sample(requests(1), Sampling(4))

    (stopped,) = backend.sample(requests(1), Sampling(4, stop_tokens=free.tokens[-1:]))

    assert stopped.tokens == free.tokens
    assert (free.cut_off, stopped.cut_off) == (True, False)


def test_an_answer_is_cut_off_where_the_context_ends(make_backend):
    backend = make_backend("gpt2")

    (answer,) = backend.sample([Request((1,) * (backend.context_length - 3), 0)], Sampling(10))

    assert (len(answer.tokens), answer.cut_off) == (3, True)


def test_tokens_are_streamed_under_their_requests_index(make_backend):
    heard = [[], [], []]

    answers = make_backend().sample(
        requests(3), Sampling(5), on_token=lambda index, token: heard[index].append(token)
    )

    assert heard == [list(answer.tokens) for answer in answers]


def test_the_next_sample_reflects_an_update_and_a_frozen_version_does_not(make_backend):
    """A stale sampler would go on drawing from the first weights, or from their cache."""
    backend, greedy = make_backend(), Sampling(3, temperature=0)
    before = backend.sample(requests(1), greedy)
    backend.freeze("start")

    for _ in range(8):
        backend.train_step([Example(PROMPT, (7, 8, 9), weight=1 / 3)], Update(1e-2))

    (after,) = backend.sample(requests(1), greedy)
    (scored,) = backend.logprobs([Continuation(PROMPT, after.tokens)])
    assert after.tokens == (7, 8, 9) != before[0].tokens
    assert after.logprobs == pytest.approx(scored, abs=1e-4)
    assert backend.sample(requests(1), greedy, version="start") == before
