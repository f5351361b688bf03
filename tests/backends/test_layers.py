"""The quicker layers compute what the stock ones do, in each build of the kernels and without."""

import copy
import ctypes
import os
from importlib import resources

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.nn.functional import rms_norm, silu
from transformers import AutoModelForCausalLM
from transformers.models.llama.modeling_llama import rotate_half

from ratoon.backends.torch import kernels, layers
from ratoon.backends.torch.backend import TorchBackend
from ratoon.backends.torch.engine import FORBIDDEN
from ratoon.backends.torch.fused import prepare
from ratoon.backends.torch.layers import FrozenLinear, freeze_linears, fuse_adapter
from ratoon.backends.torch.loading import TorchSettings
from ratoon.backends.torch.sight import Sight
from ratoon.backends.torch.tree import PrefixTree
from ratoon.backends.torch.tree_engine import TreeEngine
from ratoon.core.backend import BASE, Example, Update
from tests.models import make_tokenizer

NEEDS = {"avx2": "avx2", "avx512": "avx512_bw", "bfloat16": "avx512_bf16"}


@pytest.fixture(params=NEEDS)
def dtype(request, monkeypatch):
    """Switches to one build of the kernels, and gives its precision."""
    if not (kernels.build_for(torch.float32) or os.environ.get("RATOON_TEST_EVERYTHING")):
        pytest.skip("the kernels are built for Linux on x86-64")
    if not torch.cpu.get_capabilities().get(NEEDS[request.param]):
        pytest.skip(f"needs {NEEDS[request.param]}")
    library = ctypes.CDLL(str(resources.files(kernels.PACKAGE) / f"{request.param}.so"))
    dtype = torch.bfloat16 if request.param == "bfloat16" else torch.float32
    monkeypatch.setattr(kernels, "library", {dtype: library}.get)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    torch.manual_seed(0)
    yield dtype
    torch.set_num_threads(threads)


def assert_near(ours, exact, dtype):
    """Within the precision's rounding, as a share of each tensor's largest value."""
    share = 0.02 if dtype == torch.bfloat16 else 1e-5
    for got, wanted in zip(ours, exact, strict=True):
        tolerance = share * max(wanted.abs().max().item(), 0.1)
        torch.testing.assert_close(got.double(), wanted.double(), atol=tolerance, rtol=0)


def assert_same_function(ours, stock, inputs, dtype):
    """The output and the gradients are those of ``stock`` in double precision."""
    results = []
    for function, precision in (ours, dtype), (stock, torch.float64):
        given = [x.to(dtype).to(precision).requires_grad_() for x in inputs]
        output = function(*given)
        direction = torch.arange(output.numel()).cos().view(output.shape).to(dtype).to(precision)
        results.append([output, *torch.autograd.grad(output, given, direction)])
    assert_near(*results, dtype)


def network():
    torch.manual_seed(0)
    sizes = [(12, 70, True), (70, 231, False), (231, 6, True), (6, 5, True)]
    return torch.nn.Sequential(*(torch.nn.Linear(*size) for size in sizes))


def assert_adapted_alike(rows, dtype, **variant):
    """Against PEFT's layers on the stock network, before and after a step."""
    config = LoraConfig(**{"r": 6} | variant, target_modules=["0", "1"])
    stock = get_peft_model(network().to(dtype).float(), copy.deepcopy(config))
    base = network().to(dtype).requires_grad_(False)
    freeze_linears(base)
    fuse_adapter(config)
    ours = get_peft_model(base, config)
    x = torch.randn(1, rows, 12).to(dtype)
    for _ in range(2):
        ours.load_state_dict(stock.state_dict())
        prepare(ours)
        results = []
        for model, given in (ours, x), (stock, x.float()):
            weights, output = [p for p in model.parameters() if p.requires_grad], model(given)
            with torch.no_grad():
                again = model(given)
            results.append([output, again, *torch.autograd.grad(output.square().mean(), weights)])
        assert_near(*results, dtype)
        for weight in weights:
            weight.data += 0.1 * torch.randn_like(weight)
    return base


@pytest.mark.parametrize("rows", [1, 17, 100, 301])
def test_an_adapted_layer_has_the_outputs_and_gradients_of_peft(dtype, rows):
    base = assert_adapted_alike(rows, dtype)
    assert isinstance(base[2], FrozenLinear)
    assert base[1].matrices


@pytest.mark.parametrize(
    "variant", [{"r": 3}, {"r": 130}, {"use_rslora": True}, {"use_dora": True}]
)
def test_so_does_an_unusual_adapter(variant):
    assert_adapted_alike(7, torch.float32, **variant)


def test_so_does_a_layer_without_the_kernels(without_kernels):
    assert_adapted_alike(7, torch.float32)


def test_so_does_a_layer_whose_large_products_go_to_intels_matrix_units(dtype, monkeypatch):
    monkeypatch.setattr(layers, "MATRIX_UNITS", True)
    assert_adapted_alike(layers.FEW_ROWS + 1, dtype)


@pytest.mark.parametrize("shape", [(1, 1, 2), (5, 3, 36), (200, 3, 64)])
def test_the_kernels_on_rows_match_their_formulas(dtype, shape):
    x, weight = 3 * torch.randn(shape), torch.randn(shape[2]).to(dtype)
    angles = torch.randn(shape[0], 1, shape[2] // 2).repeat(1, 1, 2)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    assert_same_function(
        lambda x: kernels.Norm.apply(x, weight, 0.01),
        lambda x: rms_norm(x, shape[2:], weight.double(), 0.01),
        [x],
        dtype,
    )
    assert_same_function(
        lambda x: kernels.Rotation.apply(x, cos, sin),
        lambda x: x * cos + rotate_half(x) * sin,
        [x],
        dtype,
    )
    for gate in torch.randn(shape), 100 * torch.randn(shape):
        assert_same_function(kernels.Gate.apply, lambda a, b: silu(a) * b, [gate, x], dtype)


@pytest.mark.parametrize("width", [2, 42, 20_000])
def test_the_kernel_for_log_probabilities_matches_log_softmax(dtype, width):
    logits = 5 * torch.randn(4, width)
    logits[1, 0], logits[2, 0] = 30, FORBIDDEN
    rows, columns = torch.tensor([0, 1, 1, 1, 2]), torch.tensor([width - 1, 0, 0, 1, 1])
    assert_same_function(
        lambda x: kernels.Logprobs.apply(x, rows, columns, 1.25),
        lambda x: (1.25 * x).log_softmax(-1)[rows, columns],
        [logits],
        dtype,
    )


@pytest.mark.parametrize("window", [0, 9])
@pytest.mark.parametrize(("heads", "group", "size"), [(3, 3, 64), (1, 1, 6), (2, 40, 40)])
def test_the_attention_kernel_matches_a_masked_softmax(dtype, heads, group, size, window):
    trunk = tuple(range(200))
    tree = PrefixTree([trunk, (*trunk[:150], 0, 0, 0), (*trunk[:150], *[1] * 40), (7,), (8, 9)])
    nodes, slots = np.arange(131, len(tree)), np.random.default_rng(0).permutation(300)
    keys = np.arange(len(tree))
    sees = (keys <= nodes[:, None]) & (nodes[:, None] < tree.ends)
    sees &= tree.positions[nodes, None] - tree.positions < (window or 1000)

    def stock(query, kv):
        key, value = kv[slots[keys]].repeat_interleave(group, dim=2).unbind(1)
        scores = torch.einsum("qhd,khd->hqk", query, key).where(torch.tensor(sees), -torch.inf)
        return torch.einsum("hqk,khd->qhd", (0.3 * scores).softmax(-1), value)

    sight = kernels.Seen(Sight.of(tree, nodes, slots))
    inputs = torch.randn(len(nodes), heads * group, size), torch.randn(300, 2, heads, size)
    assert_same_function(
        lambda *given: kernels.Attention.apply(*given, sight, 0.3, window), stock, inputs, dtype
    )


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "sliding"])
def test_fused_layers_score_and_learn_as_the_stock_model_with_peft(
    tiny_models, tmp_path, dtype, architecture
):
    stock = AutoModelForCausalLM.from_pretrained(tiny_models(architecture))
    for weight in stock.parameters():  # norms begin as ones, and biases as zeros
        weight.data = weight + 0.3 * torch.randn(len(weight)) if weight.ndim == 1 else weight / 2
    stock.to(dtype).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    precision = str(dtype).removeprefix("torch.")
    backend = TorchBackend(TorchSettings(model=str(tmp_path), precision=precision))
    for weight in backend.parameters.values():
        weight.data.normal_(std=0.05)
    backend.export(tmp_path / "adapter")
    stock = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    PeftModel.from_pretrained(stock, tmp_path / "adapter", is_trainable=True)
    tokens = torch.randint(250, (40,))
    exact = stock(tokens[None]).logits[0].log_softmax(-1)[torch.arange(39), tokens[1:]]
    exact.sum().neg().backward()
    example = Example((*tokens[:1].tolist(),), (*tokens[1:].tolist(),), weight=1.0)

    (scored,) = backend.logprobs([example])
    assert all(layer._whole for layer in backend.engine.model.model.layers)
    (learned,) = backend.differentiate([example], Update(0.0)).logprobs

    assert_near(torch.tensor([scored, learned]), [exact, exact], dtype)
    ours = torch.cat([weight.grad.flatten() for weight in backend.parameters.values()])
    wanted = torch.cat([stock.get_parameter(name).grad.flatten() for name in backend.parameters])
    assert_near([ours], [wanted], dtype)


def test_an_odd_width_keeps_the_prefix_tree(tiny_models):
    assert isinstance(TorchBackend(TorchSettings(model=tiny_models("odd"))).engine, TreeEngine)


def test_biases_and_whole_layers_of_an_adapter_gather_small_updates_in_bfloat16(
    tiny_models, tmp_path
):
    config = LoraConfig(target_modules=["q_proj"], modules_to_save=["norm"], bias="all")
    stock = AutoModelForCausalLM.from_pretrained(model := tiny_models("qwen2"))
    get_peft_model(stock, config).save_pretrained(tmp_path)
    backend = TorchBackend(TorchSettings(model=model, adapter=tmp_path, precision="bfloat16"))
    example = Example((1, 2, 3), (4, 5), weight=1.0)

    for _ in range(2):
        backend.train_step([example], Update(1e-4))
        backend.logprobs([example], version=BASE)

    assert {weight.dtype for weight in backend.parameters.values()} == {torch.float32}
    norm = backend.parameters["model.norm.modules_to_save.default.weight"]
    assert (norm - 1).abs().median().item() == pytest.approx(2e-4, rel=0.05)
