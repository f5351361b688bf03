"""What is special to models with recurrent states. The engines' other tests cover them too."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from ratoon.backends.torch import mixers
from ratoon.backends.torch.engine import PlainEngine
from ratoon.backends.torch.tree_engine import TreeEngine
from ratoon.core.backend import Example, Request, Sampling
from tests.backends.live import SYSTEM, assert_stock, begin, count_passes, finish, stock_model
from tests.backends.support import HYBRIDS, flat
from tests.backends.test_engines import batch, step
from tests.backends.test_turns import converse, two_choices

PROJECTIONS = {
    "convolutions": ["conv.in_proj", "conv.out_proj"],
    "linear_attention": [f"in_proj_{name}" for name in ("qkv", "z", "a", "b")] + ["out_proj"],
}


@pytest.mark.parametrize("architecture", HYBRIDS)
def test_turns_with_constraints_give_every_projection_the_plain_gradients(
    make_backend, architecture
):
    tree = make_backend(architecture, token_budget=24)
    examples = [
        Example(prompt, a.tokens, 0.01, n % 3 - 0.8, a.logprobs, allowed=a.allowed)
        for n, (prompt, a) in enumerate(converse(tree, [None, two_choices, None]))
    ]

    _, ours = step(tree, examples)
    _, stock = step(make_backend(architecture, prefix_tree=False), examples)

    for projection in PROJECTIONS[architecture]:
        assert max(g.abs().max() for name, g in stock.items() if projection in name) > 1e-3
    torch.testing.assert_close(ours, stock, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("architecture", ["convolutions_and_experts", "linear_and_experts"])
def test_a_hybrid_with_experts_gets_the_plain_gradients(make_backend, architecture):
    tree = make_backend(architecture, tuning="full", token_budget=100)
    plain = make_backend(architecture, tuning="full", prefix_tree=False)
    assert isinstance(tree.engine, TreeEngine)

    (_, ours), (_, stock) = step(tree, batch()[3:]), step(plain, batch()[3:])

    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", HYBRIDS)
def test_a_fully_tuned_hybrid_in_bfloat16_is_saved_as_the_stock_model(
    make_backend, architecture, tmp_path
):
    backend = make_backend(architecture, tuning="full", precision="bfloat16")
    (answer,) = backend.sample([Request(SYSTEM, seed=0)], Sampling(8, temperature=0.7))
    result, _ = step(backend, [Example(SYSTEM, answer.tokens, weight=1.0)])

    backend.engine.model.save_pretrained(tmp_path)

    assert flat(result.logprobs) == pytest.approx(answer.logprobs, abs=0.3)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    torch.testing.assert_close(saved, backend.engine.model.state_dict(), check_device=False)


def test_a_hybrid_that_fails_the_probe_gets_its_stock_layers_back(make_backend, monkeypatch):
    monkeypatch.setattr(mixers, "softplus", torch.zeros_like)

    backend = make_backend("linear_attention")

    assert isinstance(backend.engine, PlainEngine)
    plain = make_backend("linear_attention", prefix_tree=False)
    assert backend.logprobs(batch()[-2:]) == plain.logprobs(batch()[-2:])


def test_states_count_towards_the_budget_of_the_cache(make_backend):
    backend = make_backend("linear_attention", cache_tokens=120)
    rows, hold = [], backend.engine.state_tokens
    backend.engine.model.lm_head.register_forward_hook(lambda _, __, out: rows.append(len(out)))

    backend.sample([Request((1, 2), seed) for seed in range(20)], Sampling(4))

    assert hold == (4 * 8 * 8 + 3 * 64) / (2 * 2 * 8)
    assert max(rows) == 120 // (4 + hold)
    assert len(backend.engine._store.states._states) == 120 // hold


def test_serving_keeps_the_state_where_requests_part_and_where_an_answer_ends(
    make_sampler, tiny_models
):
    sampler = make_sampler("linear_attention", max_length=100, cache_tokens=100)
    passes, answers = count_passes(sampler), []
    for own in (1, 2, 3):
        answers.append(begin(sampler, (*SYSTEM, own, own), Sampling(10)))
        finish(sampler, answers[-1])
    answers.append(begin(sampler, (*answers[-1].request.prompt, *answers[-1].tokens, 6)))
    finish(sampler, answers[-1])

    assert passes[::10] == [len(SYSTEM) + 2, len(SYSTEM) + 2, 2, 2]
    for heard in answers:
        assert_stock(stock_model(tiny_models("linear_attention")), heard)
