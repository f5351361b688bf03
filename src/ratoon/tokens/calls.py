"""A family's syntax of tool calls, learned from how its chat template writes a few samples.

A call has parts, such as a name, keys and values, with fixed texts between them: its joints.
``<function=NAME><parameter=KEY>VALUE</parameter></function>`` has four, and so has
``[NAME(KEY=VALUE)]``. Reading follows the joints from part to part, whatever space is in them.
"""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from ratoon.core.episodes import Tool, ToolCall
from ratoon.tokens.values import QUOTES, read_bare, read_literal

TAG = re.compile(r"<[^<>]+>|\[/?[A-Z_]+\]")

NAME, ANY = "RatoonName", "RatoonAny"
"""`ANY` stands in a joint for a word that varies, such as a name that is written twice."""
_NUMBER = 7654321
_ARGUMENTS = (("RatoonKey1", _NUMBER), ("RatoonKey2", "RatoonString"))

SAMPLES = tuple(
    tuple(ToolCall(f"{NAME}{at}", dict(_ARGUMENTS[:size])) for at, size in enumerate(sizes))
    for sizes in ([2], [0], [1, 0, 1])
)
"""The calls of three replies, which between them show every joint."""

_JSON_ARGUMENTS = re.compile(rf'\{{(\s*"RatoonKey\d":\s*({_NUMBER}|"RatoonString"),?)*\s*\}}')
_JSON_CALL = re.compile(
    rf'\{{(?=[^{{}}]*"name":\s*"{NAME})[^{{}}]*"(arguments|parameters)":\s*RatoonArguments[^{{}}]*\}}'
)
_PART = re.compile(r"Ratoon(Call|Name|Arguments|Key|Value|String)\d?")
_WORD = r"[\w./-]+"
_WORDS = {"name": re.compile(rf"\s*({_WORD})"), "key": re.compile(r"""([^][<>"'=:,(){}\n]+)""")}
_ATOM = re.compile(rf'{ANY}|<[^<>\s"]+>|\[/?[A-Z_]+\]|\w+|\S')
_SPACE = re.compile(r"\s*")


def pattern_of(text: str, unfinished: bool = False) -> str:
    """Matches a text with any space between its words and tags, or else as much as there is."""
    form = r"(?:{}|\Z)" if unfinished else "{}"
    return r"\s*".join(
        form.format(rf"(?<![\w./-]){_WORD}")
        if atom == ANY
        else "".join(form.format(re.escape(letter)) for letter in atom)
        for atom in _ATOM.findall(text)
    )


class CallSyntax:
    """How one family writes its calls.

    Args:
        examples: The text of each of the `SAMPLES` that the template can write, in their order,
            and then any other ways in which the model writes the first.

    Attributes:
        joints: The texts that lead from one part to another, the template's own first. The parts
            are ``start`` and ``end``, a ``call`` or its ``arguments`` as a JSON object, a ``name``,
            a ``key``, a ``value``, and a ``string`` without quotes.
        arguments_key: The key of the arguments in a ``call``.
        quote: What the strings among the values are put in, if anything.
        is_bare: Whether nothing marks a call as one.
        signals: The texts by which a call is known, well-formed or not.
    """

    def __init__(self, examples: Sequence[str]) -> None:
        self.arguments_key = "arguments"
        self.quote = next((q for q in QUOTES if f"{q}RatoonString{q}" in examples[0]), "")
        self.joints: dict[tuple[str, str], list[str]] = defaultdict(list)
        is_json = bool(_JSON_ARGUMENTS.search(examples[0]))
        for example in examples:
            pieces = _PART.split(self._marked(example, is_json))
            parts = ["start", *map(str.lower, pieces[1::2]), "end"]
            for (before, after), joint in zip(pairwise(parts), pieces[::2], strict=True):
                known = self.joints["value" if before == "string" else before, after]
                known += [] if joint in known else [joint]
        self.joints = dict(self.joints)

        self._ways: dict[str, list[tuple[str, str, re.Pattern[str]]]] = defaultdict(list)
        ways = [(*parts, joint) for parts, joints in self.joints.items() for joint in joints]
        for before, after, joint in sorted(ways, key=lambda way: (way[1] != "end", -len(way[2]))):
            pattern = rf"\s*{pattern_of(joint)}" if joint.strip() else ""
            self._ways[before].append((after, joint, re.compile(pattern)))
        self._value_end = re.compile("|".join(pattern_of(way[1]) for way in self._ways["value"]))

        starts = [joint for before, _, joint in ways if before == "start"]
        self.is_bare = not starts[0].strip()
        self.signals = [
            start[: tag.end()] if (tag := TAG.search(start)) else start
            for start in filter(str.strip, starts)
        ] + ['{"name"', '{"type":"function"'] * self.is_bare

    def read(self, text: str, at: int, tools: Sequence[Tool]) -> tuple[list[ToolCall], int]:
        """The calls that begin here, and where they end. If any is malformed there are none."""
        calls: list[ToolCall] = []
        part, key, end = "start", "", at
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            while part != "end":
                part, value, end = self._next(part, text, end)
                match part, value:
                    case "call", {"name": str(name)}:
                        arguments = value["arguments" if "arguments" in value else "parameters"]
                        calls.append(ToolCall(name, {**arguments}))
                    case "name", _:
                        calls.append(ToolCall(value, {}))
                    case "arguments", dict():
                        calls[-1].arguments.update(value)
                    case "key", _ if value not in calls[-1].arguments:
                        key = value
                    case "value" | "string", _:
                        calls[-1].arguments[key] = self._typed(part, value, key, calls[-1], tools)
                    case _ if part != "end":
                        raise ValueError(part)
            # Neither a client nor a later prompt could take NaN or half a surrogate pair.
            json.dumps([*map(vars, calls)], ensure_ascii=False, allow_nan=False).encode()
            return calls, end
        return [], at

    def _marked(self, example: str, is_json: bool) -> str:
        """An example with a mark in place of each part."""
        text = re.sub(rf"({NAME}\d)(?=.*\1)", ANY, example, flags=re.DOTALL)
        if is_json:
            text = _JSON_ARGUMENTS.sub("RatoonArguments", text)
            if ANY not in text and (call := _JSON_CALL.search(text)):
                self.arguments_key, text = call[1], _JSON_CALL.sub("RatoonCall", text)
        if self.quote:
            text = text.replace(f"{self.quote}RatoonString{self.quote}", "RatoonValue")
        return re.sub(r"call\d{5}", ANY, text.replace(str(_NUMBER), "RatoonValue"))

    def _next(self, part: str, text: str, at: int) -> tuple[str, Any, int]:
        for following, joint, pattern in self._ways["value" if part == "string" else part]:
            if found := pattern.match(text, at):
                with suppress(ValueError):
                    return following, *self._part(following, joint, text, found.end())
        raise ValueError(part)

    def _part(self, part: str, joint: str, text: str, at: int) -> tuple[Any, int]:
        if part == "end":
            return None, at
        if part in ("call", "arguments"):
            return json.JSONDecoder().raw_decode(text, after_space(text, at))
        if part in _WORDS:
            if not ((word := _WORDS[part].match(text, at)) and word[1].strip()):
                raise ValueError(part)
            return word[1].strip(), word.end()
        if self.quote:
            return read_literal(text, at)
        if not (end := self._value_end.search(text, at)):
            raise ValueError(part)
        value, onward = text[at : end.start()], self.joints["value", "key"][0]
        if "<" in onward and onward[onward.rindex("<") :].strip() in value:
            raise ValueError("the value was never closed, and has run into the next")
        value = value.removeprefix(joint[len(joint.rstrip()) :])
        return value.removesuffix(onward[: after_space(onward, 0)]), end.start()

    def _typed(self, part: str, value: Any, key: str, call: ToolCall, tools: Sequence[Tool]) -> Any:
        if self.quote:
            return value
        if self.joints["key", "string"] != self.joints["key", "value"]:  # the joint says which
            return value if part == "string" else read_bare(value, {}, {})
        for tool in tools:
            match tool.get("function", tool):
                case {"name": call.name, "parameters": {"properties": Mapping() as known} as root}:
                    return read_bare(value, known.get(key), root)
        return read_bare(value, {}, {})


def after_space(text: str, at: int) -> int:
    """The first place from here on that is not white space."""
    found = _SPACE.match(text, at)
    return found.end() if found else at
