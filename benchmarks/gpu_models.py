"""Models with the shapes of real ones and random weights, so that nothing is downloaded."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config


def _qwen3(layers: int, width: int, mlp_width: int, heads: int) -> Qwen3Config:
    return Qwen3Config(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=mlp_width,
        num_attention_heads=heads,
        num_key_value_heads=8,
        head_dim=128,
        vocab_size=151936,
        tie_word_embeddings=True,
    )


SHAPES = {
    "0.6B": _qwen3(layers=28, width=1024, mlp_width=3072, heads=16),
    "4B": _qwen3(layers=36, width=2560, mlp_width=9728, heads=32),
    "tiny": Qwen3Config(
        num_hidden_layers=2,
        hidden_size=32,
        intermediate_size=64,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=16,
        vocab_size=10_000,
    ),
}


def save_random_model(config: Qwen3Config, folder: Path, device: str) -> None:
    """Write a bfloat16 model without a stop token, and a tokenizer that is never used."""
    torch.manual_seed(0)
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE())).save_pretrained(folder)
