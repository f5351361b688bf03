"""A whole model with its tokenizer in llama.cpp's GGUF format, and a Modelfile for Ollama."""

import json
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from ratoon.core.errors import ModelError
from ratoon.export.exporter import Trained
from ratoon.export.modelfile import Modelfile
from ratoon.tokens import Renderer

OTHER_WAY = "Use --format merged, and then llama.cpp's convert_hf_to_gguf.py."

_SPLIT_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_SPLIT_REST = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
MODELFILE = "Modelfile"

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
_TYPES = {
    "float32": (gguf.LlamaFileType.ALL_F32, gguf.GGMLQuantizationType.F32),
    "float16": (gguf.LlamaFileType.MOSTLY_F16, gguf.GGMLQuantizationType.F16),
    "bfloat16": (gguf.LlamaFileType.MOSTLY_BF16, gguf.GGMLQuantizationType.BF16),
}


class Vocabulary:
    """A byte-level BPE tokenizer that splits text by one of llama.cpp's rules."""

    def __init__(self, renderer: Renderer) -> None:
        self._tokenizer: Any = renderer.portable_tokenizer()
        self._stop_tokens = renderer.stop_tokens
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        self._described = json.loads(backend.to_str()) if backend else {}
        if not (splitting := _splitting(self._described)):
            raise ModelError(
                f"Cannot write the tokenizer of {self._tokenizer.name_or_path} as GGUF. Ratoon "
                f"writes those that work like GPT-2's, SmolLM's, Qwen's or Llama 3's. {OTHER_WAY}"
            )
        self._splitting = splitting

    def add_to(self, writer: gguf.GGUFWriter, size: int) -> None:
        """``size`` is the rows of the model's embedding, which may outnumber the tokens."""
        bpe, kinds = self._described["model"], gguf.TokenType
        known = {token: (text, kinds.NORMAL) for text, token in bpe["vocab"].items()}
        for added in self._described["added_tokens"]:
            kind = kinds.CONTROL if added["special"] else kinds.USER_DEFINED
            known[added["id"]] = (added["content"], kind)
        rows = [known.get(token, (f"[PAD{token}]", kinds.UNUSED)) for token in range(size)]
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(self._splitting)
        writer.add_token_list([text for text, _ in rows])
        writer.add_token_types([kind for _, kind in rows])
        writer.add_token_merges([" ".join(pair) for pair in bpe["merges"]])

        # As in training, a prompt has the tokens that the template writes and no others.
        writer.add_add_bos_token(False)
        writer.add_add_eos_token(False)
        first, template = self._tokenizer.bos_token_id, self._tokenizer.chat_template
        writer.add_bos_token_id(self._stop_tokens[0] if first is None else first)
        # A template's `eos_token` is the first of these, and llama.cpp stops at each.
        ends = dict.fromkeys([self._tokenizer.eos_token_id, *self._stop_tokens])
        setters = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
        for add, token in zip(setters, (end for end in ends if end is not None), strict=False):
            add(token)
        if isinstance(template, dict):
            template = [{"name": name, "template": text} for name, text in template.items()]
        writer.add_chat_template(template)


def _splitting(described: dict[str, Any]) -> str | None:
    """llama.cpp's name for the way in which a ``tokenizer.json`` splits text before merging."""
    if described.get("model", {}).get("type") != "BPE":
        return None
    # llama.cpp normalises nothing. Nearly all text is in NFC as it comes.
    if described["normalizer"] not in (None, {"type": "NFC"}):
        return None
    splitter = described["pre_tokenizer"] or {}
    *before, last = splitter.get("pretokenizers") or [splitter]
    if last.get("type") != "ByteLevel" or last["add_prefix_space"]:
        return None
    match before, last["use_regex"], described["model"].get("ignore_merges", False):
        case [], True, False:
            return "gpt-2"
        case [{"type": "Digits", "individual_digits": True}], True, False:
            return "smollm"
        case [{"pattern": {"Regex": pattern}, "behavior": "Isolated"}], False, whole_words:
            return {
                (rf"{_SPLIT_WORDS}|\p{{N}}|{_SPLIT_REST}", False): "qwen2",
                (rf"{_SPLIT_WORDS}|\p{{N}}{{1,3}}|{_SPLIT_REST}", True): "llama-bpe",
            }.get((pattern, whole_words))
    return None


class GgufFormat:
    """Written with the `gguf` package, and read back by the reader of `transformers`."""

    dtypes = ("float16", "float32")

    def __init__(self, trained: Trained, name: str) -> None:
        self._trained, self._name = trained, name
        self._config = trained.shape()
        if obstacle := _obstacle(self._config):
            raise ModelError(f"Cannot write {trained.model} as GGUF: {obstacle}. {OTHER_WAY}")
        self._vocabulary = Vocabulary(trained.renderer)
        self._modelfile = Modelfile(trained.renderer, trained.stop)

    def write(self, folder: Path, dtype: str) -> None:
        model = self._trained.merged()
        self._config = model.config  # an adapter may have resized or untied the embeddings
        write_gguf(model, self._vocabulary, folder / self._name, dtype)
        (folder / MODELFILE).write_text(self._modelfile.text(self._name), encoding="utf-8")

    def read(self, folder: Path) -> torch.nn.Module:
        # The GGUF reader misses some of the file's settings, so it gets the original config.
        model: PreTrainedModel = AutoModelForCausalLM.from_pretrained(
            folder, gguf_file=self._name, config=self._config, dtype=torch.float32
        )
        return model


def write_gguf(model: PreTrainedModel, vocabulary: Vocabulary, path: Path, dtype: str) -> None:
    """Write a float32 model's matrices in ``dtype``. llama.cpp wants its vectors in float32."""
    file_type, matrix_type = _TYPES[dtype]
    with closing(gguf.GGUFWriter(path, model.config.model_type)) as writer:
        writer.add_file_type(file_type)
        _describe(writer, model.config)
        vocabulary.add_to(writer, model.config.vocab_size)
        for name, tensor in _tensors(model):
            if tensor.ndim == 1:
                writer.add_tensor(name, tensor.numpy())
            else:
                rows = tensor.to(getattr(torch, dtype)).view(torch.uint8)
                writer.add_tensor(name, rows.numpy(), raw_dtype=matrix_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _obstacle(config: PreTrainedConfig) -> str | None:
    """Why llama.cpp would compute this model differently from `transformers`, if it would."""
    kind = config.model_type
    if kind not in _ARCHITECTURES:
        return f"its architecture is {kind}, and Ratoon writes {', '.join(_ARCHITECTURES)}"
    rope = _rope(config)["rope_type"]
    if rope != "default" and (kind, rope) != ("llama", "llama3"):
        return f"it scales positions by {rope}"
    if config.hidden_act != "silu":
        return f"its activation is {config.hidden_act}"
    if "sliding_attention" in getattr(config, "layer_types", ()):
        return "it attends through a sliding window"
    if getattr(config, "attention_bias", False) or getattr(config, "mlp_bias", False):
        return f"it has biases that {kind} models usually lack"
    return None


def _describe(writer: gguf.GGUFWriter, config: PreTrainedConfig) -> None:
    writer.add_name(Path(str(config.name_or_path)).name)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_width(config))
    writer.add_value_length(_head_width(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(_head_width(config))
    writer.add_rope_freq_base(_rope(config)["rope_theta"])


def _tensors(model: PreTrainedModel) -> Iterator[tuple[str, Tensor]]:
    """The weights under llama.cpp's names. A tied output layer is left out."""
    config, width = model.config, _head_width(model.config)
    names = gguf.get_tensor_name_map(_ARCHITECTURES[config.model_type], config.num_hidden_layers)
    for own, parameter in model.named_parameters():
        name, tensor = names.get_name(own, (".weight", ".bias")), parameter.detach()
        if name is None:
            raise ModelError(f"GGUF has no place for the tensor {own}. {OTHER_WAY}")
        if config.model_type == "llama" and name.endswith(("attn_q.weight", "attn_k.weight")):
            # llama.cpp rotates a Llama head's neighbouring rows, and `transformers` its halves.
            tensor = tensor.unflatten(0, (-1, 2, width // 2)).transpose(1, 2).flatten(0, 2)
        yield name, tensor
    if _rope(config)["rope_type"] == "llama3":
        unscaled = _rope(config)["rope_theta"] ** -(torch.arange(0, width, 2) / width)
        yield "rope_freqs.weight", unscaled / model.get_buffer("model.rotary_emb.inv_freq")


def _head_width(config: PreTrainedConfig) -> int:
    usual = config.hidden_size // config.num_attention_heads
    return int(getattr(config, "head_dim", None) or usual)


def _rope(config: PreTrainedConfig) -> dict[str, Any]:
    return dict(config.rope_parameters)
