"""Conversations in the OpenAI layout, which chat templates take."""

from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]
"""A ``role`` and a ``content`` text, with ``tool_calls`` and the like where they apply."""

Tool = dict[str, Any]
"""A function that the model may call: ``{"type": "function", "function": {...}}``."""


@dataclass(frozen=True)
class Chat:
    """A conversation and the tools on offer in it."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()


@dataclass(frozen=True)
class ToolCall:
    """A function that the model asked to have run."""

    name: str
    arguments: dict[str, Any]
