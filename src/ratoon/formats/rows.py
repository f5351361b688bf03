"""What reading a file gives, and which column of a record holds which part of a chat."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Generic, TypeVar

from ratoon.core.episodes import Chat, Message, Tool
from ratoon.core.errors import DataError

T = TypeVar("T")

NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt",),
    "instruction": ("instruction",),
    "context": ("context", "article", "passage", "document"),
    "question": ("question", "user_prompt"),
    "input": ("input",),
    "choices": ("choices", "options"),
    "system": (
        *("system", "system_prompt", "system_message", "system_instruction"),
        *("system_instructions", "sys_prompt"),
    ),
    "history": ("history",),
    "response": ("response", "completion", "output"),
    "answer": ("answer", "answers", "reply"),
    "reasoning": ("reasoning_content", "reasoning", "thinking"),
    "tools": ("tools", "functions"),
    "chosen": ("chosen", "chosen_response", "chosen_messages", "preferred_output"),
    "rejected": ("rejected", "rejected_response", "rejected_messages", "non_preferred_output"),
    "score": (
        *("score", "kto_tag", "label", "thumbs", "thumbs_up", "feedback", "weight", "train"),
        *("reward", "total_reward", "rating", "stars", "overall_score"),
    ),
}
"""The usual column names for each role (part of a chat). The first with a value is used."""

COLUMN_ROLES = tuple(NAMES)
"""The names that ``columns`` may give to a column of chats or of preferences."""


@dataclass(frozen=True)
class Record:
    """One JSON object or CSV row, and the ``path:line`` at which it starts."""

    fields: dict[str, Any]
    origin: str
    columns: Mapping[str, str] = field(default_factory=dict, compare=False)
    """For each role that the user named a column for, its key in ``fields``, or "" if absent."""
    comma_columns: frozenset[str] = field(default=frozenset(), compare=False)
    """The columns of its CSV file that have numbers with a decimal comma."""


@dataclass(frozen=True)
class ChatRow:
    """A conversation, with the rest of its record in ``fields`` for reward functions."""

    chat: Chat
    score: float | None
    fields: dict[str, Any]
    origin: str
    scored_by: str = field(default="score", compare=False)
    """The field that the score was read from, if there is one."""
    answer: Message | None = field(default=None, compare=False)
    """The ``answer`` field as a turn, to imitate where there is neither a reply nor a reward."""
    is_text: bool = field(default=False, compare=False)
    """Whether the prompt was given as plain text, and not as messages."""


@dataclass(frozen=True)
class PreferenceRow:
    """A prompt, and two assistant turns of which the first is the better answer to it."""

    prompt: tuple[Message, ...]
    chosen: Message
    rejected: Message
    tools: tuple[Tool, ...]
    origin: str
    fields: dict[str, Any] = field(default_factory=dict, compare=False)
    """The record as it was read."""


@dataclass(frozen=True)
class Reading(Generic[T]):
    """The usable rows of a file, and an account of those that were left out."""

    rows: list[T]
    refused: list[DataError]
    below_min_score: int = 0


@lru_cache(maxsize=1024)
def plain(name: str) -> str:
    """Normalise a name, so that ``System Prompt``, ``system_prompt`` and ``systemPrompt`` match."""
    return re.sub(r"[\s_-]", "", name.lower())


def find_column(name: str, keys: Iterable[str]) -> str | None:
    """The key that is ``name`` or, failing that, the first that spells it another way."""
    found = [key for key in keys if plain(key) == plain(name)]
    return name if name in found else next(iter(found), None)


def with_columns(record: Record, columns: Mapping[str, str]) -> Record:
    """The record with each column that the user named under Ratoon's name as well."""
    fields, keys = dict(record.fields), {}
    for role, name in columns.items():
        keys[role] = key = (find_column(name, record.fields) or "") if name else ""
        if key:
            fields[role] = record.fields[key]
        elif name:
            fields.pop(role, None)
    return replace(record, fields=fields, columns=keys)


def is_blank(value: Any) -> bool:
    """Whether a cell or a field holds nothing. NaN is how pandas writes that."""
    if isinstance(value, str):
        return not value.strip()
    return value in (None, [], {}) or value != value


class Parts:
    """Finds the parts of a chat among a record's fields."""

    def __init__(self, record: Record) -> None:
        self.fields = record.fields
        self.named = record.columns
        self._comma_columns = record.comma_columns
        taken = {*self.named, *self.named.values()}
        self._spellings: dict[str, list[str]] = {}
        for key in sorted(self.fields, key=lambda key: key != key.lower()):
            if key not in taken:
                self._spellings.setdefault(plain(key), []).append(key)

    def keys(self, role: str) -> list[str]:
        """The fields that may hold a part, the likeliest first."""
        if role in self.named:
            return [role] if self.named[role] else []
        return [key for name in NAMES[role] for key in self._spellings.get(plain(name), ())]

    def filled(self, role: str) -> list[str]:
        """The fields for a role that are not blank."""
        return [key for key in self.keys(role) if not is_blank(self.fields[key])]

    def has_decimal_commas(self, key: str) -> bool:
        """Whether a field's column has numbers such as 0,5."""
        return self.named.get(key, key) in self._comma_columns

    def value(self, role: str) -> Any:
        """The value of the first field for a role that is not blank, or None."""
        return next((self.fields[key] for key in self.filled(role)), None)
