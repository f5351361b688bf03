"""Today's checkpoints, from training to export, against stock PEFT on each one's own class."""

import json
import shutil
from pathlib import Path

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

import ratoon
from ratoon.backends.mlx.backend import MlxBackend
from ratoon.backends.model import ModelSetup
from ratoon.backends.settings import TuningConfig
from ratoon.backends.tinker.adapters import make_stock
from ratoon.backends.torch import loading, targets
from ratoon.backends.torch.backend import TorchBackend
from ratoon.backends.torch.hardware import Footprint, Hardware
from ratoon.backends.torch.loading import TorchSettings
from ratoon.core.backend import Example, Update
from tests.families import FAMILIES
from tests.runs import metrics, write_jsonl

EXAMPLE = Example(tuple(range(40, 60)), (70, 71, 72, 73), weight=0.25)
TOKENS = torch.tensor([EXAMPLE.prompt + EXAMPLE.tokens])
WEIGHTS = "adapter_model.safetensors"


def own_class(folder):
    (name,) = json.loads(Path(folder, "config.json").read_text())["architectures"]
    return getattr(transformers, name).from_pretrained(folder, dtype=torch.float32)


def chosen(logits):
    return logits[0, -5:-1].log_softmax(-1)[range(4), list(EXAMPLE.tokens)].tolist()


@torch.no_grad()
def stock(model, adapter=None):
    return chosen((PeftModel.from_pretrained(model, adapter) if adapter else model)(TOKENS).logits)


def in_mlx(model, adapter=None):
    loaded, _ = mlx_lm.load(str(model), adapter_path=adapter and str(adapter))
    return chosen(torch.from_numpy(np.array(loaded(mx.array(TOKENS.numpy())))))


def ours(backend, **options):
    return pytest.approx(backend.logprobs([EXAMPLE], **options)[0], abs=1e-3)


def trained(model, steps=2, **settings):
    backend = TorchBackend(TorchSettings(model=model, **{"lora_rank": 4} | settings))
    for _ in range(steps):
        backend.train_step([EXAMPLE], Update(1e-2))
    return backend


def edited(source, folder, **config):
    shutil.copytree(source, folder)
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return str(folder)


def by_place(completions, **_):
    """No group is tied, even where all that is sampled is reasoning."""
    return [float(place) for place in range(len(completions))]


@pytest.fixture(scope="module")
def short_run(grpo, tmp_path_factory):
    """With a system turn of its own, since some templates have a long default."""
    turns = [("system", "Hi"), ("user", "Q{}"), ("assistant", "yes")]
    rows = [
        {"messages": [{"role": r, "content": t.format(n)} for r, t in turns]} for n in range(10)
    ]
    data = write_jsonl(tmp_path_factory.mktemp("data") / "chats.jsonl", rows)
    sizes = {"steps": 1, "batch_size": 1, "group_size": 2, "max_tokens": 2}
    return grpo | sizes | {"data": data, "method": "sft+grpo", "reward": by_place}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_and_stock_peft_gives_our_logprobs(tiny_families, short_run, run, family):
    model = tiny_families(family)
    result = ratoon.train(**short_run | {"model": model}, output=run)
    export = ratoon.export_adapter(run, output=run.with_name("export")).output

    assert sum(line["train/grad_norm"] > 0 for line in metrics(run)) == 2
    expected = ours(trained(model, 0, adapter=result.adapter, tuning="none"))
    assert stock(own_class(model)) != expected
    assert stock(own_class(model), export) == expected
    assert [name for name, tensor in load_file(export / WEIGHTS).items() if not tensor.any()] == []


def test_peft_never_drops_a_multimodal_adapter_in_silence(tiny_families, tmp_path):
    model = tiny_families("qwen3_5")
    (backend := trained(model, lora_layers=1)).export(tmp_path)

    assert all(".layers.1." in name for name in backend.parameters)
    assert stock(AutoPeftModelForCausalLM.from_pretrained(tmp_path)) == ours(backend)
    with pytest.raises(ValueError, match="not found"):
        stock(transformers.AutoModelForCausalLM.from_pretrained(model), tmp_path)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gpt_oss"])
def test_experts_are_adapted_on_request(tiny_families, tmp_path, family):
    model = tiny_families(family)
    backend = trained(model, lora_targets=("experts", "o_proj"), lora_layers=1)
    backend.export(tmp_path / "adapter")
    merged = ratoon.export_adapter(tmp_path / "adapter", format="merged", output=tmp_path / "m")

    shapes = loading.adapter_shapes(tmp_path / "adapter")
    assert sorted(shape[0] for key, shape in shapes.items() if "lora_A" in key) == [4, 4 * 2, 4 * 2]
    assert stock(own_class(model), tmp_path / "adapter") == ours(backend)
    assert stock(own_class(merged.output)) == ours(backend)
    served = loading.adapted(own_class(model), tmp_path / "adapter", TorchSettings(model=model))
    assert stock(served) == ours(backend)
    with pytest.raises(ratoon.ModelError, match=r"adapts experts.*--format merged"):
        ratoon.export_adapter(tmp_path / "adapter", format="mlx", output=tmp_path / "mlx")


@pytest.mark.parametrize(
    ("model_type", "adapted", "spared"),
    [
        ("qwen3_5", "linear_attn.in_proj_qkv", "visual"),
        ("lfm2", "conv.in_proj", "lm_head"),
        ("qwen2_moe", "shared_expert.down_proj", "mlp.experts"),
        ("jamba", "mamba.in_proj", "router"),
        ("jamba", "mamba.x_proj", "mamba.dt_proj"),
    ],
)
def test_the_default_targets(model_type, adapted, spared):
    layers = {"layer_types": ["conv"]} if model_type == "lfm2" else {}
    text = {"num_hidden_layers": 1 if layers else 2, **layers}
    shape = {"text_config": text, "vision_config": {"depth": 1}} if spared == "visual" else text
    model = loading.skeleton(transformers.AutoConfig.for_model(model_type, **shape))
    with torch.device("meta"):
        get_peft_model(model, targets.new_adapter(model, (), 4, 8, None))

    names = " ".join(name for name, _ in model.named_parameters() if ".lora_" in name)
    assert adapted in names
    assert spared not in names


def test_a_run_says_that_it_leaves_the_experts_alone(tiny_families, caplog):
    caplog.set_level("INFO", "ratoon")
    ModelSetup(TuningConfig(model=tiny_families("qwen3_moe")))
    assert "--lora-targets experts" in caplog.text


@pytest.mark.parametrize(
    ("config", "settings", "words"),
    [
        ({}, {"lora_targets": "qproj"}, "It has: all-linear, down_proj, gate_proj, k_proj, mlp"),
        ({}, {"lora_targets": "experts"}, "experts is nothing that"),
        ({}, {"lora_targets": "mlp", "lora": False}, "only to a new adapter"),
        ({"architectures": ["LlamaForSequenceClassification"]}, {}, "no head that writes"),
        ({"model_type": "bert", "architectures": None}, {}, "also sees those after it"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, {}, "also sees"),
        ({"model_type": "bart", "architectures": None}, {}, "an encoder and a decoder"),
        ({"model_type": "vit", "architectures": None}, {}, "no language model"),
        ({"model_type": "new", "auto_map": {"AutoConfig": "a.B"}}, {}, "code of its own"),
        ({"num_kv_shared_layers": 1}, {"backend": "mlx"}, "share their keys"),
        ({"quantization_config": {"quant_method": "fbgemm_fp8"}}, {}, "no gradient passes"),
        ({"quantization_config": {"quant_method": "gptq"}}, {"lora": False}, "only an adapter"),
    ],
)
def test_what_cannot_train_is_refused_before_the_weights_load(sft, run, config, settings, words):
    model = edited(sft["model"], run.with_name("model"), **config)
    Path(model, "model.safetensors").unlink()
    with pytest.raises(ratoon.RatoonError, match=words):
        ratoon.train(**sft | {"model": model} | settings, output=run)


def test_missing_weights_are_never_left_random(tiny_model, tmp_path):
    with pytest.raises(ratoon.ModelError, match="lacks 9 of its weights"):
        trained(edited(tiny_model, tmp_path / "deeper", num_hidden_layers=3))


def test_a_checkpoint_in_fp8_trains_and_merges_unpacked(tiny_families, tmp_path):
    fp8 = {"quant_method": "fp8", "weight_block_size": [8, 8]}
    model = edited(tiny_families("ministral3"), tmp_path / "fp8", quantization_config=fp8)
    tensors = load_file(file := Path(model, "model.safetensors"))
    for name in [n for n in tensors if n.startswith("language_model") and "_proj" in n]:
        tensors[f"{name}_scale_inv"] = torch.full([n // 8 for n in tensors[name].shape], 0.25)
        tensors[name] = (4 * tensors[name]).to(torch.float8_e4m3fn)
    save_file(tensors, file)

    near = pytest.approx(stock(own_class(tiny_families("ministral3"))), abs=0.3)
    assert stock(loading.load_base(model, torch.float32)) == near
    (backend := trained(model)).export(tmp_path / "adapter")
    merged = ratoon.export_adapter(tmp_path / "adapter", format="merged", output=tmp_path / "m")
    assert stock(own_class(merged.output)) == ours(backend)
    assert not hasattr(loading.read_config(str(merged.output)), "quantization_config")


@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_a_checkpoint_of_the_text_class_resumes(tiny_families, tmp_path, monkeypatch, tuning):
    model, read = tiny_families("qwen3_5"), loading.read_config
    with monkeypatch.context() as before:
        before.setattr(loading, "own_class", lambda config: transformers.AutoModelForCausalLM)
        before.setattr(loading, "read_config", lambda name: read(name).get_text_config())
        saved = trained(model, tuning=tuning)
    saved.freeze("reference")
    saved.save(tmp_path)
    assert not any("language_model" in name for name in saved.parameters)

    (resumed := trained(model, 0, tuning=tuning)).load(tmp_path)
    for backend in (saved, resumed):
        backend.train_step([EXAMPLE], Update(1e-2))

    assert resumed.logprobs([EXAMPLE])[0] == ours(saved)
    assert resumed.logprobs([EXAMPLE], version="reference")[0] == ours(saved, version="reference")


def test_a_resumed_run_keeps_the_layers_of_its_checkpoint(tiny_model, tmp_path):
    (saved := trained(tiny_model, lora_targets=("q_proj",))).save(tmp_path)
    (resumed := trained(tiny_model, 0)).load(tmp_path)
    assert resumed.parameters.keys() == saved.parameters.keys()
    assert resumed.logprobs([EXAMPLE])[0] == ours(saved)


def test_an_adapter_of_the_text_class_is_exported_for_the_own_class(tiny_families, tmp_path):
    model = tiny_families("qwen3_5")
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    text = get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), config)
    text.save_pretrained(tmp_path / "text")

    export = ratoon.export_adapter(tmp_path / "text", output=tmp_path / "export").output

    assert stock(own_class(model), export) == pytest.approx(stock(text), abs=1e-3)
    assert all(".language_model." in key for key in load_file(export / WEIGHTS))


def test_an_adapter_that_lacks_a_tensor_does_not_train(tiny_model, tmp_path):
    trained(tiny_model).export(tmp_path)
    kept = {k: t for k, t in load_file(tmp_path / WEIGHTS).items() if "1.mlp.up_proj" not in k}
    save_file(kept, tmp_path / WEIGHTS)
    with pytest.raises(ratoon.ModelError, match=r"it lacks .*1\.mlp\.up_proj"):
        trained(tiny_model, adapter=tmp_path)


def as_tinker_trains(model, folder):
    """Write an adapter in Tinker's layout, and add its updates to the model's weights by hand."""
    torch.manual_seed(2)
    tensors, gpt_oss = {}, model.config.model_type == "gpt_oss"

    def update(path, weight, shared=None):
        *experts, rows, columns = weight.shape
        down = 0.2 * torch.randn(*([1] if shared == "A" else experts), 2, columns)
        up = 0.2 * torch.randn(*([1] if shared == "B" else experts), rows, 2)
        weight += 3 * up @ down
        path = path.replace("language_model.", "")
        path = path.replace("self_attn", "attn") if gpt_oss else path
        tensors[f"base_model.model.{path}.lora_A.weight"] = down
        tensors[f"base_model.model.{path}.lora_B.weight"] = up

    for name, weight in model.state_dict().items():
        path = name.rpartition(".")[0]
        if name.endswith("in_proj_qkv.weight"):
            for part, rows in zip("qkv", weight.split([16, 16, 32]), strict=True):
                update(path.removesuffix("qkv") + part, rows)
        elif name.endswith("experts.gate_up_proj"):
            gate, up = (weight.mT[:, ::2], weight.mT[:, 1::2]) if gpt_oss else weight.chunk(2, 1)
            update(f"{path}.w1", gate, "A")
            update(f"{path}.w3", up, "A")
        elif name.endswith("experts.down_proj"):
            update(f"{path}.w2", weight.mT if gpt_oss else weight, "B")
        elif name.endswith(("o_proj.weight", "up_proj.weight")):
            update(path, weight)
    folder.mkdir()
    save_file(tensors, folder / WEIGHTS)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return pytest.approx(stock(model), abs=1e-3)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "qwen3_moe", "gpt_oss"])
def test_tinkers_adapters_convert_exactly(tiny_families, tmp_path, family):
    model, download = tiny_families(family), tmp_path / "download"
    expected = as_tinker_trains(own_class(model), download)

    loading.check_adapter(download, model)
    assert trained(model, 0, adapter=download).logprobs([EXAMPLE])[0] == expected
    make_stock(download, model)
    assert stock(own_class(model), download) == expected
    if family == "qwen3_5":
        export = ratoon.export_adapter(download, format="mlx", output=tmp_path / "mlx")
        assert in_mlx(model, export.output) == expected


def test_a_download_that_does_not_fit_is_kept(tiny_families, tiny_model, tmp_path, caplog):
    as_tinker_trains(own_class(tiny_families("qwen3_5")), download := tmp_path / "download")
    came = (download / WEIGHTS).read_bytes()
    make_stock(download, tiny_model)
    assert (download / WEIGHTS).read_bytes() == came
    assert "runs only on Tinker" in caplog.text


def test_a_multimodal_model_trains_on_mlx(tiny_families):
    model = tiny_families("ministral3")
    on_mlx = MlxBackend(TorchSettings(model=model, lora_rank=4))
    on_mlx.train_step([EXAMPLE], Update(1e-2))
    assert on_mlx.logprobs([EXAMPLE])[0] == ours(trained(model, 1))


def test_a_multimodal_adapter_goes_to_mlx_lm_and_back(tiny_families, tmp_path):
    model = tiny_families("gemma4")
    (backend := trained(model)).export(tmp_path / "adapter")

    there = ratoon.export_adapter(tmp_path / "adapter", format="mlx", output=tmp_path / "mlx")
    back = ratoon.export_adapter(there.output, output=tmp_path / "back")

    assert in_mlx(model, there.output) == ours(backend)
    assert stock(own_class(model), back.output) == ours(backend)


def test_a_merged_model_keeps_what_other_programs_need(tiny_families, tmp_path):
    model = edited(tiny_families("qwen3_5"), tmp_path / "base")
    tensors = load_file(file := Path(model, "model.safetensors"))
    save_file(tensors | {"mtp.fc.weight": torch.ones(2, 2)}, file)
    for name in ("tokenizer.model", "preprocessor_config.json"):
        Path(model, name).write_text("{}")
    (backend := trained(model)).export(tmp_path / "adapter")

    merged = ratoon.export_adapter(tmp_path / "adapter", format="merged", output=tmp_path / "m")

    index = json.loads((merged.output / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == {*tensors, "mtp.fc.weight"}
    assert {"tokenizer.model", "preprocessor_config.json"} < {file.name for file in merged.files}
    assert in_mlx(merged.output) == ours(backend)


@pytest.mark.parametrize("family", ["llama3", "qwen3_moe", "gemma4"])
def test_mlx_lm_reads_a_merged_model(tiny_families, tmp_path, family):
    (backend := trained(tiny_families(family))).export(tmp_path / "adapter")
    merged = ratoon.export_adapter(tmp_path / "adapter", format="merged", output=tmp_path / "m")
    assert in_mlx(merged.output) == ours(backend)


def test_an_adapter_that_mlx_lm_would_compute_otherwise_is_not_written(tiny_families, tmp_path):
    """It reads no ``rope_parameters`` in the config of this base."""
    trained(tiny_families("llama3")).export(tmp_path / "adapter")
    with pytest.raises(ratoon.ModelError, match="Nothing was written: in float32"):
        ratoon.export_adapter(tmp_path / "adapter", format="mlx", output=tmp_path / "mlx")


def test_a_gpu_budget_is_fitted_to_layers_that_differ(tiny_families):
    footprint = Footprint(loading.skeleton(loading.read_config(tiny_families("gemma4"))), "float32")
    gpu = Hardware("cuda", "", "float32", "", gpu_bytes=footprint.bytes + 2**22)
    assert gpu.fitted(footprint).cache_tokens == 2**20 // (4 * 2 * 4 * 16)
