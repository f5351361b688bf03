"""Every way of attending over a tree gives what one mask over all of it would."""

import random

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode

from ratoon.backends.torch import masked
from ratoon.backends.torch.attention import TreeAttention
from ratoon.backends.torch.sight import Sight
from ratoon.backends.torch.tree import PrefixTree
from ratoon.core.backend import Request, Sampling
from tests.backends.conftest import CUDA
from tests.backends.support import flat
from tests.backends.test_engines import batch, step

pytestmark = pytest.mark.usefixtures("without_kernels")


class Calls(TorchDispatchMode):
    """Notes the arguments of each call of the operators with this in their names."""

    def __init__(self, name):
        super().__init__()
        self.name, self.seen = name, []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if self.name in operator.name():
            self.seen.append((*arguments, *options.values()))
        return operator(*arguments, **options)


def grown(rng):
    """A tree whose sequences part after few tokens or many."""
    sequences = [()]
    for _ in range(rng.randint(1, 12)):
        stem, length = rng.choice(sequences), rng.choice([1, 2, 5, 40])
        stem = stem[: rng.choice([len(stem), rng.randint(0, len(stem))])]
        sequences.append((*stem, *rng.choices(range(9), k=length)))
    return PrefixTree(sequences[1:])


def attend(sight, query, kv, window=0):
    return TreeAttention(sight, lambda layer, own: kv)(0, query, kv[: len(query)], 0.3, window)


def with_one_mask(tree, nodes, query, kv, window):
    keys, rows = np.arange(len(tree)), nodes[:, None]
    near = tree.positions[rows] - tree.positions < (window or len(tree))
    mask = torch.tensor((keys <= rows) & (rows < tree.ends) & near, device=query.device)
    heads = (x.transpose(0, 1).float() for x in (query, *kv.unbind(1)))
    return scaled_dot_product_attention(*heads, mask, scale=0.3, enable_gqa=True).transpose(0, 1)


def check_random_trees(window, device="cpu", dtype=torch.float32, tolerance=1e-4):
    torch.manual_seed(0)
    for rng in map(random.Random, range(24)):
        tree = grown(rng)
        every, last = np.arange(len(tree)), np.unique([path[-1] for path in tree.paths])
        some = np.sort(rng.sample(range(len(tree)), (len(tree) + 1) // 2))
        nodes = rng.choice([every, every[len(tree) // 2 :], last, some])
        query, kv = inputs = [
            torch.randn(shape, device=device, dtype=dtype, requires_grad=True)
            for shape in [(len(nodes), 6, 8), (len(tree), 2, 2, 8)]
        ]
        sight, places = Sight.of(tree, nodes, every), np.array(rng.sample([*every], len(tree)))

        ours, expected = attend(sight, *inputs, window), with_one_mask(tree, nodes, *inputs, window)
        with torch.no_grad():
            inferred = attend(sight, query, kv, window)
            moved = attend(Sight.of(tree, nodes, places), query, kv[places.argsort()], window)

        pull = torch.randn_like(ours)
        torch.testing.assert_close(
            [ours.float(), inferred.float(), *torch.autograd.grad(ours, inputs, pull)],
            [expected, expected, *torch.autograd.grad(expected, inputs, pull.float())],
            atol=tolerance,
            rtol=tolerance,
        )
        assert device != "cpu" or moved.equal(inferred)


@pytest.mark.parametrize("window", [0, 9])
def test_small_blocks(monkeypatch, window):
    monkeypatch.setitem(masked.BLOCKING, "cpu", masked.Blocking(7, 50, folded=4, recomputed=False))
    check_random_trees(window)


@pytest.mark.parametrize("flash_precision", [torch.float32, torch.bfloat16], ids=["flash", "masks"])
def test_the_paths_of_a_gpu(as_on_a_gpu, flash_precision):
    as_on_a_gpu(flash_precision)
    check_random_trees(window=0)


@pytest.mark.parametrize("window", [0, 9])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize("device", [CUDA])
def test_the_kernels_of_a_real_gpu(device, dtype, tolerance, window):
    check_random_trees(window, device, dtype, tolerance)


@pytest.mark.parametrize("architecture", ["partly_sliding", "linear_attention"])
def test_an_update_on_the_flash_kernels_has_the_plain_gradients(
    make_backend, as_on_a_gpu, architecture
):
    backend = make_backend(architecture, token_budget=100)
    _, stock = step(make_backend(architecture, prefix_tree=False), batch())
    if backend.engine.model.device.type == "cpu":
        as_on_a_gpu(torch.float32)

    torch.testing.assert_close(step(backend, batch())[1], stock, atol=1e-4, rtol=0)


def group_of_answers(dtype=torch.float32):
    """Four prompts with 300 tokens in common, and eight answers to each."""
    answers = [(0,) * 300 + (p,) * 200 + (a,) * 31 for p in range(1, 5) for a in range(5, 13)]
    tree = PrefixTree(answers)
    query, kv = (torch.randn(len(tree), *shape, dtype=dtype) for shape in [(4, 8), (2, 2, 8)])
    return tree, query.requires_grad_(), kv.requires_grad_()


def test_in_bfloat16_a_gpu_covers_a_tree_with_two_flash_calls_and_no_mask(as_on_a_gpu):
    as_on_a_gpu()
    tree, query, kv = group_of_answers(torch.bfloat16)
    nodes = np.arange(len(tree))

    with Calls("attention") as calls:
        attend(Sight.of(tree, nodes, nodes), query, kv, window=4096)

    causal, whole = calls.seen
    assert (len(causal[0]), len(causal[1])) == (len(tree), len(tree))
    assert (len(whole[0]), len(whole[1])) == (len(tree) - 300 + 32 * 31, 300 + 4 * 200)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_on_a_gpu_a_layer_keeps_no_mask_and_no_copy_of_a_key(as_on_a_gpu, dtype):
    """The token budget counts a layer's queries, keys, values and outputs."""
    as_on_a_gpu()
    tree, query, kv = group_of_answers(dtype)
    nodes, kept = np.arange(len(tree)), []

    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.nbytes), lambda x: x):
        attend(Sight.of(tree, nodes, nodes), query, kv)

    log_sums = 4 * len(tree) * 4
    assert kv.nbytes < sum(kept) <= 2 * query.nbytes + kv.nbytes + log_sums


@torch.no_grad()
def test_a_gpus_masks_are_not_repeated_for_heads_and_need_no_padded_copy(as_on_a_gpu):
    as_on_a_gpu()
    tree, query, kv = group_of_answers()
    nodes = np.arange(len(tree))

    with Calls("attention") as calls:
        attend(Sight.of(tree, nodes, nodes), query, kv)

    masks = [call[-2] for call in calls.seen]
    assert sum(mask.shape[-2] for mask in masks) < 1.1 * len(tree)
    assert any(mask.shape[-1] % 8 for mask in masks)
    assert not any(mask.stride(-2) % 8 for mask in masks)


@pytest.mark.parametrize(("shared", "own", "blocks"), [(2000, 5, 1), (0, 2000, 8)])
@torch.no_grad()
def test_answers_attend_together_only_if_they_have_much_in_common(shared, own, blocks):
    tree = PrefixTree([(0,) * shared + (n,) * own for n in range(1, 9)])
    sight = Sight.of(tree, np.array([path[-1] for path in tree.paths]), np.arange(len(tree)))

    with Calls("attention") as calls:
        attend(sight, torch.randn(8, 4, 8), torch.randn(len(tree), 2, 2, 8))

    assert len(calls.seen) == blocks


@pytest.mark.parametrize(("architecture", "prompts"), [("partly_sliding", 12), ("llama", 3)])
def test_decoding_without_ratoons_kernels_draws_the_plain_answers(
    make_backend, architecture, prompts
):
    requests = [Request(example.prompt, seed) for seed, example in enumerate(batch()[:prompts])]
    sampling = Sampling(14, temperature=0.3, stop_tokens=tuple(range(0, 250, 6)))

    ours = make_backend(architecture, cuda_graphs=False).sample(requests, sampling)
    stock = make_backend(architecture, prefix_tree=False).sample(requests, sampling)

    assert [answer.tokens for answer in ours] == [answer.tokens for answer in stock]
    assert flat(a.logprobs for a in ours) == pytest.approx(
        flat(a.logprobs for a in stock), abs=2e-4
    )
