"""Reading and writing the tokenizer and chat template that are saved with weights."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerBase
from transformers.utils.hub import cached_file

from ratoon.core.backend import Tokens
from ratoon.core.errors import NEWER, ModelError
from ratoon.core.files import read_text
from ratoon.core.validation import first_fault

RENDERING_VERSION = 1
RENDERING_FILE = "ratoon-rendering.json"

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class Rendering(BaseModel):
    """How weights were prompted in training."""

    version: int = RENDERING_VERSION
    template: str | dict[str, str] | None = None
    template_args: dict[str, Any] = {}
    labels: tuple[str, ...] = ()
    """A classifier's labels, which are the only answers that it may give."""
    end_tokens: Tokens = ()
    """The end-of-sequence tokens of the generation config."""
    own_tokenizer: bool = False
    """Whether the tokenizer saved with an adapter differs from its base model's."""


def read_rendering(folder: Path) -> Rendering:
    """Ratoon's own record, or else what another tool saved beside its adapter."""
    if not (file := folder / RENDERING_FILE).is_file():
        return _read_foreign(folder) if (folder / "adapter_config.json").is_file() else Rendering()
    try:
        rendering = Rendering.model_validate_json(file.read_bytes())
    except ValidationError as error:
        raise ModelError(f"{file} is damaged: {first_fault(error)}") from None
    if rendering.version != RENDERING_VERSION:
        raise ModelError(f"{file} {NEWER}")
    return rendering


def write_rendering(folder: Path, rendering: Rendering) -> None:
    (folder / RENDERING_FILE).write_text(rendering.model_dump_json(indent=2), encoding="utf-8")


def load_tokenizer(model: str, adapter: Path | None = None) -> PreTrainedTokenizerBase:
    """The adapter's tokenizer if it has one, or else the model's with the adapter's settings."""
    whole = adapter and any((adapter / name).is_file() for name in _VOCABULARY_FILES)
    source = str(adapter) if whole else model
    try:
        # The model's type has a say in the tokenizer's class, and an adapter does not state it.
        config = AutoConfig.from_pretrained(model, trust_remote_code=False) if whole else None
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            source, config=config, trust_remote_code=False
        )
    except (KeyError, OSError, ValueError) as error:
        raise ModelError(f"Cannot load the tokenizer of {source!r}: {error}") from error
    if adapter and not whole:
        _apply_settings(tokenizer, adapter / "tokenizer_config.json")
    return tokenizer


def end_tokens_of(model: str) -> Tokens:
    """The generation config's end tokens. Some models end a tool call with a separate one."""
    try:
        file = cached_file(model, "generation_config.json")
    except OSError:
        return ()
    ends = _read_settings(Path(file)).get("eos_token_id") if file else None
    return (ends,) if isinstance(ends, int) else tuple(ends or ())


def with_arguments(
    tokenizer: PreTrainedTokenizerBase, arguments: Mapping[str, Any]
) -> PreTrainedTokenizerBase:
    """A tokenizer whose template sets these arguments itself."""
    if not arguments:
        return tokenizer
    given = "".join(f"{{% set {name} = {value!r} %}}" for name, value in arguments.items())
    template, tokenizer = tokenizer.chat_template, copy.deepcopy(tokenizer)
    tokenizer.chat_template = (
        {name: given + text for name, text in template.items()}
        if isinstance(template, dict)
        else f"{given}{template}"
    )
    return tokenizer


def _read_foreign(adapter: Path) -> Rendering:
    """Read another tool's adapter. As in `transformers`, .jinja files override the config."""
    settings = adapter / "tokenizer_config.json"
    stated = _read_settings(settings).get("chat_template")
    files = {file.stem: file for file in adapter.glob("additional_chat_templates/*.jinja")}
    if (default := adapter / "chat_template.jinja").is_file():
        files["default"] = default
    try:
        if files:
            named = {name: read_text(file) for name, file in sorted(files.items())}
            stated = named["default"] if list(named) == ["default"] else named
        elif isinstance(stated, list):
            stated = {each["name"]: each["template"] for each in stated}
        return Rendering(
            template=stated,
            end_tokens=end_tokens_of(str(adapter)),
            own_tokenizer=any((adapter / n).is_file() for n in (settings.name, *_VOCABULARY_FILES)),
        )
    except (KeyError, TypeError, ValidationError):
        raise ModelError(f"The chat template or the end tokens of {adapter} are damaged.") from None


def _apply_settings(tokenizer: PreTrainedTokenizerBase, file: Path) -> None:
    settings, vocabulary = _read_settings(file), tokenizer.get_vocab()
    roles = {role: settings[role] for role in ("bos_token", "eos_token") if settings.get(role)}
    for role, token in (roles | settings.get("added_tokens_decoder", {})).items():
        text = token["content"] if isinstance(token, dict) else token
        if text not in vocabulary:
            raise ModelError(
                f"{file} names the token {text}, which the base model lacks. "
                "Put the tokenizer.json that the adapter was trained with beside it."
            )
        if role in roles:
            setattr(tokenizer, role, text)


def _read_settings(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except (TypeError, ValueError) as error:
        raise ModelError(f"{file} is damaged: {error}") from None
