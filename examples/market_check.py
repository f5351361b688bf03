"""A check of answers to the prompts of examples/logs, whose news gives the right move."""

from typing import Any

from ratoon import Message
from ratoon.core.replies import parse_reply

RIGHT = {"good": ("buy", "yes"), "bad": ("buy", "no"), "mixed": ("wait", None)}


def with_the_news(messages: list[Message], reply: str, row: dict[str, Any]) -> float:
    """1 for a bet on the side of the news, or for waiting when it is mixed."""
    news = messages[-1]["content"].removesuffix(".").split()[-1]
    return float([(d.action, d.side) for d in parse_reply(reply).decisions] == [RIGHT[news]])
