"""The tree engine computes what the stock model does."""

import random
from itertools import product

import pytest
import torch

from ratoon.backends.torch.engine import PlainEngine
from ratoon.backends.torch.tree_engine import TreeEngine
from ratoon.core.backend import Continuation, Example, Request, Sampling, Update
from tests.backends.support import ATTENTION_ONLY, HYBRIDS, SERVED, count_passes, flat, prefixes


def batch():
    """Shared system text, groups, twin answers, a second turn and an unrelated prompt."""
    rng = random.Random(0)

    def tokens(count):
        return tuple(rng.randrange(250) for _ in range(count))

    system = tokens(40)
    prompts = [system + tokens(150), system + tokens(7), system, tokens(1)]
    pairs = [(prompt, tokens(rng.randint(1, 30))) for prompt in prompts for _ in range(3)]
    prompt, answer = pairs[3]
    pairs += [(prompt, answer), (prompt, answer + tokens(2)), (prompt + answer + tokens(9), (4, 5))]
    return [
        Example(
            prompt,
            answer,
            weight=0.01,
            advantage=rng.uniform(-1, 1),
            sampled_logprobs=(-6.0,) * len(answer),
            reference_logprobs=(-6.5,) * len(answer),
        )
        for prompt, answer in pairs
    ]


def step(backend, examples):
    update = Update(0.0, max_grad_norm=0, temperature=0.7, kl_weight=0.01, entropy_bonus=0.1)
    result = backend.train_step(examples, update)
    return result, {name: parameter.grad for name, parameter in backend.parameters.items()}


@pytest.mark.parametrize("token_budget", [16, 100, 4096])
@pytest.mark.parametrize("tuning", ["lora", "full"])
@pytest.mark.parametrize("architecture", SERVED)
def test_tree_and_plain_paths_agree_with_their_gradients(
    make_backend, architecture, tuning, token_budget
):
    tree = make_backend(architecture, tuning=tuning, token_budget=token_budget)
    plain = make_backend(architecture, tuning=tuning, prefix_tree=False)
    assert isinstance(tree.engine, TreeEngine)

    (ours, our_gradients), (stock, stock_gradients) = step(tree, batch()), step(plain, batch())

    assert flat(ours.logprobs) == pytest.approx(flat(stock.logprobs), abs=1e-4)
    assert ours.loss == pytest.approx(stock.loss, abs=1e-4)
    assert stock.grad_norm > 0.1
    torch.testing.assert_close(our_gradients, stock_gradients, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("architecture", "cache_tokens"),
    [*product(ATTENTION_ONLY, [60, 16384]), *product(HYBRIDS, [600])],
)
def test_tree_and_plain_paths_draw_the_same_answers(make_backend, architecture, cache_tokens):
    tree = make_backend(architecture, token_budget=64, cache_tokens=cache_tokens)
    plain = make_backend(architecture, prefix_tree=False)
    requests = [Request(example.prompt, seed) for seed, example in enumerate(batch())]
    sampling = Sampling(20, temperature=0.3, stop_tokens=tuple(range(0, 250, 12)))

    ours, stock = tree.sample(requests, sampling), plain.sample(requests, sampling)

    assert [answer.tokens for answer in ours] == [answer.tokens for answer in stock]
    assert len({len(answer.tokens) for answer in ours}) > 3
    assert flat(a.logprobs for a in ours) == pytest.approx(
        flat(a.logprobs for a in stock), abs=2e-4
    )


@pytest.mark.parametrize("token_budget", [200, 4096])
def test_each_distinct_token_is_computed_once_if_the_budget_holds_a_prompt(
    make_backend, token_budget
):
    backend = make_backend(token_budget=token_budget)
    computed = count_passes(backend)

    step(backend, batch())

    inputs = [example.prompt + example.tokens[:-1] for example in batch()]
    assert sum(computed) == len(prefixes(inputs))


def test_a_prompt_far_longer_than_the_budget_keeps_few_tokens_graphs_at_once(make_backend):
    def most_saved(token_budget):
        held, most = [0], [0]

        class Saved:
            def __init__(self, tensor):
                self.tensor, self.size = tensor.detach(), tensor.nbytes * tensor.requires_grad
                held[0] += self.size
                most[0] = max(most[0], held[0])

            def __del__(self):
                held[0] -= self.size

        backend = make_backend(token_budget=token_budget)
        passes = count_passes(backend)
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            step(backend, [Example(tuple(range(250)) * 4, (1, 2, 3), weight=1.0)])
        assert max(passes) <= token_budget
        return most[0]

    assert most_saved(50) < most_saved(1024) / 4


def test_an_adapter_on_the_top_layer_gets_the_plain_gradients(make_backend):
    _, ours = step(make_backend(lora_layers=1, token_budget=32), batch())
    _, stock = step(make_backend(lora_layers=1, prefix_tree=False), batch())

    assert all("layers.1." in name for name in ours)
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", ["recurrent", "scaled_logits", "longrope"])
def test_a_model_that_the_tree_cannot_serve_trains_on_the_plain_path(
    make_backend, architecture, caplog
):
    backend = make_backend(architecture)
    assert isinstance(backend.engine, PlainEngine)
    assert "plain path" in caplog.text

    (answer,) = backend.sample([Request((1, 2, 3), seed=0)], Sampling(6))
    result = backend.train_step([Example((1, 2, 3), answer.tokens, weight=1.0)], Update(1e-3))
    (after,) = backend.logprobs([Continuation((1, 2, 3), answer.tokens)])

    assert result.logprobs[0] == pytest.approx(answer.logprobs, abs=1e-4)
    assert sum(after) > sum(answer.logprobs)


@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_bfloat16_stays_close_to_float32_and_trains_float32_weights(make_backend, tuning):
    half = make_backend(tuning=tuning, precision="bfloat16", token_budget=100)
    assert isinstance(half.engine, TreeEngine)

    (ours, gradients), (exact, _) = step(half, batch()), step(make_backend(tuning=tuning), batch())
    (answer,) = half.sample([Request((1, 2, 3), seed=0)], Sampling(8))

    assert flat(ours.logprobs) == pytest.approx(flat(exact.logprobs), abs=0.5)
    assert {gradient.dtype for gradient in gradients.values()} == {torch.float32}
    (scored,) = half.logprobs([Continuation((1, 2, 3), answer.tokens)])
    assert answer.logprobs == pytest.approx(scored, abs=0.2)
