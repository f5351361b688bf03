"""Weights on disk: what other programs load, what a resume restores, and what is refused."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from ratoon.backends.torch.backend import TorchBackend
from ratoon.backends.torch.loading import TorchSettings, check_adapter
from ratoon.core.backend import Example, Update
from ratoon.core.errors import ModelError

EXAMPLE = Example((1, 2, 3), (4, 5, 6, 7), weight=0.25)


def train(backend, steps=1):
    for _ in range(steps):
        backend.train_step([EXAMPLE], Update(1e-2))
    return backend


def score(backend, **options):
    return backend.logprobs([EXAMPLE], **options)[0]


@torch.no_grad()
def stock_score(model):
    logits = model(torch.tensor([EXAMPLE.prompt + EXAMPLE.tokens])).logits[0, 2:-1]
    return logits.log_softmax(-1)[range(4), list(EXAMPLE.tokens)].tolist()


def assert_same_weights(first, second):
    torch.testing.assert_close(first.parameters, second.parameters, atol=0, rtol=0)


@pytest.fixture(scope="module")
def trained_adapter(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    train(TorchBackend(TorchSettings(model=tiny_model, lora_rank=4))).export(folder)
    return folder


@pytest.fixture
def adapter(trained_adapter, tmp_path):
    """A copy of a rank 4 adapter, free to damage."""
    return shutil.copytree(trained_adapter, tmp_path / "adapter")


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_stock_peft_loads_an_export_and_gives_our_logprobs(
    make_backend, tiny_models, tmp_path, architecture
):
    backend = train(make_backend(architecture, lora_rank=8, lora_alpha=24))
    backend.export(tmp_path)

    base = AutoModelForCausalLM.from_pretrained(tiny_models(architecture))
    assert stock_score(base) != pytest.approx(score(backend), abs=0.1)
    adapted = PeftModel.from_pretrained(base, tmp_path)
    assert stock_score(adapted) == pytest.approx(score(backend), abs=1e-4)


def test_stock_transformers_loads_a_fully_tuned_export(make_backend, tmp_path):
    backend = train(make_backend(tuning="full"))
    backend.export(tmp_path)

    exported = AutoModelForCausalLM.from_pretrained(tmp_path)

    assert stock_score(exported) == pytest.approx(score(backend), abs=1e-4)


@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_load_restores_weights_versions_and_optimizer_bit_for_bit(make_backend, tmp_path, tuning):
    saved, loaded = train(make_backend(tuning=tuning)), make_backend(tuning=tuning)
    saved.freeze("reference")
    train(saved, 2).save(tmp_path)

    loaded.load(tmp_path)

    assert_same_weights(loaded, saved)
    assert score(loaded, version="reference") == score(saved, version="reference") != score(saved)
    # The next steps depend on Adam's moments and its count of steps.
    assert_same_weights(train(loaded, 2), train(saved, 2))


def test_after_reset_optimizer_a_step_is_that_of_a_new_optimizer(tiny_model, tmp_path):
    used = train(TorchBackend(TorchSettings(model=tiny_model)), 2)
    used.export(tmp_path)
    new = TorchBackend(TorchSettings(model=tiny_model, adapter=tmp_path))

    used.reset_optimizer()

    assert_same_weights(train(used), train(new))


def test_reset_adapter_keeps_the_shape_and_forgets_the_training(tiny_model, adapter):
    base = stock_score(AutoModelForCausalLM.from_pretrained(tiny_model))

    kept = TorchBackend(TorchSettings(model=tiny_model, adapter=adapter))
    reset = TorchBackend(TorchSettings(model=tiny_model, adapter=adapter, reset_adapter=True))

    assert sum(score(kept)) > sum(base) + 1
    assert score(reset) == pytest.approx(base, abs=1e-4)
    assert {p.shape[0] for name, p in reset.parameters.items() if "lora_A" in name} == {4}
    assert sum(score(train(reset))) > sum(base) + 1


def test_full_tuning_starts_from_the_model_with_its_adapter(tiny_model, adapter):
    lora = TorchBackend(TorchSettings(model=tiny_model, adapter=adapter))
    full = TorchBackend(TorchSettings(model=tiny_model, adapter=adapter, tuning="full"))

    assert score(full) == pytest.approx(score(lora), abs=1e-4)


def test_an_adapter_fits_its_own_model_and_a_copy_with_a_warning(
    tiny_model, adapter, tmp_path, caplog
):
    check_adapter(adapter, tiny_model)
    assert "same shapes" not in caplog.text

    check_adapter(adapter, str(shutil.copytree(tiny_model, tmp_path / "copy")))
    assert "same shapes" in caplog.text


@pytest.mark.parametrize("architecture", ["wide", "gpt2"])
def test_an_adapter_for_other_shapes_is_refused(tiny_models, adapter, architecture):
    with pytest.raises(ModelError, match="does not fit"):
        check_adapter(adapter, tiny_models(architecture))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("adapter_config.json", "{", "adapter_config.json is damaged"),
        ("adapter_config.json", json.dumps({"peft_type": "IA3"}), "not a LoRA adapter"),
        ("adapter_model.safetensors", "half a file", "adapter_model.safetensors is damaged"),
    ],
)
def test_an_unusable_adapter_is_refused_with_the_reason(tiny_model, adapter, name, text, message):
    (adapter / name).write_text(text)

    with pytest.raises(ModelError, match=message):
        check_adapter(adapter, tiny_model)


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_a_folder_that_lacks_an_adapter_file_is_refused(tiny_model, adapter, name):
    (adapter / name).unlink()

    with pytest.raises(ModelError, match=f"it has no {name}"):
        check_adapter(adapter, tiny_model)
