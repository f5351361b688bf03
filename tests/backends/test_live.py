"""Answers that join and leave a batch are those of the stock model alone."""

import random
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from ratoon.backends.torch import live, prefix_cache
from ratoon.core.backend import Sampling
from ratoon.core.errors import ModelError, RunError
from tests.backends.live import (
    SIX,
    SYSTEM,
    assert_stock,
    begin,
    count_passes,
    finish,
    make_adapter,
    stock_model,
)
from tests.backends.support import SERVED
from tests.models import make_tokenizer

END = 258
SAMPLINGS = [
    Sampling(9, temperature=0.0),
    Sampling(12, temperature=0.7, stop_tokens=(END, *range(100, 130))),
    Sampling(8, temperature=1.3, top_p=0.6),
    Sampling(1),
]


def form(tokens):
    return [(1,), (2, 3), (4,), (6,), range(20, 250), (7, 8, 9), (11,), (END,)][len(tokens)]


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        *((name, {"cache_tokens": 100, "token_budget": 16}) for name in SERVED),
        ("llama", {}),
        ("llama", {"prefix_tree": False, "cache_tokens": 100}),
        ("scaled_logits", {}),
        ("recurrent", {}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_any_traffic_gets_the_stock_answers(
    make_sampler, tiny_models, tmp_path, architecture, options
):
    model, luck = tiny_models(architecture), random.Random(0)
    targets = ["in_proj"] if architecture == "recurrent" else "all-linear"
    adapter = make_adapter(model, tmp_path, target_modules=targets)
    stock = {"base": stock_model(model), "tuned": stock_model(model, adapter)}
    sampler = make_sampler(architecture, max_length=80, **options)
    sampler.load("tuned", adapter)

    asked = []
    for seed in range(20):
        prompt = SYSTEM[: luck.choice([1, 25, 40])] + (7, 8, 9, 10, seed)[: luck.randrange(6)]
        version, constraint = luck.choice(list(stock)), luck.choice([None, None, form])
        sampling = luck.choice(SAMPLINGS[1:] if constraint else SAMPLINGS)
        sampling = replace(sampling, stop_tokens=(*sampling.stop_tokens, END))
        asked.append((version, begin(sampler, prompt, sampling, version, seed, constraint)))
        for _ in range(luck.randrange(3)):
            sampler.step()
    finish(sampler, *(heard for _, heard in asked))

    for version, heard in asked:
        assert_stock(stock[version], heard)


def test_long_prompts_with_little_in_common_get_the_stock_answers(make_sampler, tiny_model):
    sampler, luck = make_sampler(), random.Random(0)
    answers = [begin(sampler, [*SYSTEM, *luck.choices(range(250), k=300)]) for _ in range(5)]
    finish(sampler, *answers)
    for heard in answers:
        assert_stock(stock_model(tiny_model), heard)


def test_a_tree_is_built_only_for_a_step_at_which_an_answer_joins(make_sampler, monkeypatch):
    trees = Mock(wraps=prefix_cache.PrefixTree)
    monkeypatch.setattr(prefix_cache, "PrefixTree", trees)
    sampler = make_sampler()
    answers = [begin(sampler, (*SYSTEM, n), Sampling(min(3 + n, 6)), seed=n) for n in range(5)]
    finish(sampler, *answers)

    assert trees.call_count == 1


def test_a_request_joins_the_pass_in_hand_and_reads_only_what_is_new(make_sampler):
    sampler = make_sampler()
    passes = count_passes(sampler)
    first = begin(sampler, (*SYSTEM, 1, 2), Sampling(3))
    sampler.step()
    second = begin(sampler, (*SYSTEM, 3, 4, 5), Sampling(4))
    finish(sampler, first, second)
    next_turn = begin(sampler, (*first.request.prompt, *first.tokens, 6), Sampling(1))
    finish(sampler, next_turn)
    sampler.step()

    assert passes == [len(SYSTEM) + 2, 1 + 3, 1 + 1, 1, 1, 2]


@pytest.mark.parametrize("temperature", [0.0, 0.7])
def test_a_lone_answer_that_can_be_guessed_takes_fewer_passes(
    make_sampler, tiny_model, temperature
):
    sampler, sampling = make_sampler(), Sampling(20, temperature=temperature)
    finish(sampler, first := begin(sampler, SYSTEM, sampling))
    passes = count_passes(sampler)

    finish(sampler, again := begin(sampler, SYSTEM, sampling))

    assert again.tokens == first.tokens
    assert len(passes) <= 10
    assert_stock(stock_model(tiny_model), again)


def test_a_long_prompt_does_not_hold_up_the_answers_under_way(make_sampler):
    sampler = make_sampler(token_budget=20)
    passes = count_passes(sampler)
    early = begin(sampler, (1, 2), Sampling(50))
    sampler.step()
    late = begin(sampler, range(100, 200), Sampling(1))
    finish(sampler, late)

    assert max(passes) == 20 + 2
    assert len(early.tokens) == len(passes) == 6


def test_the_cache_drops_what_has_gone_unused_for_longest(make_sampler):
    sampler = make_sampler(max_length=100, cache_tokens=100)
    passes = count_passes(sampler)
    for own in range(100, 220, 20):
        finish(sampler, begin(sampler, (*SYSTEM, *range(own, own + 20)), Sampling(1)))
    for own in (180, 100):
        finish(sampler, begin(sampler, (*SYSTEM, *range(own, own + 20)), Sampling(1)))

    assert passes == [60, *[20] * 5, 1, 20]
    assert {len(kv) for kv in sampler._cache._layers.values()} == {100}


@pytest.mark.parametrize("prefix_tree", [True, False])
def test_answers_that_outgrow_the_cache_take_turns_from_the_oldest(
    make_sampler, tiny_model, prefix_tree
):
    sampler = make_sampler(max_length=50, cache_tokens=1, prefix_tree=prefix_tree)
    answers = [begin(sampler, range(n, n + 10), Sampling(30), seed=n) for n in range(3)]
    for _ in range(30):
        sampler.step()

    assert [len(heard.tokens) for heard in answers] == [30, 16, 7]
    finish(sampler, *answers)
    for heard in answers:
        assert_stock(stock_model(tiny_model), heard)


def test_each_answer_ends_by_its_own_rules(make_sampler):
    sampler, long = make_sampler(max_length=70), Sampling(500, temperature=0.0)
    finish(sampler, whole := begin(sampler, SYSTEM, long))
    texts = [make_tokenizer().decode(whole.tokens[n : n + 1]) for n in range(30)]
    place = next(n for n in range(3, 30) if texts[n].isascii() and texts[n] not in texts[:n])

    by_text = begin(sampler, SYSTEM, replace(long, stop=(texts[place],)))
    by_token = begin(sampler, SYSTEM, replace(long, stop_tokens=(whole.tokens[0],)))
    by_limit = begin(sampler, SYSTEM, replace(long, max_tokens=2))
    forced = begin(sampler, SYSTEM, replace(long, stop_tokens=(END,)), constraint=lambda _: (END,))
    answers = whole, by_text, by_token, by_limit, forced
    finish(sampler, *answers)

    assert [len(heard.tokens) for heard in answers] == [30, place + 1, 1, 2, 1]
    assert [heard.outcome.cut_off for heard in answers] == [True, False, False, True, False]
    assert forced.outcome.allowed == ((END,),)


def test_a_cancelled_answer_hears_no_more_and_costs_no_more(make_sampler, tiny_model, monkeypatch):
    monkeypatch.setattr(live, "DRAFT_TOKENS", 0)
    sampler = make_sampler()
    passes = count_passes(sampler)
    dropped, kept = begin(sampler, (*SYSTEM, 1)), begin(sampler, (*SYSTEM, 2))
    sampler.step()
    sampler.cancel(dropped)
    finish(sampler, kept)
    sampler.cancel(kept)

    assert (len(dropped.tokens), dropped.outcome, passes[1:]) == (1, None, [1] * 5)
    assert_stock(stock_model(tiny_model), kept)


def out_of_memory(_, inputs, output):
    if (inputs[0] == END).any():
        raise torch.OutOfMemoryError


def overflow(_, inputs, output):
    return output.masked_fill(inputs[0][..., None] == END, torch.nan)


@pytest.mark.parametrize("prefix_tree", [True, False])
@pytest.mark.parametrize(("fault", "error"), [(out_of_memory, RunError), (overflow, RunError)])
def test_an_answer_that_breaks_the_pass_ends_alone(
    make_sampler, tiny_model, fault, error, prefix_tree
):
    sampler = make_sampler(token_budget=16, prefix_tree=prefix_tree)
    sampler._base.get_input_embeddings().register_forward_hook(fault)
    others = [begin(sampler, (*SYSTEM, n), Sampling(12), seed=n) for n in range(3)]
    faulty = begin(sampler, (*SYSTEM, *range(40), END, 5))
    finish(sampler, faulty, *others)
    finish(sampler, later := begin(sampler, faulty.request.prompt[:-2]))

    assert isinstance(faulty.outcome, error)
    for heard in (*others, later):
        assert_stock(stock_model(tiny_model), heard)


@pytest.mark.parametrize("last", [[], [(5, 9999)]], ids=["raises", "allows an unknown token"])
def test_an_answer_whose_constraint_fails_ends_alone(make_sampler, tiny_model, last):
    sampler = make_sampler()
    faulty = begin(sampler, SYSTEM, constraint=lambda tokens: [(1, 2), (3, 4), *last][len(tokens)])
    other = begin(sampler, SYSTEM)
    finish(sampler, faulty, other)

    assert (type(faulty.outcome), len(faulty.tokens)) == (IndexError, 2)
    assert_stock(stock_model(tiny_model), other)


@pytest.mark.parametrize(
    ("prompt", "version", "message"),
    [
        ((), "base", "1 to 49 tokens, not 0"),
        ((1,) * 50, "base", "1 to 49 tokens, not 50"),
        ((1, 259), "base", "does not know"),
        ((-1,), "base", "does not know"),
        ((1,), "other", "'other' is not loaded"),
    ],
)
def test_what_cannot_be_answered_is_refused_at_once(make_sampler, prompt, version, message):
    with pytest.raises(ModelError, match=message):
        begin(make_sampler(max_length=50), prompt, SIX, version)
