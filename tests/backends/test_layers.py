import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from ratoon.backends.torch.layers import FusedLora, PackedLinear, fuse_adapter, pack


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(
        torch.nn.Linear(12, 16), torch.nn.Linear(16, 24, bias=False), torch.nn.Linear(24, 5)
    )


def packed():
    model = network().requires_grad_(False)
    pack(model)
    if not isinstance(model[0], PackedLinear):
        pytest.skip("oneDNN serves x86 processors only")
    return model


def fold(model):
    for layer in model.modules():
        if isinstance(layer, FusedLora):
            layer.prepare(fold=True)


def adapted(base, **variant):
    """PEFT's layers on the stock network and ours on ``base``, with the same weights."""
    config = LoraConfig(r=4, target_modules=["0", "1"], init_lora_weights=False, **variant)
    stock = get_peft_model(network(), copy.deepcopy(config))
    fuse_adapter(config)
    ours = get_peft_model(base, config)
    ours.load_state_dict(stock.state_dict())
    return stock, ours


@pytest.mark.parametrize("rows", [1, 7, 300])
def test_packed_layers_have_the_outputs_and_gradients_of_the_stock_ones(rows):
    stock, ours = network(), packed()
    assert ours.state_dict().keys() == stock.state_dict().keys()
    x = torch.randn(1, rows, 12, requires_grad=True)
    torch.testing.assert_close(ours(x), stock(x))
    torch.testing.assert_close(
        *(torch.autograd.grad(m(x).square().sum(), x) for m in (ours, stock))
    )


@pytest.mark.parametrize("base", [network, packed])
@pytest.mark.parametrize("variant", [{}, {"use_rslora": True}, {"use_dora": True}])
def test_fused_lora_has_the_outputs_and_gradients_of_peft(base, variant):
    stock, ours = adapted(base(), **variant)
    fold(ours)
    x = torch.randn(2, 3, 12)
    torch.testing.assert_close(ours(x), stock(x))
    for model in (stock, ours):
        model(x).square().sum().backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (stock, ours)))


@torch.no_grad()
def test_a_fold_follows_its_adapter_there_and_back():
    stock, ours = adapted(packed())
    x = torch.randn(3, 12)
    for factor in (1, 2, 0.5, 4, 0.25, 0):
        for name, weight in [*stock.named_parameters(), *ours.named_parameters()]:
            if "lora_B" in name:
                weight.mul_(factor)
        fold(ours)
        torch.testing.assert_close(ours(x), stock(x))
