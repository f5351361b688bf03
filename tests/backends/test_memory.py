"""Running out of memory, and needing less of it."""

import pytest
import torch
from transformers import PreTrainedModel

import ratoon
from ratoon.backends.memory import exhausted
from ratoon.backends.torch.backend import TorchBackend
from ratoon.backends.torch.loading import TorchSettings
from ratoon.backends.torch.tree_engine import TreeEngine
from ratoon.core.backend import Request, Sampling
from ratoon.core.errors import ConfigError, ModelError, RunError
from tests.backends.live import SYSTEM, begin, finish
from tests.backends.test_engines import batch, step
from tests.runs import write_jsonl


def exhaust_above(backend, tokens):
    """Have each pass of more tokens fail as it would on a small card."""

    def check(_, inputs):
        if inputs[0].numel() > tokens:
            raise torch.OutOfMemoryError("CUDA out of memory")

    backend.engine.model.get_input_embeddings().register_forward_pre_hook(check)


def test_an_update_that_runs_out_halves_the_budget_says_so_and_gives_the_same_gradient(
    make_backend, caplog
):
    backend = make_backend(token_budget=256)
    exhaust_above(backend, 64)

    (ours, gradients), (usual, expected) = step(backend, batch()), step(make_backend(), batch())

    assert [line.split()[10] for line in caplog.messages if "ran out" in line] == ["128", "64"]
    assert ours.loss == pytest.approx(usual.loss, abs=1e-4)
    torch.testing.assert_close(gradients, expected, atol=1e-4, rtol=0)


def test_sampling_that_runs_out_draws_the_same_answers(make_backend):
    backend = make_backend(token_budget=256)
    exhaust_above(backend, 64)
    requests = [Request(example.prompt, seed) for seed, example in enumerate(batch())]

    ours, usual = (each.sample(requests, Sampling(5)) for each in (backend, make_backend()))

    assert [answer.tokens for answer in ours] == [answer.tokens for answer in usual]


def test_where_no_budget_is_small_enough_the_run_stops_and_says_what_to_lower(make_backend):
    backend = make_backend(token_budget=256)
    exhaust_above(backend, 0)

    with pytest.raises(RunError, match=r"--token-budget of 32\. Lower --max-length"):
        step(backend, batch())


def test_a_card_that_fills_up_as_the_model_loads_is_named(make_backend, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(PreTrainedModel, "to", full)

    with pytest.raises(ModelError, match="End the other programs"):
        make_backend("llama")


def ask_for_too_much(*_, **__):
    torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (MemoryError(), "machine"),
        (RuntimeError("could not create a primitive"), "machine"),
        (OSError(12, "Cannot allocate memory"), "machine"),
        (torch.OutOfMemoryError("CUDA out of memory"), "GPU"),
        (RuntimeError("could not create a primitive descriptor for the matmul primitive"), None),
        (RuntimeError("mat1 and mat2 shapes cannot be multiplied"), None),
    ],
)
def test_a_lack_of_memory_is_told_from_other_failures(error, expected):
    assert exhausted(error) == expected


def test_a_cpu_that_runs_out_in_a_step_says_what_to_lower(tiny_model):
    backend = TorchBackend(TorchSettings(model=tiny_model))
    backend.engine.model.get_input_embeddings().register_forward_pre_hook(ask_for_too_much)

    with pytest.raises(RunError, match=r"machine ran out .* of 1024\. Lower --token-budget"):
        step(backend, batch())


def test_a_server_that_runs_out_tells_that_answer_and_goes_on(make_sampler):
    sampler = make_sampler()
    with sampler._base.get_input_embeddings().register_forward_pre_hook(ask_for_too_much):
        finish(sampler, failed := begin(sampler, SYSTEM))
    finish(sampler, answered := begin(sampler, SYSTEM))

    assert "ran out of memory as it answered. Lower --cache-tokens" in str(failed.outcome)
    assert answered.outcome.tokens


def test_weights_that_do_not_fit_stop_a_chat_and_an_export(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(PreTrainedModel, "from_pretrained", ask_for_too_much)

    with pytest.raises(ModelError, match=r"ran out of memory as .* --precision bfloat16, --qlora"):
        ratoon.Conversation(model=tiny_model, backend="cpu", precision="float32")
    with pytest.raises(ModelError, match="ran out of memory in the export"):
        ratoon.export_adapter(tiny_model, format="merged", output=tmp_path / "merged")


def test_a_command_that_runs_out_anywhere_ends_in_a_message(cli, monkeypatch):
    monkeypatch.setattr("ratoon.cli.parsing.execute", lambda _: bytearray(2**60))

    done = cli("doctor")

    assert (done.code, done.err[:37]) == (1, "Error: The machine ran out of memory.")


@pytest.mark.usefixtures("bitsandbytes")
def test_qlora_keeps_the_weights_in_four_bits_and_learns_on_the_tree(make_backend):
    tree = make_backend("wide", qlora=True)
    plain = make_backend("wide", qlora=True, prefix_tree=False)

    (_, ours), (_, stock) = step(tree, batch()), step(plain, batch())

    assert isinstance(tree.engine, TreeEngine)
    weight = tree.engine.model.model.layers[0].mlp.up_proj.base_layer.weight
    assert weight.nbytes == 64 * 64 / 2
    assert all(gradient.any() for gradient in ours.values())
    torch.testing.assert_close(ours, stock, atol=1e-3, rtol=0)


@pytest.mark.usefixtures("bitsandbytes")
def test_an_adapter_from_qlora_is_better_on_the_unquantised_model_too(tiny_models, tmp_path):
    rows = [{"prompt": f"Q{n}", "response": "yes"} for n in range(30)]
    task = {"task": "chat", "data": write_jsonl(tmp_path / "chats.jsonl", rows)}

    run = ratoon.train(
        **task, model=tiny_models("wide"), qlora=True, steps=12, lr=0.01, output=tmp_path / "run"
    )
    scored = ratoon.evaluate(**task, adapter=run.adapter)

    assert run.after < run.before / 2
    assert scored.summary()["score"] < run.before / 2


@pytest.mark.usefixtures("bitsandbytes")
def test_a_server_puts_adapters_on_a_model_in_four_bits(make_backend, make_sampler, tmp_path):
    backend = make_backend("wide", qlora=True)
    backend.export(tmp_path)
    sampler = make_sampler("wide", qlora=True)
    sampler.load("tuned", tmp_path)

    heard = begin(sampler, SYSTEM, version="tuned")
    finish(sampler, heard)

    (expected,) = backend.sample([heard.request], heard.sampling)
    assert heard.outcome.tokens == expected.tokens


@pytest.mark.parametrize("other", [{"lora": False}, {"backend": "mlx"}])
def test_qlora_is_refused_where_it_cannot_apply(tiny_model, tmp_path, other):
    with pytest.raises(ConfigError, match="--qlora"):
        ratoon.train(task="should-respond", model=tiny_model, qlora=True, output=tmp_path, **other)
