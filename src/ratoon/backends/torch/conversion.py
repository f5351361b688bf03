"""Giving an adapter's tensors the names and the layout of the checkpoint's own class.

Trainers differ in where a multimodal checkpoint keeps its text model, and in which matrices are
kept apart. Each conversion here is exact.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from peft import LoraConfig
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from ratoon.backends.torch.architecture import expert_weights, text_path
from ratoon.backends.torch.targets import aim, short_names

PREFIX = "base_model.model."
"""What PEFT puts before a model's own names."""

_TEXT_MODELS = r"model\.language_model|language_model\.model|model|backbone"
_HEADS = ("lm_head", "language_model.lm_head", "model.unembed_tokens")
_MATRIX = re.compile(rf"{re.escape(PREFIX)}(.+)\.lora_A\.weight")
_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(\w+)")
_PARTS: dict[str, list[tuple[str, ...]]] = {
    "in_proj_qkv": [("in_proj_q", "in_proj_k", "in_proj_v")],
    "gate_up_proj": [("w1", "w3"), ("gate_proj", "up_proj")],
    "down_proj": [("w2",), ("down_proj",)],
}
"""A matrix of `transformers`, and the names under which Tinker and others adapt its rows."""


@dataclass(frozen=True)
class Adapter:
    config: LoraConfig
    tensors: dict[str, Tensor]


class _Pair(NamedTuple):
    """The update ``up @ down``. Those of experts have a first dimension for the expert."""

    down: Tensor
    up: Tensor


def renaming(model: PreTrainedModel) -> Callable[[str], str]:
    """A function from the name that another class or trainer gives a weight to the model's own."""
    root, modules = text_path(model), dict(model.named_modules())
    head = next(name for name, m in modules.items() if m is model.get_output_embeddings())
    children = "|".join(name for name, _ in modules[root].named_children())
    heads = "|".join(re.escape(name) for name in _HEADS if name not in modules)
    rules = {rf"^({heads})\b": head, rf"^({_TEXT_MODELS})(?=\.({children})\b)": root}
    if model.config.model_type == "gpt_oss":
        rules[r"\.attn\."] = ".self_attn."

    def rename(name: str) -> str:
        for pattern, own in rules.items():
            name = re.sub(pattern, own, name)
        return name

    return rename


def mlx_name(name: str, config: PreTrainedConfig) -> str:
    """What mlx-lm calls a module of the checkpoint's own class."""
    if config.get_text_config() is config:
        return name
    inner = re.sub(r"^model\.language_model\.", "model.", name).removeprefix("language_model.")
    return f"language_model.{inner}"


def converted(adapter: Adapter, model: PreTrainedModel) -> Adapter:
    """The adapter as stock PEFT loads it on the model. If it is so already, it is returned itself.

    The model may be a skeleton, and the tensors may have only their shapes.
    """
    rename, config = renaming(model), copy.deepcopy(adapter.config)
    tensors = {PREFIX + rename(k.removeprefix(PREFIX)): t for k, t in adapter.tensors.items()}
    config.rank_pattern = {rename(name): rank for name, rank in (config.rank_pattern or {}).items()}
    config.alpha_pattern = {
        rename(name): alpha for name, alpha in (config.alpha_pattern or {}).items()
    }
    _join(tensors, config, model)
    if tensors.keys() == adapter.tensors.keys():
        return adapter
    return with_targets(Adapter(config, tensors), model)


def with_targets(adapter: Adapter, model: PreTrainedModel) -> Adapter:
    """The adapter with a config that names just what it has tensors for."""
    config = copy.deepcopy(adapter.config)
    paths = {
        key.removeprefix(PREFIX).partition(".lora_")[0]
        for key in adapter.tensors
        if ".lora_" in key
    }
    experts = expert_weights(model)
    holders = {name.rpartition(".")[0] for name in experts}
    on_experts = {path for path in paths if path.removesuffix(".base_layer") in holders}
    aim(config, model, paths - on_experts)
    if config.target_parameters:
        config.target_parameters = list(map(renaming(model), config.target_parameters))
    return Adapter(config, adapter.tensors)


def _join(tensors: dict[str, Tensor], config: LoraConfig, model: PreTrainedModel) -> None:
    """Replace the adapters of a matrix's parts by one of the whole, whose rank is their sum."""
    modules, experts = dict(model.named_modules()), expert_weights(model)
    pairs, sources = _strays(tensors, modules)
    joined: dict[str, _Pair] = {}
    for whole in [*modules, *experts] if pairs else ():
        holder, _, own = whole.rpartition(".")
        for parts in ([f"{holder}.{part}" for part in each] for each in _PARTS.get(own, ())):
            if all(part in pairs for part in parts):
                joined[whole] = _stacked([pairs[part] for part in parts])
                for key in (key for part in parts for key in sources[part]):
                    del tensors[key]
                pattern = f"experts.{own}" if whole in experts else own
                config.rank_pattern = {
                    **(config.rank_pattern or {}),
                    pattern: len(parts) * config.r,
                }
                growth = len(parts) ** (0.5 if config.use_rslora else 1)
                alpha = growth * config.lora_alpha
                config.alpha_pattern = {**(config.alpha_pattern or {}), pattern: alpha}

    on_experts = [name for name in experts if name in joined]
    for whole, (down, up) in joined.items():
        path = whole
        if whole in experts:
            path, _, own = whole.rpartition(".")
            if own == "gate_up_proj" and not getattr(modules[path], "is_concatenated", True):
                up = up.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)  # their rows alternate
            down, up = down.flatten(0, 1), up.permute(1, 2, 0).flatten(1)
            # PEFT wraps the experts once for each weight, the first innermost.
            later = on_experts[on_experts.index(whole) + 1 :]
            path += ".base_layer" * sum(name.startswith(f"{path}.") for name in later)
        tensors[f"{PREFIX}{path}.lora_A.weight"] = down.contiguous()
        tensors[f"{PREFIX}{path}.lora_B.weight"] = up.contiguous()
    if on_experts:
        config.target_parameters = [
            *(config.target_parameters or ()),
            *short_names(model, on_experts),
        ]
        config.lora_dropout = 0.0  # PEFT has none for experts


def _strays(
    tensors: Mapping[str, Tensor], modules: Mapping[str, object]
) -> tuple[dict[str, _Pair], dict[str, list[str]]]:
    """The updates of modules that the model lacks, and their keys. Numbered experts are stacked."""
    found: dict[str, dict[int, _Pair]] = defaultdict(dict)
    sources: dict[str, list[str]] = defaultdict(list)
    for key in tensors:
        other = key.replace(".lora_A.", ".lora_B.")
        if (match := _MATRIX.fullmatch(key)) and match[1] not in modules and other in tensors:
            expert = _EXPERT.fullmatch(match[1])
            path, number = (
                (f"{expert[1]}.{expert[3]}", int(expert[2])) if expert else (match[1], -1)
            )
            found[path][number] = _Pair(tensors[key], tensors[other])
            sources[path] += [key, other]
    pairs = {}
    for path, numbered in found.items():
        sides = zip(*(numbered[number] for number in sorted(numbered)), strict=True)
        pairs[path] = numbered.get(-1) or _Pair(*map(torch.stack, sides))
    return pairs, sources


def _stacked(parts: list[_Pair]) -> _Pair:
    """The A matrices one below the other, and the B matrices on a block diagonal."""
    # Tinker shares one of the two matrices between all experts.
    count = torch.broadcast_shapes(*(matrix.shape[:-2] for pair in parts for matrix in pair))
    ranks = [up.shape[-1] for _, up in parts]
    downs = [down.expand(*count, -1, -1) for down, _ in parts]
    ups = [
        torch.nn.functional.pad(up.expand(*count, -1, -1), (sum(ranks[:at]), sum(ranks[at + 1 :])))
        for at, (_, up) in enumerate(parts)
    ]
    return _Pair(torch.cat(downs, -2), torch.cat(ups, -2))
