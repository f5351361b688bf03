"""Which weights a new adapter changes, and how PEFT's config names them."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from peft import LoraConfig
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ratoon.backends.torch.architecture import expert_weights, is_linear, text_path
from ratoon.core.errors import ConfigError

ALL_LINEAR, EXPERTS = "all-linear", "experts"


def new_adapter(
    model: PreTrainedModel, targets: Sequence[str], rank: int, alpha: float, layers: int | None
) -> LoraConfig:
    """The config of an adapter on the `chosen` weights of the top ``layers``, or of all."""
    text = model.config.get_text_config()
    depth = text.num_hidden_layers
    lowest = max(depth - (layers or depth), 0)
    linear, experts = chosen(model, targets)
    if not any(_layer(name) >= lowest for name in [*linear, *experts]):
        raise ConfigError(f"The top {layers} layers have none of --lora-targets.")
    experts = [name for name in experts if _layer(name) >= lowest]
    # A token meets several experts, whose ranks add up to about that of one dense layer.
    active = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", 1)
    share = max(rank // active, 1) if experts else rank
    stacks = {".".join(name.split(".")[-2:]) for name in experts}
    config = LoraConfig(
        r=rank,
        lora_alpha=alpha,  # type: ignore[arg-type]
        target_parameters=short_names(model, experts) or None,
        rank_pattern=dict.fromkeys(stacks, share),
        alpha_pattern=dict.fromkeys(stacks, alpha * share / rank),
        fan_in_fan_out=any(isinstance(model.get_submodule(name), Conv1D) for name in linear),
    )
    aim(config, model, linear, range(lowest, depth) if lowest and linear else ())
    return config


def aim(
    config: LoraConfig, model: PreTrainedModel, modules: Collection[str], layers: Sequence[int] = ()
) -> None:
    """Have a config adapt just these modules, in these layers or in all."""
    config.layers_to_transform = config.layers_pattern = config.exclude_modules = None
    if model.config.get_text_config() is model.config:
        config.task_type = "CAUSAL_LM"
        config.target_modules = short_names(model, modules)
        config.layers_to_transform = list(layers) or None
        return
    # On the text model alone, whose names differ, PEFT would load no tensor and only warn. With
    # whole names it raises there, and without a task its auto classes load the class named here.
    kind = type(model)
    config.task_type = None
    config.auto_mapping = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    numbers = defaultdict(list)
    for name in sorted(modules):
        if not layers or _layer(name) in layers:
            numbers[re.escape(name).replace(rf"\.{_layer(name)}\.", r"\.({})\.", 1)].append(
                _layer(name)
            )
    patterns = (form.format("|".join(map(str, sorted(each)))) for form, each in numbers.items())
    config.target_modules = "|".join(patterns) or []


def chosen(model: PreTrainedModel, targets: Sequence[str]) -> tuple[list[str], list[str]]:
    """The names of the linear layers, and of the experts' weights, that ``--lora-targets`` means.

    A target is any part of a name within a layer, such as ``self_attn`` or ``mlp.up_proj``.
    """
    root = text_path(model)
    linear = [name for name, _ in model.get_submodule(root).named_modules(prefix=root)]
    linear = [name for name in linear if _is_adaptable(model, name)]
    experts = [name for name in expert_weights(model) if name.startswith(root)]
    groups = {ALL_LINEAR: linear} | ({EXPERTS: experts} if experts else {})
    found: set[str] = set()
    for target in targets or [ALL_LINEAR]:
        if not (named := groups.get(target) or [n for n in linear if f".{target}." in f"{n}."]):
            parts = {
                p for name in linear for p in name.partition(f".{_layer(name)}.")[2].split(".")
            }
            raise ConfigError(
                f"--lora-targets {target} is nothing that {model.config.name_or_path} can adapt. "
                f"It has: {', '.join([*groups, *sorted(parts - groups.keys())])}."
            )
        found.update(named)
    return [name for name in linear if name in found], [name for name in experts if name in found]


def short_names(model: PreTrainedModel, wanted: Collection[str]) -> list[str]:
    """The shortest endings by which PEFT finds these modules or weights, and nothing else.

    In a mixture, PEFT would take a bare ``up_proj`` to mean the experts too.
    """
    others = {name for name, _ in [*model.named_modules(), *model.named_parameters()]}
    if expert_weights(model):
        others.update(("gate_proj", "up_proj", "w1", "w2", "w3"))
    taken = {ending for name in others.difference(wanted) for ending in _endings(name)}
    return sorted({next((e for e in _endings(name) if e not in taken), name) for name in wanted})


def _endings(name: str) -> Iterable[str]:
    parts = name.split(".")
    return (".".join(parts[start:]) for start in reversed(range(len(parts))))


def _layer(name: str) -> int:
    """The number of the layer that holds a module, or -1."""
    return next((int(part) for part in name.split(".") if part.isdigit()), -1)


def _is_adaptable(model: PreTrainedModel, name: str) -> bool:
    if _layer(name) < 0 or not is_linear(model.get_submodule(name)):
        return False
    path, _, own = name.rpartition(".")
    parent = model.get_submodule(path)
    # A small change to a router sends tokens to other experts, which makes training unstable.
    routes = "router" in name.split(".") or (own == "gate" and hasattr(parent, EXPERTS))
    # Mamba's mixers read these weights directly, which would bypass an adapter.
    bypassed = own in ("dt_proj", "out_proj") and hasattr(parent, "A_log") and hasattr(parent, "D")
    return not (routes or bypassed)
