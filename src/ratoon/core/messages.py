"""Reasoning and tool calls as plain text, in the tags that many open models use."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ratoon.core.episodes import Message

THINK, END_THINK = "<think>", "</think>"


def split_reasoning(text: str) -> tuple[str, str]:
    """A text's reasoning, and its answer.

    Either tag may be missing: a prompt can hold the first, and a reply can end before the second.
    """
    head, closed, tail = text.rpartition(END_THINK)
    before, _, reasoning = head.partition(THINK) if THINK in head else ("", "", head)
    answer, _, unfinished = tail.partition(THINK)
    return (reasoning + unfinished).strip(), (before + answer).lstrip() if closed else answer


def with_reasoning(reasoning: str, answer: str) -> str:
    """The answer after a think block, if there is any reasoning."""
    return f"{THINK}{reasoning}{END_THINK}{answer}" if reasoning else answer


def tagged_calls(functions: Sequence[Mapping[str, Any]]) -> str:
    """A ``<tool_call>`` block for each ``name`` and its ``arguments``."""
    texts = (json.dumps(function, ensure_ascii=False) for function in functions)
    return "\n".join(f"<tool_call>{text}</tool_call>" for text in texts)


def answer_of(message: Message) -> str:
    """What a reply says and does, as one text for a reward or a judge. It has no reasoning."""
    calls = tagged_calls([call["function"] for call in message.get("tool_calls") or ()])
    return "\n".join(filter(None, [message.get("content"), calls]))
