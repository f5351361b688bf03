"""What people said of captured answers: that one is good or bad, or what is right."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, Literal

import sqlalchemy as sql

from ratoon.core.episodes import Chat, Message
from ratoon.core.errors import DataError
from ratoon.core.seeds import fingerprint
from ratoon.formats.log_episodes import logged_prompt, logged_tool_call, logged_tools
from ratoon.store.call_index import reword
from ratoon.store.calls import Calls, Captured
from ratoon.store.database import NotFoundError
from ratoon.store.records import KIND_INFIX
from ratoon.store.schema import Tables
from ratoon.store.tables import call_index, calls, corrections, episodes

Verdict = Literal["good", "bad", "corrected"]


@dataclass(frozen=True)
class Correction:
    """The latest word on a call's answer."""

    call: Captured
    time: datetime
    verdict: Verdict
    is_test: bool
    """It is kept to test versions on, and is never trained on."""
    answer: Message
    """The answer that the verdict is about: the call's own, or the one that was written."""

    @property
    def key(self) -> str:
        """By which a round records, as ``follows``, whether its version follows it."""
        return fingerprint([self.call.id, self.time.isoformat()])

    @cached_property
    def chat(self) -> Chat:
        """The call's prompt and `answer`, as training takes them."""
        return chat_of(self.call, self.answer)

    def row(self) -> dict[str, Any]:
        """As a row of chats, whose ``score`` keeps a bad answer from being imitated."""
        return {
            "messages": self.chat.messages,
            "tools": self.chat.tools or None,
            "score": float(self.verdict != "bad"),
            "verdict": self.verdict,
            "original": [answer_of(self.call)] if self.verdict == "corrected" else None,
            "call_id": self.call.id,
            "kind": self.call.kind,
            "time": self.time.isoformat(),
        }


def resolve(
    by_prompt: Iterable[tuple[str, Correction]],
) -> tuple[dict[str, Correction], dict[str, Correction]]:
    """The correction to learn for each prompt, and the one to test on. No prompt has both.

    They come oldest first. The latest counts, but a bad mark does not displace another answer.
    """
    taught: dict[str, Correction] = {}
    tests: dict[str, Correction] = {}
    for prompt, one in by_prompt:
        part = tests if one.is_test else taught
        last = part.get(prompt, one)
        if one.verdict != "bad" or last.verdict == "bad" or last.answer == one.answer:
            part[prompt] = one
    return {prompt: one for prompt, one in taught.items() if prompt not in tests}, tests


def exported(some: Sequence[Correction], *, tests: bool) -> list[dict[str, Any]]:
    """The rows of those to train on, or of the tests and all that share a prompt with one."""
    prompts = [fingerprint([one.chat.messages[:-1], one.chat.tools]) for one in some]
    tested = {prompt for prompt, one in zip(prompts, some, strict=True) if one.is_test}
    return [one.row() for key, one in zip(prompts, some, strict=True) if (key in tested) == tests]


def digest(some: Iterable[Correction]) -> str | None:
    """Changes when one of them is made, changed or undone."""
    said = sorted([one.call.id, one.time.isoformat(), one.is_test] for one in some)
    return fingerprint(said) if said else None


def answer_of(call: Captured) -> Message:
    """The answer that a call got."""
    return _message(call.logged.get("response") or "", call.logged.get("toolCalls") or ())


def chat_of(call: Captured, answer: Message) -> Chat:
    prompt = logged_prompt(None, None, call.logged.get("messages"))
    return Chat((*prompt, answer), logged_tools(call.logged.get("tools")))


def _message(text: str, tool_calls: Sequence[Mapping[str, Any]]) -> Message:
    used = [
        {"type": "function", "function": logged_tool_call(one)["function"]} for one in tool_calls
    ]
    return {"role": "assistant", "content": text} | ({"tool_calls": used} if used else {})


class Corrections:
    """A call's corrections form a stack. The top one counts, and undoing uncovers the next."""

    def __init__(self, tables: Tables) -> None:
        self._tables, self._calls = tables, Calls(tables)

    def add(
        self,
        call: str,
        verdict: Verdict,
        text: str = "",
        tool_calls: Sequence[Mapping[str, Any]] = (),
        *,
        is_test: bool = False,
    ) -> None:
        """Judge a call's answer or, with the verdict ``corrected``, give the right one.

        Raises:
            NotFoundError: There is no such call.
            DataError: The answer is empty, or calls a tool that the call did not offer.
        """
        found = self._calls.get(call)
        answer = own = answer_of(found)
        if verdict == "corrected":
            answer = _message(text, tool_calls)
            verdict = "good" if answer == own else verdict
        elif text or tool_calls:
            raise DataError(f"A verdict of {verdict} takes no answer.")
        _check(found, verdict, answer)
        c = corrections.c

        def write(connection: sql.Connection) -> None:
            # The lock keeps the call from being forgotten, and its correction from outliving it.
            entry = sql.select(call_index.c.is_tested).where(call_index.c.id == call)
            if (is_tested := connection.scalar(entry.with_for_update())) is None:
                raise NotFoundError("The call has just been forgotten.")
            last = connection.scalar(sql.select(sql.func.max(c.number)).where(c.call_id == call))
            row = {"call_id": call, "number": (last or 0) + 1, "time": datetime.now(UTC)}
            said = {"verdict": verdict, "is_test": is_test or is_tested, "answer": answer}
            connection.execute(corrections.insert(), row | said)
            _index(connection, found)

        self._tables.write(call, write)

    def undo(self, call: str) -> None:
        """Delete a call's latest correction, or raise `NotFoundError` if it has none."""
        c, found = corrections.c, self._calls.get(call)

        def write(connection: sql.Connection) -> None:
            last = connection.scalar(sql.select(sql.func.max(c.number)).where(c.call_id == call))
            if last is None:
                raise NotFoundError("The call has no correction to undo.")
            connection.execute(corrections.delete().where(c.call_id == call, c.number == last))
            _index(connection, found)

        self._tables.write(call, write)

    def stamp(self) -> tuple[object, ...]:
        """Changes when any is made or undone. It reads no call, so a server can ask each time."""
        figures: list[Any] = [sql.func.count(), sql.func.max(corrections.c.time)]
        return tuple(self._tables.rows(sql.select(*figures)))

    def of_calls(self, ids: Collection[str]) -> dict[str, Correction]:
        """By the id of each of these calls that has one."""
        found = self._read(corrections.select().where(corrections.c.call_id.in_(ids)))
        return {one.call.id: one for one in found}

    def current(self, name: str | None = None, *, with_kinds: bool = False) -> list[Correction]:
        """All, or those of the calls captured under a name. The oldest come first."""
        query, own = corrections.select(), episodes.c.name
        if name is not None:
            of_kinds = own.startswith(name + KIND_INFIX, autoescape=True)
            query = query.join(calls, calls.c.id == corrections.c.call_id)
            query = query.join(episodes, episodes.c.id == calls.c.trajectory_id)
            query = query.where((own == name) | of_kinds if with_kinds else own == name)
        return self._read(query)

    def _read(self, query: sql.Select[Any]) -> list[Correction]:
        rows = self._tables.rows(query.order_by(corrections.c.number))
        latest = {row.call_id: row for row in rows}
        found = [
            Correction(call, row.time, row.verdict, row.is_test or call.is_tested, row.answer)
            for call in self._calls.read(latest)
            for row in [latest[call.id]]
        ]
        return sorted(found, key=lambda one: one.time)


def _index(connection: sql.Connection, call: Captured) -> None:
    """Let a search find the call by the words of the correction that counts."""
    c = corrections.c
    latest = sql.select(c.answer).where(c.call_id == call.id).order_by(c.number.desc()).limit(1)
    reword(connection, call.number, call.logged, call.user_id, connection.scalar(latest))


def _check(call: Captured, verdict: Verdict, answer: Message) -> None:
    if not call.logged:
        raise DataError("The call's record is damaged, so nothing can be learned from it.")
    if verdict == "bad":
        return
    if not (answer["content"].strip() or "tool_calls" in answer):
        raise DataError("The answer is empty. Write the right one.")
    if verdict == "good" and call.logged.get("finishReason") == "length":
        raise DataError("The answer was cut off, so it is no example. Write the whole of it.")
    offered = {tool["function"]["name"] for tool in logged_tools(call.logged.get("tools"))}
    for used in answer.get("tool_calls", ()) if verdict == "corrected" else ():
        if (name := used["function"]["name"]) not in offered:
            raise DataError(f"The call offered no tool {name!r:.100}.")
