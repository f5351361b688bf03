"""Tiny models of the families that GGUF export knows, and adapters for them."""

import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.models import CHATML

TEXT = (
    "It's 17:30 on 2026-12-24,  and WE'LL pay $1234.50!\n\n\tNaïve café, 你好 🙂 (x=12345)\r\n"
    "def add(a, b):\n    return a + b  \n"
)

_QWEN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}

FAMILIES = {
    "smollm": ("llama", "digits", {"tie_word_embeddings": True}),
    "llama3": (
        "llama",
        _QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|"),
        {"rope_parameters": _LLAMA3_ROPE},
    ),
    "qwen2": ("qwen2", _QWEN, {"rope_theta": 1000.0, "rms_norm_eps": 0.01}),
    "qwen3": ("qwen3", None, {"head_dim": 32}),
}
"""An architecture, how its tokenizer splits text, and what is unusual in its shape."""


def make_family(folder, family, template=CHATML, dtype=torch.float32, **changes):
    architecture, splitting, shape = FAMILIES[family]
    tokenizer = _tokenizer(splitting, template, whole_words=family == "llama3")
    config = transformers.AutoConfig.for_model(
        architecture,
        vocab_size=len(tokenizer) + 5,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=2048,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        **shape | changes,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():  # norms and biases too, which begin as ones and zeros
        weight.data += 0.15 * torch.randn_like(weight)
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def _tokenizer(splitting, template, whole_words):
    """Its merges cross the borders of words, so each way to split text gives other tokens."""
    backend = Tokenizer(models.BPE(ignore_merges=whole_words))
    bytes_alone = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.pre_tokenizer, backend.decoder = bytes_alone, decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    pieces = [TEXT[start : start + 4] for start in range(len(TEXT))]
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(pieces, trainer)
    if splitting == "digits":
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), words])
    elif splitting:
        split = pre_tokenizers.Split(Regex(splitting), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, bytes_alone])
    else:
        backend.pre_tokenizer = words
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|endoftext|>",
        extra_special_tokens=["<|im_start|>", "<|im_end|>"],
        chat_template=template,
    )
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


def make_adapter(folder, model, size=0.05):
    """On every linear layer, with a scale of 4."""
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    torch.manual_seed(1)
    adapted = get_peft_model(base, LoraConfig(r=4, lora_alpha=16, target_modules="all-linear"))
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            weight.data = size * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    return folder


def next_token(model, tokens, adapter=None):
    """The log-probabilities that the stock libraries give."""
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    if adapter:
        loaded = PeftModel.from_pretrained(loaded, adapter)
    with torch.no_grad():
        return loaded(input_ids=torch.tensor([tokens])).logits[0, -1].log_softmax(-1)
