import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from ratoon.backends.torch.layers import FEW_ROWS, StripedLinear, fused, stripe


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(
        torch.nn.Linear(12, 16), torch.nn.Linear(16, 24, bias=False), torch.nn.Linear(24, 5)
    )


@pytest.mark.parametrize("rows", [1, 7, FEW_ROWS + 1])
def test_striped_layers_compute_what_the_stock_ones_do(rows):
    stock, striped, x = network(), network(), torch.randn(1, rows, 12)
    stripe(striped)
    assert [isinstance(layer, StripedLinear) for layer in striped] == [True, True, False]
    assert striped.state_dict().keys() == stock.state_dict().keys()
    with torch.no_grad():
        torch.testing.assert_close(striped(x), stock(x))


@pytest.mark.parametrize("variant", [{}, {"use_rslora": True}, {"use_dora": True}])
def test_fused_lora_has_the_outputs_and_gradients_of_peft(variant):
    config = LoraConfig(r=4, target_modules=["0", "1"], init_lora_weights=False, **variant)
    stock, ours = (get_peft_model(network(), c) for c in (copy.deepcopy(config), fused(config)))
    x = torch.randn(2, 3, 12)
    torch.testing.assert_close(ours(x), stock(x))
    for model in (stock, ours):
        model(x).square().sum().backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (stock, ours)))
