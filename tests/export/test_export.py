import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GenerationConfig

import ratoon
from ratoon.export.exporter import Trained
from ratoon.export.folders import MergedFormat
from ratoon.store.store import Store
from tests.export.models import make_adapter, make_family, next_token
from tests.models import CHATML

TOKENS = [5, 80, 301, 17, 44]
WEIGHTS = "adapter_model.safetensors"


def edited(source, folder, file, **changes):
    """A copy of a folder, with other values in one JSON file."""
    shutil.copytree(source, folder)
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    return folder


def test_merged_weights_answer_like_base_plus_adapter(base, adapter, output):
    result = ratoon.export_adapter(adapter, format="merged", dtype="float32", output=output)

    assert torch.allclose(next_token(output, TOKENS), next_token(base, TOKENS, adapter), atol=1e-4)
    assert result.check.error < 1e-4 < 0.1 < result.check.effect
    ends = GenerationConfig.from_pretrained(output).eos_token_id
    assert AutoTokenizer.from_pretrained(output).decode(ends) == "<|im_end|><|endoftext|>"
    assert list(output.parent.iterdir()) == [output]


def test_an_adapter_is_copied_and_pointed_at_a_base_that_has_moved(base, adapter, tmp_path, output):
    moved = edited(adapter, tmp_path / "a", "adapter_config.json", base_model_name_or_path="/gone")
    (moved / "trained_on.json").write_text('{"version": 1, "marks": ["a"]}')
    (moved / "training.safetensors").write_text("An optimizer's state")
    ratoon.export_adapter(moved, model=base, output=output)

    config = json.loads((output / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == base
    assert (output / WEIGHTS).read_bytes() == (adapter / WEIGHTS).read_bytes()
    assert (output / "trained_on.json").exists()
    assert not (output / "training.safetensors").exists()


@pytest.mark.parametrize(("form", "small"), [("merged", "bfloat16"), ("gguf", "float16")])
def test_an_update_that_would_round_away_gets_more_bits(base, adapter, tmp_path, form, small):
    faint = make_adapter(tmp_path / "faint", base, size=2e-5)

    with pytest.raises(ratoon.ModelError, match=f"Nothing was written: in {small}.*float32"):
        ratoon.export_adapter(faint, format=form, dtype=small, output=tmp_path / "refused")
    assert [path.name for path in tmp_path.iterdir()] == ["faint"]
    assert ratoon.export_adapter(faint, format=form, output=tmp_path / "a").dtype == "float32"
    assert ratoon.export_adapter(adapter, format=form, output=tmp_path / "b").dtype == small


@pytest.mark.parametrize("form", ["merged", "gguf"])
def test_a_merge_that_loses_the_adapter_is_noticed(adapter, output, monkeypatch, form):
    monkeypatch.setattr(Trained, "merged", lambda trained: trained.load().unload())
    with pytest.raises(ratoon.ModelError, match=r"by (\S+) nats, and the untrained .* by \1\. Try"):
        ratoon.export_adapter(adapter, format=form, output=output)
    assert not any(output.parent.iterdir())


def test_tensors_that_peft_would_pass_over_are_noticed(adapter, tmp_path, output):
    partial = edited(adapter, tmp_path / "a", "adapter_config.json", target_modules=None)
    with pytest.raises(ratoon.ModelError, match="would leave out 20 tensors"):
        ratoon.export_adapter(partial, output=output)


def test_an_adapter_that_is_not_finite_is_refused(adapter, tmp_path, output):
    broken = shutil.copytree(adapter, tmp_path / "broken")
    save_file({k: v * torch.nan for k, v in load_file(adapter / WEIGHTS).items()}, broken / WEIGHTS)
    with pytest.raises(ratoon.ModelError, match="is damaged"):
        ratoon.export_adapter(broken, output=output)


def test_an_adapter_that_does_nothing_is_refused(base, tmp_path, output):
    with pytest.raises(ratoon.ModelError, match="would hold no training"):
        ratoon.export_adapter(make_adapter(tmp_path / "blank", base, size=0), output=output)
    assert not any(output.parent.iterdir())


def test_a_quantised_base_is_not_merged_into(base, adapter, tmp_path, output):
    small = edited(base, tmp_path / "m", "config.json", quantization_config={"quant_method": "awq"})
    with pytest.raises(ratoon.ModelError, match="is quantised"):
        ratoon.export_adapter(adapter, format="merged", model=str(small), output=output)


@pytest.mark.parametrize("lora", [True, False])
def test_a_run_keeps_its_training_its_template_and_its_stop_texts(sft, tmp_path, lora):
    template = tmp_path / "template.jinja"
    given = {"chat_template": template, "chat_template_args": {"greeting": "It's me"}}
    template.write_text("{{ greeting }}" + CHATML)
    run = ratoon.train(**sft, **given, stop="</a>", lora=lora, output=tmp_path / "run")
    merged = ratoon.export_adapter(tmp_path / "run", format="merged", output=tmp_path / "merged")
    ratoon.export_adapter(run.best_checkpoint, format="gguf", output=tmp_path / "m.gguf")

    settings = {name: sft[name] for name in ("task", "data", "precision")}
    score = ratoon.evaluate(**settings, model=str(merged.output), split="test").score
    assert score == pytest.approx(run.after, abs=1e-4)
    assert merged.check.effect > 0.1
    stock = AutoTokenizer.from_pretrained(merged.output)
    assert stock.apply_chat_template([{"role": "user"}], tokenize=False).startswith("It's me")
    modelfile = (tmp_path / "m.Modelfile").read_text()
    assert modelfile.startswith('FROM "./m.gguf"\n')
    assert 'PARAMETER stop "</a>"' in modelfile
    assert "It's me<|im_start|>user" in modelfile


def test_a_version_of_the_registry_is_exported(base, adapter, tmp_path, cli):
    with Store(url := f"sqlite:///{tmp_path}/store.sqlite") as store:
        store.registry.promote(store.registry.register("shop", adapter, base), against=0)

    for number, names in enumerate([["shop@1"], ["shop@live"], ["1", "--name", "shop"]]):
        done = cli("export", *names, "--database-url", url, "--output", f"v{number}", "--json")
        assert json.loads(done.out)["output"] == str(tmp_path / f"v{number}")
        assert (tmp_path / f"v{number}" / WEIGHTS).read_bytes() == (adapter / WEIGHTS).read_bytes()
    for name, words in [("shop@2", "no version 2"), ("shop@0", "base model")]:
        assert words in cli("export", name, "--database-url", url, "--output", "none").err


def test_the_command_says_what_it_wrote(adapter, cli):
    done = cli("export", adapter, "--format", "gguf", "--output", "new/model")
    assert done.code == 0
    assert "new/model (gguf, float16, 0.2 MB)" in done.out
    assert "differs from the trained model by" in done.out


@pytest.mark.parametrize(
    ("taken", "named"),
    [("out", "out"), ("out/notes", "out"), ("m.gguf", "m.gguf"), ("m.Modelfile", "m.gguf")],
)
def test_nothing_is_overwritten(adapter, tmp_path, cli, taken, named):
    (tmp_path / taken).parent.mkdir(exist_ok=True)
    (tmp_path / taken).write_text("Mine")
    done = cli("export", adapter, "--format", "gguf", "--output", named)

    assert done.code == 2
    assert "never overwritten" in done.err
    assert (tmp_path / taken).read_text() == "Mine"


def test_files_that_appear_during_an_export_are_kept(adapter, output):
    def meanwhile(*progress):
        assert not (output / WEIGHTS).exists()
        (output / "notes").write_text("Mine")

    output.mkdir()
    with pytest.raises(ratoon.ConfigError, match="never overwritten"):
        ratoon.export_adapter(adapter, output=output, progress=meanwhile)
    assert list(output.parent.rglob("*")) == [output, output / "notes"]


def test_an_interrupted_export_leaves_nothing(adapter, output, monkeypatch):
    def interrupt(form, folder):
        raise KeyboardInterrupt

    monkeypatch.setattr(MergedFormat, "read", interrupt)
    with pytest.raises(KeyboardInterrupt):
        ratoon.export_adapter(adapter, format="merged", output=output)
    assert not any(output.parent.iterdir())


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ("ADAPTER", 2, "--output"),
        ("ADAPTER --output m.gguf", 2, "add --format gguf"),
        ("ADAPTER --output o --dtype float16", 2, "--dtype is for"),
        ("ADAPTER --output o --format onnx", 2, "onnx"),
        ("BASE --output o", 2, "has no adapter"),
        ("missing --output o", 1, "missing does not exist"),
        (". --output o", 1, "holds no run"),
    ],
)
def test_a_wrong_command_is_explained(base, adapter, cli, arguments, code, words):
    given = {"ADAPTER": adapter, "BASE": base}
    done = cli("export", *(given.get(word, word) for word in arguments.split()))
    assert (done.code, done.out) == (code, "")
    assert words in done.err


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"hidden_act": "gelu"}, "activation is gelu"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "scales positions by linear"),
        ({"use_sliding_window": True, "max_window_layers": 1}, "sliding window"),
        ({"attention_bias": True}, "biases"),
    ],
)
def test_gguf_refuses_what_llama_cpp_would_compute_otherwise(tmp_path, output, changes, words):
    model = make_family(tmp_path / "model", "qwen3", **changes)
    with pytest.raises(ratoon.ModelError, match=f"{words}.*--format merged"):
        ratoon.export_adapter(model, format="gguf", output=output)


def test_gguf_refuses_other_architectures_and_tokenizers(tiny_models, base, tmp_path, output):
    with pytest.raises(ratoon.ModelError, match="architecture is gpt2"):
        ratoon.export_adapter(tiny_models("gpt2"), format="gguf", output=output)
    odd = edited(base, tmp_path / "odd", "tokenizer.json", normalizer={"type": "Lowercase"})
    with pytest.raises(ratoon.ModelError, match="Cannot write the tokenizer"):
        ratoon.export_adapter(odd, format="gguf", output=output)


def test_gguf_names_its_extra(adapter, output, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ratoon.ConfigError, match=r"pip install 'ratoon\[gguf\]'"):
        ratoon.export_adapter(adapter, format="gguf", output=output)
