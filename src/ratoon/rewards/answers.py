"""Rules for one reply of a market agent. Each gives 0 to 1, and none prefers a trade to waiting.

The functions that end in ``_reward`` take ``(messages, reply, row)``, as ``--reward`` wants.
"""

import re
from itertools import pairwise
from typing import Any

from ratoon.core.episodes import Message, Outcome
from ratoon.core.messages import with_reasoning
from ratoon.core.replies import ParsedReply, parse_reply
from ratoon.rewards.archetypes import Archetype, load_archetypes

_WORD = re.compile(r"[^\W_]+(?:['.][^\W_]+)*")

_ENOUGH_WORDS = 12
_ENOUGH_GRAMMAR_WORDS = 3
_LEAST_GRAMMAR = 0.15
_MOST_KEYWORDS = 0.35
_LEAST_VARIETY = 0.5

_CONTRADICTION_FACTOR = 0.25
_ENOUGH_REASONING_CHARS = 100
_LONGEST_REPLY = 1200
_LENGTH_WEIGHT = 0.15


def _words(text: str) -> list[str]:
    return _WORD.findall(text.lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'"))


_UP = {*_words("bullish rise rises rising rally rallying climb climbing uptrend rebound surge")}
_DOWN = {*_words("bearish fall falls falling drop dropping decline declining downtrend crash")}
_VIEWS = {*_UP, *_DOWN} | {
    *_words("cheap expensive undervalued overvalued underpriced overpriced mispriced fair fairly"),
    *_words("likely unlikely expect expected probably probability odds edge unclear uncertain"),
}
_CAUSES = {*_words("because since so therefore thus hence given implies suggests means")}
_RISKS = {
    *_words("risk risks risky risking exposure downside loss losses lose hedge stop limit"),
    *_words("volatile volatility drawdown cautious careful wrong"),
}
_NEGATIONS = {*_words("not never hardly unlikely isn't aren't won't don't doesn't")}
_GRAMMAR = {
    *_words("a an the i it its my we our this that there is are was be has have will would can"),
    *_words("should to of in on at for with from by as than and but or if while not only"),
}


def reasoning_score(text: str, side: str | None = None) -> float:
    """From 0 to 1: a quarter each for a figure, a view, a cause and a risk, if put in sentences.

    Args:
        text: The reasons given.
        side: The side of a position that they open: yes, no, long or short. Reasons that point
            the other way keep a quarter of their score.
    """
    if not (words := _words(text)):
        return 0.0
    has_figure = any(word[0].isdigit() for word in words)
    points = has_figure + sum(not kind.isdisjoint(words) for kind in (_VIEWS, _CAUSES, _RISKS))
    direction = {"yes": 1, "long": 1, "no": -1, "short": -1}.get(side or "", 0)
    agreement = _CONTRADICTION_FACTOR if direction * _outlook(words) < 0 else 1.0
    return points / 4 * _prose(words) * agreement


def _prose(words: list[str]) -> float:
    """1 for sentences, and less for a fragment, a list of keywords or a repeated phrase."""
    grammar = sum(word in _GRAMMAR for word in words) / len(words)
    keywords = sum(word in _VIEWS or word in _CAUSES or word in _RISKS for word in words)
    variety = len({*pairwise(words)}) / len(words)
    return (
        min(1, len({*words}) / _ENOUGH_WORDS)
        * min(1, len(_GRAMMAR.intersection(words)) / _ENOUGH_GRAMMAR_WORDS)
        * min(1, grammar / _LEAST_GRAMMAR)
        * min(1, (1 - keywords / len(words)) / (1 - _MOST_KEYWORDS)) ** 2
        * min(1, variety / _LEAST_VARIETY)
    )


def _outlook(words: list[str]) -> int:
    """Above 0 if the words mostly expect prices to go up, and below 0 if down."""
    return sum(
        (1 if word in _UP else -1) * (1 if _NEGATIONS.isdisjoint(words[max(0, i - 3) : i]) else -1)
        for i, word in enumerate(words)
        if word in _UP or word in _DOWN
    )


def score_answer(reply: str, archetype: Archetype | None = None) -> Outcome:
    """Half for a valid action, and half for format, reasoning and length.

    No invalid reply beats a valid one. The archetype weighs format against reasoning.
    """
    parsed = parse_reply(reply)
    parts = {
        "action": float(parsed.fault is None),
        "format": format_score(parsed),
        "reasoning": reasoning_score(parsed.reasoning, opened_side(parsed)),
        "length": _length_score(reply, parsed),
    }
    weights = (archetype or load_archetypes()["default"]).weights
    both = weights["format"] + weights["reasoning"]
    share = weights["format"] / both if both else 0.5
    wording = share * parts["format"] + (1 - share) * parts["reasoning"]
    style = (1 - _LENGTH_WEIGHT) * wording + _LENGTH_WEIGHT * parts["length"]
    shown = {
        "action": 1 / 2,
        "format": (1 - _LENGTH_WEIGHT) * share / 2,
        "reasoning": (1 - _LENGTH_WEIGHT) * (1 - share) / 2,
        "length": _LENGTH_WEIGHT / 2,
    }
    return Outcome((parts["action"] + style) / 2, parts, valid=parsed.fault is None, weights=shown)


def action_reward(messages: list[Message], reply: str, row: dict[str, Any]) -> float:
    """1 for a known action with all the fields that it needs."""
    return score_answer(reply).parts["action"]


def format_reward(
    messages: list[Message], reply: str, row: dict[str, Any], reasoning: str = ""
) -> float:
    """A quarter each for a known dialect, a valid action, given reasons and no stray text."""
    return score_answer(with_reasoning(reasoning, reply)).parts["format"]


def reasoning_reward(
    messages: list[Message], reply: str, row: dict[str, Any], reasoning: str = ""
) -> float:
    """The `reasoning_score` of the think block, or else of the reasons beside the action."""
    return score_answer(with_reasoning(reasoning, reply)).parts["reasoning"]


def length_reward(
    messages: list[Message], reply: str, row: dict[str, Any], reasoning: str = ""
) -> float:
    """1 for 100 characters of reasons or more, in at most 1,200 characters a decision."""
    return score_answer(with_reasoning(reasoning, reply)).parts["length"]


def format_score(parsed: ParsedReply) -> float:
    return (parsed.readable + (parsed.fault is None) + bool(parsed.reasoning) + parsed.tidy) / 4


def opened_side(parsed: ParsedReply) -> str | None:
    """The side of the position that a reply opens, unless it makes several decisions."""
    match parsed.decisions:
        case [decision] if decision.action != "sell":
            return decision.side
    return None


def _length_score(reply: str, parsed: ParsedReply) -> float:
    """Only the reasoning has a minimum length, or a trade's longer JSON would beat waiting."""
    room = _LONGEST_REPLY * max(1, len(parsed.decisions))
    return min(1, len(parsed.reasoning) / _ENOUGH_REASONING_CHARS) * room / max(room, len(reply))
