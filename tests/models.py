"""Tiny models with random weights, and a byte-level tokenizer, made on the spot."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 1024,
}
_CONVOLUTIONS = _SHAPE | {
    "num_hidden_layers": 3,
    "layer_types": ["conv", "full_attention", "conv"],
    "conv_bias": True,
    "block_auto_adjust_ff_dim": False,
}
_LINEAR = _SHAPE | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "factor": 32.0,
    "original_max_position_embeddings": 32,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}

ARCHITECTURES = {
    "llama": ("llama", _SHAPE),
    "wide": ("llama", {**_SHAPE, "hidden_size": 64}),
    "odd": ("llama", {**_SHAPE, "intermediate_size": 63}),
    "longrope": ("llama", {**_SHAPE, "rope_parameters": _LONGROPE}),
    "qwen2": ("qwen2", _SHAPE),
    "qwen3": ("qwen3", _SHAPE),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 4}),
    "sliding": ("mistral", {**_SHAPE, "sliding_window": 9}),
    "partly_sliding": (
        "qwen3",
        {**_SHAPE, "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    ),
    "convolutions": ("lfm2", _CONVOLUTIONS),
    "convolutions_and_experts": ("lfm2_moe", _CONVOLUTIONS | _EXPERTS),
    "linear_attention": ("qwen3_5_text", _LINEAR),
    "linear_and_experts": ("qwen3_5_moe_text", _LINEAR | _EXPERTS),
    "recurrent": ("mamba", {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}),
    "scaled_logits": ("granite", {**_SHAPE, "logits_scaling": 4.0}),
}


def make_tokenizer(template=CHATML):
    """One token a byte, and one merge ("ab"), so that a text can have two spellings in tokens."""
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    backend = Tokenizer(models.BPE({text: i for i, text in enumerate(alphabet)}, [("a", "b")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=template,
    )


def make_sentencepiece():
    """As Llama 2's, it drops a text's first space, and spells rare characters in bytes."""
    pieces = ["▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", chat_template=CHATML
    )


def make_model(folder, architecture):
    tokenizer = make_tokenizer()
    model_type, shape = ARCHITECTURES[architecture]
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=len(tokenizer),
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        initializer_range=0.2,
        **shape,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("linear_attn.A_log"):
            weight.data.uniform_(-5, -1)  # as it is drawn, a state is forgotten within a token
        if name.endswith("conv.conv.bias"):
            weight.data.normal_(std=0.2)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
