"""Versions share the base's weights, and nothing that was computed with them."""

import gc
import json
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

from ratoon.backends.model import ModelSetup
from ratoon.backends.settings import ModelConfig
from ratoon.backends.torch.loading import ADAPTER_WEIGHTS
from ratoon.core.backend import Sampling
from ratoon.core.errors import ModelError
from tests.backends.live import SYSTEM, assert_stock, begin, finish, make_adapter, stock_model


@pytest.mark.parametrize("prefix_tree", [True, False])
def test_a_swap_leaves_begun_answers_their_weights(make_sampler, tiny_model, tmp_path, prefix_tree):
    """Nor may the new weights use what the old ones of the same name have read."""
    old = make_adapter(tiny_model, tmp_path / "old")
    new = make_adapter(tiny_model, tmp_path / "new", 1, r=2, target_modules=["k_proj", "v_proj"])
    sampler = make_sampler(prefix_tree=prefix_tree)
    sampler.load("live", old)
    under_way = begin(sampler, SYSTEM, version="live")
    sampler.step()
    waiting = begin(sampler, (*SYSTEM, 1), version="live")

    sampler.load("live", new)
    after, base = begin(sampler, SYSTEM, version="live"), begin(sampler, SYSTEM)
    sampler.unload("live")
    sampler.unload("live")
    finish(sampler, under_way, waiting, after, base)

    assert len({heard.outcome.tokens for heard in (under_way, after, base)}) == 3
    for heard, adapter in [(under_way, old), (waiting, old), (after, new), (base, None)]:
        assert_stock(stock_model(tiny_model, adapter), heard)
    with pytest.raises(ModelError, match="not loaded"):
        begin(sampler, SYSTEM, version="live")


def test_a_version_holds_only_its_adapter_and_only_while_it_is_needed(
    make_sampler, tiny_model, tmp_path
):
    sampler = make_sampler()
    sampler.load("live", make_adapter(tiny_model, tmp_path))
    model = weakref.ref(sampler._versions["live"].engine.model)
    borrowed = {weight.data_ptr() for weight in sampler._base.parameters()}
    assert all(("lora_" in n) != (w.data_ptr() in borrowed) for n, w in model().named_parameters())

    heard = begin(sampler, SYSTEM, version="live")
    sampler.unload("live")
    finish(sampler, heard)
    gc.collect()

    assert model() is None


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"use_rslora": True},
        {"init_lora_weights": "olora"},
        {"modules_to_save": ["norm"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_other_kinds_of_lora_work_and_leave_the_base_alone(
    make_sampler, tiny_model, tmp_path, options
):
    adapter, sampler = make_adapter(tiny_model, tmp_path, **options), make_sampler()
    sampler.load("live", adapter)
    live, base = begin(sampler, SYSTEM, version="live"), begin(sampler, SYSTEM)
    finish(sampler, live, base)

    assert_stock(stock_model(tiny_model, adapter), live)
    assert_stock(stock_model(tiny_model), base)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {}),
        ("qwen3", {"use_dora": True}),
        ("llama", {"modules_to_save": ["lm_head"]}),
        ("recurrent", {"target_modules": ["in_proj"]}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_bfloat16_differs_only_by_its_rounding(
    make_sampler, tiny_models, tmp_path, architecture, options
):
    """On a CPU its weights are packed, and those that an adapter replaces must not be used."""
    model = tiny_models(architecture)
    adapter = make_adapter(model, tmp_path, **options)
    sampler = make_sampler(architecture, precision="bfloat16")
    sampler.load("live", adapter)
    finish(sampler, heard := begin(sampler, SYSTEM, Sampling(12), "live"))

    def error(stock):
        logits = stock(torch.tensor([[*SYSTEM, *heard.tokens]])).logits[0, len(SYSTEM) - 1 :]
        expected = logits.log_softmax(-1)[range(12), heard.tokens]
        return (expected - torch.tensor(heard.outcome.logprobs)).abs().mean()

    assert error(stock_model(model, adapter)) < error(stock_model(model)) / 5


def rewrite(change):
    def damage(folder):
        weights = load_file(folder / ADAPTER_WEIGHTS)
        save_file(change(weights), folder / ADAPTER_WEIGHTS)

    return damage


def another_rank(folder):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"r": 3}))


DAMAGES = {
    "no weights": lambda folder: (folder / ADAPTER_WEIGHTS).unlink(),
    "cut short": lambda folder: (folder / ADAPTER_WEIGHTS).write_bytes(b"\x10"),
    "no config": lambda folder: (folder / "adapter_config.json").write_text("{"),
    "another rank": another_rank,
    "another width": rewrite(lambda ws: {n: w.repeat(2, 2) for n, w in ws.items()}),
    "a layer missing": rewrite(lambda ws: {n: w for n, w in ws.items() if ".1." not in n}),
    "a half missing": rewrite(lambda ws: {n: w for n, w in ws.items() if "lora_B" not in n}),
    "not numbers": rewrite(lambda ws: {n: w * torch.nan for n, w in ws.items()}),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
def test_a_damaged_adapter_is_refused_and_changes_nothing(
    make_sampler, tiny_model, tmp_path, damage
):
    sampler = make_sampler()
    DAMAGES[damage](make_adapter(tiny_model, tmp_path))

    with pytest.raises(ModelError, match=tmp_path.name):
        sampler.load("base", tmp_path)

    finish(sampler, heard := begin(sampler, SYSTEM))
    assert_stock(stock_model(tiny_model), heard)


def test_settings_give_a_sampler_within_their_length(tiny_model):
    config = ModelConfig(model=tiny_model, max_length=43, precision="bfloat16", backend="cpu")
    sampler = ModelSetup(config).live()
    sampler.load("base", None)
    finish(sampler, heard := begin(sampler, SYSTEM))

    assert (sampler.context_length, len(heard.outcome.tokens)) == (43, 3)
