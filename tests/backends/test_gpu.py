"""What is particular to a GPU: its budgets, its fused layers and whole runs."""

import pytest
import torch
from transformers import MambaConfig, Qwen3Config

import ratoon
from ratoon.backends.torch.hardware import Footprint, Hardware, detect
from ratoon.backends.torch.loading import skeleton
from ratoon.core.errors import ModelError
from tests.runs import code, write_jsonl

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

QWEN3_4B = Qwen3Config(
    num_hidden_layers=36,
    hidden_size=2560,
    intermediate_size=9728,
    num_key_value_heads=8,
    tie_word_embeddings=True,
)


def card(gib):
    return Hardware("cuda", "a card", "bfloat16", "a model", gpu_bytes=gib * 2**30)


def held(precision, config=QWEN3_4B, **how):
    return Footprint(skeleton(config), precision, **how)


def test_a_model_that_cannot_fit_is_refused_with_its_size_and_what_would_fit():
    card(8).check_fits("Qwen3-4B", held("bfloat16"))

    with pytest.raises(ModelError, match=r"needs at least 15\.0 GiB .* has 6\.0 GiB") as refusal:
        card(6).check_fits("Qwen3-4B", held("float32"))

    assert "Use --qlora (3.4 GiB), a smaller model" in str(refusal.value)


def test_a_model_too_large_for_the_machine_is_refused_before_any_weight_is_read(tmp_path):
    Qwen3Config(num_hidden_layers=100, hidden_size=2**15, intermediate_size=2**17).save_pretrained(
        tmp_path
    )

    with pytest.raises(ModelError, match=r"needs at least [\d,.]+ GiB of memory, and this process"):
        ratoon.train(
            task="should-respond", model=str(tmp_path), backend="cpu", output=tmp_path / "run"
        )


@pytest.mark.parametrize("others", ["max", str(2**63 - 4096)])
def test_a_model_is_held_to_the_memory_of_its_container(tmp_path, monkeypatch, others):
    (tmp_path / "unlimited").write_text(f"{others}\n")
    (tmp_path / "limit").write_text(f"{2**30}\n")
    files = [tmp_path / name for name in ("absent", "unlimited", "limit")]
    monkeypatch.setattr("ratoon.backends.torch.hardware.CONTAINER_LIMITS", files)

    with pytest.raises(ModelError, match=r"this process may use 1\.0 GiB"):
        detect("cpu").check_fits("Qwen3-4B", held("float32"))


def test_budgets_shrink_with_the_memory_that_a_model_leaves():
    fits = [
        card(80).fitted(held("bfloat16")),
        card(24).fitted(held("bfloat16")),
        card(24).fitted(held("float32")),
        card(80).fitted(held("bfloat16", full=True)),
    ]

    budgets, caches = [fit.token_budget for fit in fits], [fit.cache_tokens for fit in fits]
    assert budgets[0] > budgets[1] > budgets[2] == budgets[3] > 0
    assert caches[0] > caches[1] > caches[2] > caches[3] > 0
    # The weights take 8 GB, and a token's keys and values 144 KiB.
    assert caches[1] * 144 * 2**10 == pytest.approx((24 * 2**30 - 8e9) / 4, rel=0.01)


def test_a_model_without_attention_gets_budgets_too():
    assert card(80).fitted(held("bfloat16", MambaConfig(num_hidden_layers=2))).token_budget == 8192


def test_the_budgets_of_a_cpu_do_not_depend_on_the_model():
    assert detect("cpu").fitted(held("float32")) == detect("cpu")


@needs_cuda
@pytest.mark.parametrize("lora", [True, False])
def test_on_cuda_a_whole_run_learns_in_bfloat16(tiny_model, tmp_path, lora):
    rows = [{"prompt": f"Q{n}", "response": "yes"} for n in range(30)]
    settings = {"task": "chat", "data": write_jsonl(tmp_path / "chats.jsonl", rows), "lora": lora}
    settings |= {"model": tiny_model, "backend": "cuda", "precision": "bfloat16", "lr": 0.01}

    taught = ratoon.train(**settings, steps=12, output=tmp_path / "sft")
    ratoon.train(
        **settings, reward=code("checksum"), steps=2, max_tokens=4, output=tmp_path / "grpo"
    )

    assert taught.interval[0] > 0
    assert "grad_norm" in (tmp_path / "grpo" / "metrics.jsonl").read_text()
