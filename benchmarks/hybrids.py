"""Hybrid models with random weights, in the proportions of each family's smallest release.

At a width of 1,024 their layers are those of LFM2-350M and Qwen3.5-0.8B. They have fewer layers,
and the vocabulary is cut so that the output layer keeps its share of the weights.
"""

from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    Lfm2Config,
    PreTrainedConfig,
    PreTrainedTokenizerFast,
    Qwen3_5TextConfig,
)

END = "<end>"


def _lfm2(width: int) -> PreTrainedConfig:
    return Lfm2Config(
        num_hidden_layers=8,
        full_attn_idxs=[2, 5, 7],
        hidden_size=width,
        intermediate_size=width * 9 // 2,
        block_auto_adjust_ff_dim=False,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 128,
        vocab_size=32 * width,
    )


def _qwen3_5(width: int) -> PreTrainedConfig:
    return Qwen3_5TextConfig(
        num_hidden_layers=4,
        hidden_size=width,
        intermediate_size=width * 7 // 2,
        num_attention_heads=width // 128,
        num_key_value_heads=2 if width % 1024 == 0 else 1,
        linear_num_key_heads=width // 64,
        linear_num_value_heads=width // 64,
        vocab_size=40 * width,
        tie_word_embeddings=True,
    )


HYBRIDS = {"lfm2": _lfm2, "qwen3.5": _qwen3_5}


def save_hybrid(family: str, width: int, folder: Path) -> int:
    """Write the model and a tokenizer of made-up words. Returns the number of weights."""
    config = HYBRIDS[family](width)
    config.update({"bos_token_id": None, "eos_token_id": 0, "pad_token_id": 0})
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)

    spellings = islice(product(ascii_lowercase, repeat=4), config.vocab_size - 1)
    words = [END, *(" " + "".join(letters) for letters in spellings)]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, END))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_next")
    tokenizer.decoder = decoders.Fuse()
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, pad_token=END)
    wrapped.save_pretrained(folder)
    return model.num_parameters()
