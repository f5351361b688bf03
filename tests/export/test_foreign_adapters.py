"""What TRL, Axolotl, LLaMA-Factory and Unsloth save beside an adapter, by the calls they make."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import ratoon
from ratoon.backends.torch.backend import TorchBackend
from ratoon.backends.torch.live import TorchLiveSampler
from ratoon.backends.torch.loading import TorchSettings
from ratoon.continual.promotion import read_candidate
from ratoon.core.backend import Continuation
from ratoon.store.store import Store
from ratoon.tokens import Renderer
from tests.backends.live import begin, finish
from tests.export.models import make_family, next_token

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
PLAIN = TEMPLATE.replace("<|end|>", "<|im_end|>").replace("<|", "(").replace("|>", ")")
ASKED = [{"role": "user", "content": "Hi"}]
NEW_TOKENS = [410, 411, 412]
"""Just past the rows of the base models."""

WAYS = {
    "resized": ("smollm", {}),
    "saved_modules": ("smollm", {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "adapted_embeddings": ("smollm", {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}),
    "trained_tokens": (
        "qwen3",
        {"trainable_token_indices": {"embed_tokens": NEW_TOKENS}, "modules_to_save": ["lm_head"]},
    ),
}


@dataclass(frozen=True)
class Foreign:
    base: str
    adapter: Path
    prompt: tuple[int, ...]
    expected: torch.Tensor
    """The log-probabilities after the prompt, from the model as it was saved."""


def add_tokens(folder, base, save_embeddings="auto", **lora):
    model, tokenizer = (c.from_pretrained(base) for c in (AutoModelForCausalLM, AutoTokenizer))
    tokenizer.add_tokens([f"<spare {n}>" for n in range(5)])
    tokenizer.add_tokens(["<|user|>", "<|assistant|>"], special_tokens=True)
    tokenizer.add_special_tokens({"eos_token": "<|end|>"})
    tokenizer.chat_template = TEMPLATE
    torch.manual_seed(1)
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=32, mean_resizing=False)
    adapted = get_peft_model(model, LoraConfig(**{"r": 4, "target_modules": "all-linear"} | lora))
    for weight in adapted.parameters():
        weight.data += 0.05 * weight.requires_grad * torch.randn_like(weight)
    adapted.save_pretrained(folder, save_embedding_layers=save_embeddings)
    tokenizer.save_pretrained(folder)
    prompt = (410, *tokenizer.encode("Hi"), 412, 411)
    with torch.no_grad():
        logits = adapted.eval()(input_ids=torch.tensor([prompt])).logits
    return Foreign(base, folder, prompt, logits[0, -1].log_softmax(-1))


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return {name: make_family(tmp_path_factory.mktemp(name), name) for name in ("smollm", "qwen3")}


@pytest.fixture(scope="module", params=WAYS)
def foreign(request, bases, tmp_path_factory):
    family, lora = WAYS[request.param]
    return add_tokens(tmp_path_factory.mktemp(request.param), bases[family], **lora)


@pytest.fixture
def copy(adapter, tmp_path):
    """A plain adapter, with nothing beside it yet."""
    return shutil.copytree(adapter, tmp_path / "adapter")


def chance(backend, prompt, token):
    return backend.logprobs([Continuation(prompt, (token,))])[0][0]


@pytest.mark.parametrize("own_file", [True, False])
@pytest.mark.parametrize("with_vocabulary", [True, False])
def test_the_template_and_the_end_token_are_those_beside_the_adapter(
    base, copy, own_file, with_vocabulary
):
    tokenizer = AutoTokenizer.from_pretrained(base, eos_token="</think>", chat_template=PLAIN)
    tokenizer.save_pretrained(copy, save_jinja_files=own_file)
    if not with_vocabulary:
        (copy / "tokenizer.json").unlink()

    renderer = Renderer.load(base, adapter=copy)

    assert renderer.prompt(ASKED).text == "(user)Hi(im_end)(assistant)"
    assert renderer.decode(renderer.stop_tokens[:1]) == "</think>"


def test_the_end_tokens_of_its_generation_config_outlast_training_and_export(
    base, copy, sft, tmp_path
):
    GenerationConfig(eos_token_id=[7, 8]).save_pretrained(copy)

    run = ratoon.train(**sft | {"model": base, "adapter": copy}, output=tmp_path / "run")
    ratoon.export_adapter(run.output, format="merged", output=tmp_path / "merged")

    assert Renderer.load(base, adapter=run.adapter).stop_tokens[-2:] == (7, 8)
    assert GenerationConfig.from_pretrained(tmp_path / "merged").eos_token_id[-2:] == [7, 8]


def test_added_tokens_are_read_as_in_training_and_leave_with_their_adapter(foreign):
    renderer = Renderer.load(foreign.base, adapter=foreign.adapter)
    backend = TorchBackend(TorchSettings(model=foreign.base, tuning="none"))
    untrained = chance(backend, (1, 2), 3)

    backend.swap_adapter(foreign.adapter)

    assert (renderer.prompt(ASKED).tokens, renderer.stop_tokens[0]) == (foreign.prompt, 412)
    assert chance(backend, foreign.prompt, 412) == pytest.approx(
        float(foreign.expected[412]), abs=1e-4
    )
    backend.swap_adapter(None)
    assert chance(backend, (1, 2), 3) == untrained


def test_a_server_gives_the_added_tokens_to_that_version_alone(foreign):
    sampler = TorchLiveSampler(TorchSettings(model=foreign.base, tuning="none"), 64)
    sampler.load("base", None)
    sampler.load("tuned", foreign.adapter)

    heard = begin(sampler, foreign.prompt, version="tuned")
    finish(sampler, heard)

    expected = (foreign.expected / heard.sampling.temperature).log_softmax(-1)
    assert heard.outcome.logprobs[0] == pytest.approx(
        float(expected[heard.outcome.tokens[0]]), abs=1e-4
    )
    with pytest.raises(ratoon.ModelError, match="does not know"):
        begin(sampler, foreign.prompt, version="base")


def test_training_goes_on_from_added_tokens_and_saves_them_again(foreign, sft, tmp_path):
    settings = sft | {"model": foreign.base, "adapter": foreign.adapter, "lr": 1e-9}

    run = ratoon.train(**settings, output=tmp_path / "run")

    backend = TorchBackend(TorchSettings(model=foreign.base, adapter=run.adapter, seed=5))
    assert Renderer.load(foreign.base, adapter=run.adapter).prompt(ASKED).tokens == foreign.prompt
    assert chance(backend, foreign.prompt, 412) == pytest.approx(
        float(foreign.expected[412]), abs=1e-4
    )


def test_the_registry_keeps_the_tokenizer_of_an_adapter_and_of_a_run_from_it(bases, sft, tmp_path):
    saved = add_tokens(tmp_path / "adapter", bases["smollm"])
    shutil.copy(Path(saved.base, "config.json"), saved.adapter)  # as Axolotl leaves it
    start = {"model": saved.base, "adapter": saved.adapter}
    run = ratoon.train(**sft | start, output=tmp_path / "run")

    with Store(f"sqlite:///{tmp_path / 'store.sqlite'}") as store:
        for folder in (saved.adapter, run.adapter):
            version = store.registry.register("own", read_candidate(folder).adapter, saved.base)
            kept = store.registry.adapter("own", version.number)
            assert Renderer.load(saved.base, adapter=kept).prompt(ASKED).tokens == saved.prompt


def test_exports_hold_the_added_tokens(foreign, tmp_path):
    for form in ("peft", "merged", "gguf"):
        ratoon.export_adapter(foreign.adapter, format=form, output=tmp_path / form)

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "merged")
    encoded = tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, return_dict=False)
    assert tuple(encoded) == foreign.prompt
    found = next_token(tmp_path / "merged", foreign.prompt)
    torch.testing.assert_close(found, foreign.expected, atol=1e-4, rtol=0)
    assert 'PARAMETER stop "<|end|>"' in (tmp_path / "gguf" / "Modelfile").read_text()


@pytest.mark.parametrize(
    ("lora", "cause"),
    [
        ({}, r"adds <\|assistant\|>, <\|end\|>, <\|user\|>, and the adapter holds no embedding"),
        ({"modules_to_save": ["lm_head"]}, "does not hold the new ones of model.embed_tokens"),
    ],
)
def test_added_tokens_whose_embeddings_were_not_saved_are_refused(bases, tmp_path, lora, cause):
    add_tokens(tmp_path, bases["qwen3"], save_embeddings=False, **lora)

    with pytest.raises(ratoon.ModelError, match=cause):
        ratoon.Conversation(adapter=tmp_path)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"backend": "mlx"}, "MLX takes only plain LoRA"), ({"reset_adapter": True}, "would lose")],
)
def test_what_would_drop_the_embeddings_is_refused(bases, sft, tmp_path, settings, cause):
    saved = add_tokens(tmp_path / "adapter", bases["smollm"])
    start = {"model": saved.base, "adapter": saved.adapter}

    with pytest.raises(ratoon.ModelError, match=cause):
        ratoon.train(**sft | start | settings, output=tmp_path / "run")


def test_settings_that_name_a_token_of_a_missing_tokenizer_are_refused(base, copy):
    (copy / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "<|end|>"}}))

    with pytest.raises(ratoon.ModelError, match=r"<\|end\|>, which the base model lacks"):
        Renderer.load(base, adapter=copy)


def test_a_lax_generation_config_is_saved_as_it_came(tiny_model, sft, tmp_path):
    lax = shutil.copytree(tiny_model, tmp_path / "lax")
    (lax / "generation_config.json").write_text('{"temperature": 0.6, "top_p": 0.9}')

    run = ratoon.train(**sft | {"model": str(lax)}, lora=False, output=tmp_path / "run")
    ratoon.export_adapter(run.output, format="merged", output=tmp_path / "merged")

    for folder in (run.adapter, tmp_path / "merged"):
        saved = json.loads((folder / "generation_config.json").read_text())
        assert (saved["temperature"], saved.get("do_sample")) == (0.6, None)
