"""The flags, variables and GPU profiles of ``@elizaos/training``, in Ratoon's terms."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ratoon.config.settings import Config
from ratoon.core.errors import ConfigError
from ratoon.core.files import read_text
from ratoon.training.extension import Extension

logger = logging.getLogger(__name__)

_ANYWHERE = {"--base-model": "--model", "--temp": "--temperature", "--adapter-path": "--adapter"}

_OF_TRAINING = {
    "--online": "--mode online",
    "--iter": "--steps",
    "--iters": "--steps",
    "--save-path": "--output",
    "--input": "--data",
    "--source-dir": "--data",
    "--dataset-input": "--data",
    "--reset-adapters": "--reset-adapter",
    "--no-validate": "--validate-every 0",
}

RENAMED: dict[str, dict[str, str]] = {
    "train": _ANYWHERE | _OF_TRAINING,
    "sweep": _ANYWHERE | _OF_TRAINING | {"--output-dir": "--output"},
    "eval": _ANYWHERE | {"--count": "--eval-size", "--iterations": "--samples"},
    "chat": _ANYWHERE,
    "compare": {"--num-runs": "--samples"},
    "score": {"--input": "--data", "--model": "--judge-model"},
    "import": {"-v": "--verbose"},
    "watch": {},
}
"""By command."""

_COMPARE = "Give it to eval as --adapter, or test two with `ratoon compare A B`."

_IN_THE_RUN = "The run's folder, --output, holds metrics.jsonl and the logs of its servers."

_ARCHETYPES = "`ratoon sweep` trains every archetype. docs/learn-from-logs.md lists them."

RETIRED = {
    "--list": _ARCHETYPES,
    "--list-archetypes": _ARCHETYPES,
    "--list-profiles": "Ratoon fits itself to the GPU: see `ratoon doctor`. --profile reads yours.",
    "--scoring-mode": "Rules score by default. For a judge, give --judge-model.",
    "--skip-validation": "Settings and data are always checked. --dry-run does only that.",
    "--validate": "A run validates by default, and always tests its result.",
    "--no-wandb": "Nothing goes to Weights & Biases without --wandb-project.",
    "--log-dir": _IN_THE_RUN,
    "--log-file": _IN_THE_RUN,
    "--sft-adapter": _COMPARE,
    "--rl-adapter": _COMPARE,
    "--pure-rl-adapter": _COMPARE,
    "--system-prompt-file": "Give the whole prompt as --prompt-template.",
    "--archetypes": "Give them to sweep with commas, as --archetype trader,degen.",
    "--all": "`ratoon sweep` trains all archetypes unless --archetype names some.",
    "--parallel": "A sweep trains its archetypes in turn. --workers spreads each run over Ray.",
    "--verbose": "Progress and refused records are always shown. `eval --dump` keeps the answers.",
}

_AS_ARGUMENTS = "Give the two models as arguments: `ratoon compare A B --task trading`."

_SIMULATE = "watch learns from the logs that it finds. `ratoon simulate` writes some."

_ONE_STORE = "import merges into the store. `ratoon dataset --format trajectories` writes it out."

RETIRED_BY_COMMAND: dict[str, Mapping[str, str]] = {
    "compare": {
        "--model-a": _AS_ARGUMENTS,
        "--model-b": _AS_ARGUMENTS,
        "--vllm-url": "Give a served model as A or B, as in http://localhost:9001/v1#MODEL.",
        "--output-dir": "--json prints the whole result.",
        "--archetypes": "Compare one at a time, with --task trading --archetype NAME.",
        **dict.fromkeys(("--verbose", "-v"), RETIRED["--verbose"]),
    },
    "score": {
        "--output": "`ratoon dataset --judge-model NAME --output FILE` writes scored rows.",
        "--apikey": "The judge's key is read from OPENAI_API_KEY.",
        "--rubric": "Put the text in a file of archetypes, and give --rubrics and --archetype.",
    },
    "import": {
        **dict.fromkeys(("--output", "-o"), _ONE_STORE),
        "--validate": "Every record is checked. --dry-run does only that.",
    },
    "watch": {
        **RETIRED,
        **dict.fromkeys(("--agents", "--ticks", "--mode generate"), _SIMULATE),
        **dict.fromkeys(("--mode full", "--mode train"), "`watch --once` trains and tests once."),
        "--mode benchmark": "`ratoon eval` scores a model.",
        "--window-id": "A round takes every closed window that no round has used.",
        "--archetypes": "Give them with commas, as --archetype trader,degen.",
    },
}
"""For these commands, in place of `RETIRED`. A key may be a flag with one of its values."""

_UNREAD = {"BASE_MODEL": "--model", "JUDGE_MODEL": "--judge-model"}
"""A run's model and its costs should not depend on a variable that was set for something else."""

FOLDER = Path("config", "profiles")

_ONLY_WORDS = ("name", "notes")

_REPLACED = {
    "use_flash_attention": "Ratoon has its own attention",
    "training_gpu": "choose the GPU with CUDA_VISIBLE_DEVICES",
    "vllm_gpu": "start vLLM yourself on that GPU, and add --skip-services",
    "tensor_parallel_size": "start vLLM yourself with it, and add --skip-services",
}


def translate(arguments: Sequence[str]) -> list[str]:
    """Rename the flags that have a counterpart, and refuse the others with what replaced them."""
    renamed = RENAMED.get(arguments[0]) if arguments else None
    if renamed is None:
        return list(arguments)
    retired = RETIRED_BY_COMMAND.get(arguments[0], RETIRED)
    words = []
    for before, word in zip(["", *arguments], arguments, strict=False):
        name, has_value, value = word.partition("=")
        spellings = (name, f"{name} {value}", f"{before} {word}")
        gone = next(filter(retired.__contains__, spellings), None)
        if before == "--stop" or "--" in words or not (name in renamed or gone):
            words.append(word)
        elif gone:
            raise ConfigError(f"`ratoon {arguments[0]}` has no {gone}. {retired[gone]}")
        else:
            logger.info("%s is read as %s.", name, renamed[name])
            words += [*renamed[name].split(), *([value] if has_value else [])]
    for variable, flag in _UNREAD.items() if arguments[0] in ("train", "sweep") else ():
        if os.environ.get(variable) and not any(word.startswith(flag) for word in words):
            logger.warning("%s is not read. To use it, give it as %s.", variable, flag)
    return words


class GpuProfile(Extension):
    """Moving from @elizaos/training."""

    profile: Path | None = None
    """A GPU profile of @elizaos/training: its file, or its name in ./config/profiles."""

    def prepare(self, config: Config) -> Config:
        """The profile's settings take its place, so a saved config does not need the file."""
        if self.profile is None:
            return config
        path, settings = _read_profile(self.profile)
        config.checked(settings, path)
        return config.with_defaults(settings).model_copy(update={"profile": None})


def _read_profile(given: Path) -> tuple[Path, dict[str, Any]]:
    path = given if given.is_file() else FOLDER / f"{given}.json"
    if not path.is_file():
        names = ", ".join(sorted(file.stem for file in FOLDER.glob("*.json"))) or "none"
        raise ConfigError(
            f"--profile {given} is no file, and no name in {FOLDER} (which has {names}). "
            "Without a profile, Ratoon fits its memory budgets to the GPU."
        )
    try:
        profile = {**json.loads(read_text(path))}
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not a JSON object: {error}") from None
    for name in filter(profile.__contains__, _REPLACED):
        logger.warning("%s: %s has no effect: %s.", path, name, _REPLACED[name])
    settings = {
        "max_length" if name == "max_token_length" else name: value
        for name, value in profile.items()
        if name not in (*_ONLY_WORDS, *_REPLACED) and value is not None
    }
    if settings.get("vllm_gpu_memory") == 0:  # a profile for a machine without a GPU
        del settings["vllm_gpu_memory"]
    return path, settings
