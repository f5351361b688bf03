"""MLX beside torch, beyond what every backend must do."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import torch
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers

import ratoon
from ratoon.backends.mlx.backend import MlxBackend
from ratoon.backends.torch.backend import TorchBackend
from ratoon.backends.torch.loading import TorchSettings
from ratoon.core.backend import BASE, Continuation, Example, Request, Sampling, Update
from tests.backends.support import flat

LONG = tuple(range(5, 45))
PROBE = [Continuation(LONG, (50, 60, 70))]


def pair(model, **options):
    backends = [kind(TorchSettings(model=model, **options)) for kind in (MlxBackend, TorchBackend)]
    for backend in backends:
        generator = torch.Generator().manual_seed(1)
        for name, parameter in backend.parameters.items():
            if "lora_B" in name:
                parameter.data.copy_(0.05 * torch.randn(parameter.shape, generator=generator))
    return backends


def now_and_then_forced(tokens):
    return [(7,), (3, 40, 41, 90), (7,), (8,), tuple(range(100))][len(tokens) % 5]


def stock_logprobs(model):
    logits = model(mx.array([[*LONG, 50, 60]]))[0, -3:]
    return np.array(logits - mx.logsumexp(logits, -1, keepdims=True))[[0, 1, 2], [50, 60, 70]]


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {}),
        ("qwen3", {"lora_layers": 1, "optimizer": "muon"}),
        ("llama", {"token_budget": 8, "cache_tokens": 100}),
        ("llama", {"prefix_tree": False}),
    ],
)
def test_the_same_seeds_give_the_answers_and_the_gradient_of_torch(
    tiny_models, architecture, options
):
    requests = [
        Request(prompt, seed, now_and_then_forced if seed == 3 else None)
        for prompt in (LONG, LONG[:7], (4,))
        for seed in range(4)
    ]
    sampling = Sampling(7, 0.7, 0.9, stop_tokens=tuple(range(200, 250)))
    backends = pair(tiny_models(architecture), **options)
    own, expected = (backend.sample(requests, sampling) for backend in backends)
    assert [(a.tokens, a.allowed) for a in own] == [(a.tokens, a.allowed) for a in expected]
    assert len({len(answer.tokens) for answer in own}) > 2
    logprobs = flat(answer.logprobs for answer in expected)
    assert flat(answer.logprobs for answer in own) == pytest.approx(logprobs, abs=1e-3)

    examples = [
        Example(
            *(request.prompt, answer.tokens, 0.1, index % 3 - 1.2),
            tuple(0.9 * value for value in answer.logprobs) if index % 4 else None,
            tuple(1.1 * value for value in answer.logprobs) if index % 5 else None,
            explores=bool(index % 2),
            allowed=answer.allowed,
        )
        for index, (request, answer) in enumerate(zip(requests, own, strict=True))
    ]
    update = Update(1e-3, temperature=0.7, kl_weight=0.3, entropy_bonus=0.2)
    own, expected = (backend.train_step(examples, update) for backend in backends)
    assert (own.loss, own.grad_norm) == pytest.approx((expected.loss, expected.grad_norm), rel=1e-3)
    for name, parameter in backends[0].parameters.items():
        assert torch.allclose(parameter.grad, backends[1].parameters[name].grad, atol=1e-4), name


def test_a_groups_prompt_is_read_once(tiny_model, monkeypatch):
    backend, read = MlxBackend(TorchSettings(model=tiny_model)), []
    embed = nn.Embedding.__call__
    monkeypatch.setattr(
        nn.Embedding, "__call__", lambda layer, ids: read.append(ids.size) or embed(layer, ids)
    )
    answers = backend.sample([Request(LONG, seed) for seed in range(8)], Sampling(3))
    backend.train_step([Example(LONG, a.tokens, 1.0) for a in answers], Update(1e-3))
    assert read == [39, 8, 8, 8, 39, 24]


def test_a_rope_base_in_the_newer_spelling_is_not_lost(tiny_model, tmp_path):
    config = Path(shutil.copytree(tiny_model, tmp_path / "model"), "config.json")
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}
    config.write_text(json.dumps(json.loads(config.read_text()) | rope))
    own, expected = (flat(b.logprobs(PROBE)) for b in pair(str(config.parent)))
    assert own == pytest.approx(expected, abs=1e-3)


def test_a_quantised_model_trains_and_its_adapter_fits_the_original(tiny_models, chats, tmp_path):
    whole, quantised = tiny_models("wide"), tmp_path / "quantised"
    mlx_lm.convert(whole, str(quantised), quantize=True, q_group_size=32, q_bits=8)
    eval_set = {"task": "chat", "data": chats, "precision": "float32", "max_tokens": 4}
    run = ratoon.train(
        **eval_set, model=str(quantised), backend="mlx", steps=8, lr=0.01, output=tmp_path / "run"
    )
    assert run.after < run.before - 2
    on_torch = ratoon.evaluate(**eval_set, model=whole, adapter=run.adapter, split="test")
    assert on_torch.score == pytest.approx(run.after, abs=0.1)
    with pytest.raises(ratoon.ModelError, match="quantised for MLX"):
        ratoon.evaluate(**eval_set, adapter=run.adapter)


def test_mlx_lm_reads_an_export_at_the_right_scale(tiny_model, tmp_path):
    _, backend = pair(tiny_model, lora_rank=8, lora_alpha=16, lora_layers=1)
    backend.export(tmp_path / "peft")
    ratoon.export_adapter(tmp_path / "peft", format="mlx", output=tmp_path / "mlx")
    model, _ = mlx_lm.load(tiny_model, adapter_path=str(tmp_path / "mlx"))
    assert stock_logprobs(model) == pytest.approx(backend.logprobs(PROBE)[0], abs=1e-3)


def test_an_adapter_of_mlx_lm_converts_to_peft(tiny_model, tmp_path):
    model, _ = mlx_lm.load(tiny_model)
    lora = {"rank": 4, "scale": 20.0, "dropout": 0.0, "keys": ["self_attn.q_proj", "mlp.up_proj"]}
    model.freeze()
    linear_to_lora_layers(model, 1, lora)
    mx.random.seed(0)
    trainable = tree_flatten(model.trainable_parameters())
    weights = {name: 0.05 * mx.random.normal(weight.shape) for name, weight in trainable}
    model.load_weights(list(weights.items()), strict=False)
    (source := tmp_path / "mlx").mkdir()
    mx.save_safetensors(str(source / "adapters.safetensors"), weights)
    config = {"model": tiny_model, "num_layers": 1, "lora_parameters": lora}
    (source / "adapter_config.json").write_text(json.dumps(config))

    with pytest.raises(ratoon.ModelError, match="Convert it with: ratoon export"):
        ratoon.Conversation(adapter=source)
    peft = ratoon.export_adapter(source, output=tmp_path / "peft").output
    for kind in (TorchBackend, MlxBackend):
        converted = kind(TorchSettings(model=tiny_model, adapter=peft, tuning="none"))
        assert converted.logprobs(PROBE)[0] == pytest.approx(stock_logprobs(model), abs=1e-3)

    mx.save_safetensors(str(source / "adapters.safetensors"), weights | {"x.m": mx.zeros(2)})
    with pytest.raises(ratoon.ModelError, match="only plain LoRA converts"):
        ratoon.export_adapter(source, output=tmp_path / "other")


@pytest.mark.parametrize("architecture", ["recurrent", "gpt2", "sliding", "partly_sliding"])
def test_a_model_that_does_not_fit_is_refused(tiny_models, architecture):
    with pytest.raises(ratoon.ModelError, match=r"--backend cpu|mlx-lm cannot load"):
        MlxBackend(TorchSettings(model=tiny_models(architecture)))


@pytest.mark.parametrize("precision", ["bfloat16", "float32"])
def test_a_model_may_be_used_on_another_thread_as_in_a_notebook(tiny_model, tmp_path, precision):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    if precision == "float32":  # as it was saved, so that only the rope's frequencies are lazy
        config = json.loads((folder / "config.json").read_text())
        config["rope_parameters"] |= {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 128,
        }
        (folder / "config.json").write_text(json.dumps(config))
    backend = MlxBackend(TorchSettings(model=str(folder), precision=precision))
    with ThreadPoolExecutor(1) as thread:
        scored = thread.submit(backend.logprobs, PROBE).result()
    assert scored == backend.logprobs(PROBE)


def test_the_base_version_is_the_model_without_its_adapter(tiny_model):
    expected = flat(TorchBackend(TorchSettings(model=tiny_model, tuning="none")).logprobs(PROBE))
    for backend in pair(tiny_model):
        assert flat(backend.logprobs(PROBE, version=BASE)) == pytest.approx(expected, abs=1e-4)
        assert flat(backend.logprobs(PROBE)) != pytest.approx(expected, abs=1e-3)
