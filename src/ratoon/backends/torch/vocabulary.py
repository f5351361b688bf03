"""Adapters that were trained with other tokens than their base has."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from peft import LoraConfig
from transformers import AutoTokenizer, PreTrainedModel

from ratoon.core.errors import ModelError

Shapes = Mapping[str, Sequence[int]]
"""The shapes of an adapter's tensors, by name."""

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_SAVE_EMBEDDINGS_ADVICE = (
    "Have the tool that trained it resize the embeddings and save them, as PEFT does with "
    "save_embedding_layers=True."
)


def has_vocabulary(adapter: Path) -> bool:
    return any((adapter / name).is_file() for name in _VOCABULARY_FILES)


def load_tokenizer(model: str, adapter: Path | None) -> Any:
    """The adapter's tokenizer if it has its own vocabulary, or else the base model's."""
    source = str(adapter) if adapter and has_vocabulary(adapter) else model
    try:
        return AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except (KeyError, OSError, ValueError) as error:
        raise ModelError(f"Cannot load the tokenizer of {source!r}: {error}") from error


def fit_embeddings(model: PreTrainedModel, adapter: Path, lora: LoraConfig, shapes: Shapes) -> None:
    """Resize the embeddings to the adapter's vocabulary, so that its weights can be loaded.

    Raises:
        ModelError: The adapter does not hold the new rows, which began at random.
    """
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    names = [name for layer in layers for name, module in model.named_modules() if module is layer]
    saved = {
        name: shape[0]
        for name in names
        for key, shape in shapes.items()
        if key.startswith(f"base_model.model.{name}.")
        and key.endswith(".weight")
        and ".lora_" not in key
    }
    trained = _trained_tokens(lora, names, tied=layers[0].weight is layers[1].weight)
    before = rows_of(model)
    last = max((token for tokens in trained.values() for token in tokens), default=0)
    rows = max(saved.values(), default=max(before, last + 1))
    for name in names:
        if name not in saved and not trained[name].issuperset(range(before, rows)):
            raise ModelError(
                f"The adapter {adapter} was trained with {rows} token rows where its base has "
                f"{before}, and does not hold the new ones of {name}. {_SAVE_EMBEDDINGS_ADVICE}"
            )
    if rows != before:
        model.resize_token_embeddings(rows, mean_resizing=False)


def check_tokens(model: str, adapter: Path, rows: int) -> None:
    """Refuse an adapter whose tokenizer has gained tokens that no embedding stands for."""
    if not has_vocabulary(adapter):
        return
    tokenizer = load_tokenizer(model, adapter)
    beyond = {text for text, token in tokenizer.get_added_vocab().items() if token >= rows}
    if tokenizer.pad_token != tokenizer.eos_token:
        beyond.discard(tokenizer.pad_token)  # nothing is padded here
    if beyond and (new := sorted(beyond - load_tokenizer(model, None).get_vocab().keys())):
        raise ModelError(
            f"The tokenizer of {adapter} adds {', '.join(new[:3])}, and the adapter holds no "
            f"embedding for {'them' if new[1:] else 'it'}. {_SAVE_EMBEDDINGS_ADVICE}"
        )


def rows_of(model: PreTrainedModel) -> int:
    """The number of token ids."""
    return int(model.config.get_text_config().vocab_size)


def _trained_tokens(lora: LoraConfig, names: Sequence[str], tied: bool) -> dict[str, set[int]]:
    """The rows that ``trainable_token_indices`` replaces, in the embedding and then the head."""
    given = lora.trainable_token_indices or {}
    by_ending = given if isinstance(given, dict) else {names[0]: given}
    trained: dict[str, set[int]] = {name: set() for name in names}
    for name in names:
        for ending, tokens in by_ending.items():
            if name.endswith(ending) or (tied and names[0].endswith(ending)):
                trained[name].update(tokens)
    return trained
