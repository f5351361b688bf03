"""What reading a file gives."""

from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from ratoon.core.chats import Chat, Message, Tool
from ratoon.core.errors import DataError

T = TypeVar("T")


@dataclass(frozen=True)
class Record:
    """One JSON object or CSV row, and the ``path:line`` at which it starts."""

    fields: dict[str, Any]
    origin: str


@dataclass(frozen=True)
class ChatRow:
    """A conversation, with the rest of its record in ``fields`` for reward functions."""

    chat: Chat
    score: float | None
    fields: dict[str, Any]
    origin: str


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
