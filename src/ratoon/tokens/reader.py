"""Reading a reply's text, reasoning and tool calls, whole or while it is being written."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ratoon.core.episodes import Tool, ToolCall
from ratoon.core.messages import END_THINK, THINK, tagged_calls
from ratoon.core.task import Reply
from ratoon.tokens.calls import SAMPLES, CallSyntax, after_space, pattern_of

_LONGEST_MARK = 200


@dataclass(frozen=True)
class Framing:
    """What a family writes around its reasoning and its text."""

    before: str = THINK
    after: str = END_THINK
    """Both go around the reasoning. If the first is empty, no reasoning is looked for."""
    fillers: tuple[str, ...] = ()
    """Headers and the like, which are no part of the text."""
    padded: bool = False
    """Whether the template puts space of its own around the text."""


TAGGED_CALLS = CallSyntax([tagged_calls([call.function for call in calls]) for calls in SAMPLES])


class Reader:
    """Reads one family's replies. By default they have ``<think>`` and ``<tool_call>`` blocks."""

    def __init__(self, framing: Framing, calls: CallSyntax | None = TAGGED_CALLS) -> None:
        self.framing, self.calls = framing, calls
        marks = {
            "reasoning": [framing.before] if framing.before else [],
            "filler": sorted(framing.fillers, key=len, reverse=True),
            "call": calls.signals if calls else [],
        }
        self._after = re.compile(rf"{pattern_of(framing.after)}|\Z")
        self._marks, self._unfinished = {}, {}
        for with_calls, kinds in ((False, ["reasoning", "filler"]), (True, [*marks])):
            self._marks[with_calls] = re.compile(
                "|".join(
                    f"(?P<{k}>{'|'.join(map(pattern_of, marks[k]))})" for k in kinds if marks[k]
                )
                or "(?!)"
            )
            texts = [framing.after, *(text for kind in kinds for text in marks[kind])]
            begun = "|".join(pattern_of(text, unfinished=True) for text in texts)
            self._unfinished[with_calls] = re.compile(rf"(?:{begun})\Z")

    def read(self, text: str, tools: Sequence[Tool] = (), whole: bool = True) -> Reply:
        """Read a reply. Calls are looked for only if there are tools, and never in the reasoning.

        If it is not ``whole``, the result has only the text and reasoning that no more of it can
        change.
        """
        if not whole:
            begun = self._unfinished[bool(tools)].search(text, max(len(text) - _LONGEST_MARK, 0))
            text = text[: begun.start() if begun else None]
        said, thoughts, at, broken = "", [], 0, []
        calls: list[ToolCall] = []
        while mark := self._marks[bool(tools)].search(text, at):
            said, at = said + text[at : mark.start()], mark.end()
            if mark.lastgroup == "reasoning" and (end := self._after.search(text, at)):
                thoughts.append(text[at : end.start()].strip())
                at = after_space(text, end.end())
            elif mark.lastgroup == "call" and self.calls:
                if not whole:
                    at = len(text)
                    break
                found, stop = self.calls.read(text, mark.start(), tools)
                # A call that nothing marks must be the whole reply, or it may be only an example.
                is_late = self.calls.is_bare and bool(said.strip() or calls)
                if is_late or not found:
                    said += mark[0]
                    broken += [mark[0]] if found or not is_late else []
                    continue
                calls, at = calls + found, stop
            if not said.strip():
                said, at = "", after_space(text, at)
        said += text[at:]
        if self.framing.padded:
            said = said.strip()
        elif calls or not (whole or (said.strip() and not tools)):
            said = said.rstrip()
        reasoning = "\n\n".join(filter(None, thoughts))
        malformed = broken.count(broken[0]) if broken else 0  # one call may hold several signals
        return Reply(said, tuple(calls), reasoning=reasoning, malformed_calls=malformed)
