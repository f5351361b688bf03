"""Tiny checkpoints of today's model families: the real architecture and chat template, with random
weights and a byte-level tokenizer. The templates are read from the `trl` package."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from tokenizers import AddedToken

from tests.models import make_tokenizer
from tests.tools import TOOLS, require

TEMPLATES = TOOLS / "trl" / "trl" / "chat_templates"

_TEXT = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 8192,
    "initializer_range": 0.2,
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 4096}
_QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.75,
        "mrope_section": [1, 1, 1],
        "mrope_interleaved": True,
    },
}
_QWEN3_5_TOWERS = {
    "vision_config": {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "out_hidden_size": 32,
        "patch_size": 2,
        "num_position_embeddings": 4,
    }
}


@dataclass(frozen=True)
class Tokens:
    """A family's own tokens, each list split at its spaces."""

    bos: str | None
    ends: str
    """Those that end an answer. The first is the tokenizer's own end token."""
    special: str = ""
    """Others that ``skip_special_tokens`` drops."""
    plain: str = ""
    """Single tokens that it keeps."""


@dataclass(frozen=True)
class Family:
    model_type: str
    text: dict
    template: str
    tokens: Tokens
    towers: dict | None = None
    """The rest of a multimodal checkpoint's config."""


_QWEN = Tokens(
    None,
    "<|im_end|> <|endoftext|>",
    "<|im_start|> <|vision_start|> <|vision_end|> <|image_pad|> <|video_pad|>",
    "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>",
)
_MISTRAL = Tokens(
    "<s>",
    "</s>",
    "[INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] "
    "[TOOL_CALLS] [ARGS] [TOOL_RESULTS] [/TOOL_RESULTS] [THINK] [/THINK] [IMG] "
    "[MODEL_SETTINGS] [/MODEL_SETTINGS]",
)

FAMILIES = {
    "qwen3": Family("qwen3", {}, "qwen3", _QWEN),
    "qwen3_moe": Family("qwen3_moe", _EXPERTS | {"rope_theta": 1e6}, "qwen3", _QWEN),
    "qwen3_5": Family("qwen3_5", _QWEN3_5, "qwen3_5_think", _QWEN, _QWEN3_5_TOWERS),
    "qwen3_5_moe": Family(
        "qwen3_5_moe",
        _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 24},
        "qwen3_5_think",
        _QWEN,
        _QWEN3_5_TOWERS,
    ),
    "llama3": Family(
        "llama",
        {
            "tie_word_embeddings": True,
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 5e5,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 1024,
            },
        },
        "llama3_2",
        Tokens(
            "<|begin_of_text|>",
            "<|eot_id|> <|eom_id|> <|end_of_text|>",
            "<|start_header_id|> <|end_header_id|> <|python_tag|>",
        ),
    ),
    # TRL has no template of Ministral 3, nor one with tools of Mistral 7B. This one is their kin.
    "mistral": Family("mistral", {"sliding_window": None}, "mistral_medium_3_5", _MISTRAL),
    "ministral3": Family(
        "mistral3",
        {
            "model_type": "ministral3",
            "tie_word_embeddings": True,
            "rope_parameters": _YARN | {"rope_theta": 1e6, "llama_4_scaling_beta": 0.1},
        },
        "mistral_medium_3_5",
        _MISTRAL,
        {"vision_config": _TOWER | {"num_attention_heads": 2, "patch_size": 2, "image_size": 4}},
    ),
    "lfm2": Family(
        "lfm2",
        {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
        "lfm2_v2",
        Tokens(
            "<|startoftext|>",
            "<|im_end|>",
            "<|im_start|> <|tool_list_start|> <|tool_list_end|> <|tool_call_start|> "
            "<|tool_call_end|> <|tool_response_start|> <|tool_response_end|>",
        ),
    ),
    "gpt_oss": Family(
        "gpt_oss",
        {
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "intermediate_size": 24,
            "sliding_window": 16,
            "rope_parameters": _YARN | {"rope_theta": 1.5e5},
        },
        "gptoss",
        Tokens(
            "<|startoftext|>",
            "<|return|> <|call|> <|endoftext|>",
            "<|start|> <|end|> <|message|> <|channel|> <|constrain|>",
        ),
    ),
    "gemma4": Family(
        "gemma4",
        {
            "num_hidden_layers": 4,
            "num_kv_shared_layers": 2,
            "sliding_window": 16,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "global_head_dim": 16,
            "final_logit_softcapping": 30.0,
            "hidden_size_per_layer_input": 8,
            "vocab_size_per_layer_input": 288,
        },
        "gemma4_v5",
        Tokens(
            "<bos>",
            "<eos> <turn|> <|tool_response>",
            '<pad> <|turn> <|channel> <channel|> <|think|> <|tool> <tool|> <|tool_call> <|"|> '
            "<tool_call|> <tool_response|> <|image|> <|audio|> <|video|>",
        ),
        {
            "vision_config": _TOWER
            | {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
            | {"patch_size": 2, "position_embedding_size": 4},
            "vocab_size": 288,  # mlx-lm reads it here
        },
    ),
    "deepseek_r1_distill": Family(
        "qwen2",
        {},
        "deepseek_r1_distill",
        Tokens(
            "<|begin▁of▁sentence|>".replace("|", "\uff5c"),
            "<|end▁of▁sentence|>".replace("|", "\uff5c"),
            plain="<think> </think> <|User|> <|Assistant|>".replace("|", "\uff5c"),
        ),
    ),
}


def template(name):
    """The text of a chat template that TRL ships."""
    require(TEMPLATES.is_dir(), "TRL's chat templates")
    return (TEMPLATES / f"{name}.jinja").read_text()


def family_tokenizer(name):
    family = FAMILIES[name]
    tokens = family.tokens
    ends = tokens.ends.split()
    plain = make_tokenizer().backend_tokenizer
    # The same bytes and merge, without the markers of ChatML.
    backend = type(plain)(plain.model)
    backend.pre_tokenizer, backend.decoder = plain.pre_tokenizer, plain.decoder
    backend.add_special_tokens([*ends, *tokens.special.split()])
    backend.add_tokens([AddedToken(text, normalized=False) for text in tokens.plain.split()])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=tokens.bos,
        eos_token=ends[0],
        pad_token=ends[-1],
        chat_template=template(family.template),
    )


def tiny_family(name, folder, **text):
    """Write a checkpoint of one of `FAMILIES`. ``text`` changes the config of its text model."""
    family, tokenizer = FAMILIES[name], family_tokenizer(name)
    ends = tokenizer.convert_tokens_to_ids(family.tokens.ends.split())
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": ends[0], "pad_token_id": None}
    text = _TEXT | {"vocab_size": 288} | ids | family.text | text  # padded, as real ones are
    torch.manual_seed(0)
    if family.towers:
        tied = text.get("tie_word_embeddings", name == "gemma4")
        config = transformers.AutoConfig.for_model(
            family.model_type, text_config=text, tie_word_embeddings=tied, **family.towers
        )
        config.update(_placeholders(tokenizer, config))
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        config = transformers.AutoConfig.for_model(family.model_type, **text)
        model = transformers.AutoModelForCausalLM.from_config(config)
    model.generation_config.eos_token_id = ends
    # Qwen3.5 stores its experts in one tensor, and Qwen3 one by one.
    model.save_pretrained(folder, save_original_format=name != "qwen3_5_moe")
    tokenizer.save_pretrained(folder)
    # Real configs have keys such as global_head_dim, which transformers writes in another form.
    saved = json.loads((file := Path(folder, "config.json")).read_text())
    own = saved.get("text_config", saved)
    own.update({key: text[key] for key in text.keys() - own.keys()})
    file.write_text(json.dumps(saved))
    return str(folder)


def _placeholders(tokenizer, config):
    """The config's ids of the tokens that stand for pictures and sounds."""
    fields = {
        "<|image_pad|>": "image_token_id",
        "<|video_pad|>": "video_token_id",
        "<|vision_start|>": "vision_start_token_id",
        "<|vision_end|>": "vision_end_token_id",
        "<|image|>": "image_token_id",
        "<|video|>": "video_token_id",
        "<|audio|>": "audio_token_id",
        "[IMG]": "image_token_index",
    }
    ids = {fields[text]: n for text, n in tokenizer.get_added_vocab().items() if text in fields}
    if config.model_type == "gemma4":  # it embeds its padding token in their place
        config.text_config.pad_token_id = tokenizer.convert_tokens_to_ids("<pad>")
    return ids
