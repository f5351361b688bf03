"""Reading the room from a runtime's should-respond prompt.

The runtimes put people's words into the prompt as they are, so a message can imitate a heading or
another message. Whatever could be read in two ways is not read at all.
"""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from ratoon.core.episodes import Message
from ratoon.integrations.elizaos.view import LINES_READ, Line, Room

_TASK = re.compile(
    r"Decide (?:on behalf of (.{1,200}?) whether \w+|whether (.{1,200}?)) should respond\b"
)
_HEADINGS = (
    "People in the Room",
    "Conversation Messages",
    "Received Message",
    "Focus your response",
)
_PERSON = re.compile(r'^"(.{1,200}?)"(?: aka .*)?\nID: ([\w-]{36})$', re.MULTILINE)
_STAMP = re.compile(r"^\d\d:\d\d \([^()\n]{1,40}\) \[([\w-]{36})\] ", re.MULTILINE)
_LINE_END = re.compile(r"[^\S\n]{0,200}$", re.MULTILINE)
_SENDER = re.compile(r"\*\*(.{1,200})\*\*")


class Prompt(NamedTuple):
    """A prompt's room, and its text before the first and after the last of the room's headings."""

    room: Room
    before: str
    after: str


def read_room(messages: Sequence[Message]) -> Room | None:
    """The room of a should-respond prompt, or ``None`` for any other and for an unclear one."""
    prompt = read_prompt(messages)
    return prompt.room if prompt else None


def read_prompt(messages: Sequence[Message]) -> Prompt | None:
    asked = [message for message in messages if message["role"] not in ("system", "developer")]
    if [message["role"] for message in asked] != ["user"]:
        return None
    text = asked[0]["content"]
    task = _TASK.search(text.lstrip()[:600].partition("\n")[0])
    if not (task and (sections := _sections(text))):
        return None
    agent = task[1] or task[2]
    before, people, conversation, received, after = sections
    if not (sender := _SENDER.search(after.partition("\n")[0][:600])):
        return None
    # A message without text has no headings of its own, so these may be an earlier message's.
    if _STAMP.search(after) or "\n (Attachments: " in after:
        return None
    received = received.rstrip()
    if not received.startswith(opening := f"{sender[1]}: "):
        return None
    earlier = _earlier_lines(conversation, received, sender[1], agent, _PERSON.findall(people))
    if earlier is None:
        return None
    lines = [*earlier, (sender[1], received.removeprefix(opening).strip())]
    # No prompt names its channel. The runtimes answer direct messages without asking the gate.
    return Prompt(Room(agent, "group", lines), before, after)


def _sections(text: str) -> list[str] | None:
    """The text cut at the headings, if each occurs once and in its place."""
    parts = re.split(rf"^# ({'|'.join(_HEADINGS)})$\n?", text, flags=re.MULTILINE)
    return parts[::2] if tuple(parts[1::2]) == _HEADINGS else None


def _earlier_lines(
    conversation: str, received: str, sender: str, agent: str, people: Sequence[tuple[str, str]]
) -> list[Line] | None:
    """The lines before the received one, if each is from somebody who is in the room."""
    stamps = list(_STAMP.finditer(conversation))
    # A message's own text is shorter than the message, so it cannot pass for the whole of it.
    own = next((s for s in reversed(stamps) if _is_at(conversation, s.end(), received)), None)
    names = {key: name for name, key in people}
    if own is None or agent not in names.values() or len(names) < len(people):
        return None
    # The list of people is cached, and may lack somebody who has just come in.
    if names.setdefault(own[1], sender) != sender or sender == agent:
        return None
    entries = [
        (stamp[1], entry)
        for stamp, following in pairwise(stamps[: stamps.index(own) + 1])
        # Each time that the agent keeps quiet, it leaves an entry with no text.
        if not (entry := conversation[stamp.end() : following.start()]).startswith(
            f"({agent}'s actions: "
        )
    ][1 - LINES_READ :]
    speakers = {own[1], *dict(entries), *(key for key, name in names.items() if name == agent)}
    if not speakers <= names.keys() or len({names[key] for key in speakers}) < len(speakers):
        return None
    if not all(entry.startswith(f"{names[key]}: ") for key, entry in entries):
        return None
    return [
        (names[key], _without_notes(entry.removeprefix(f"{names[key]}: "), names[key], agent))
        for key, entry in entries
    ]


def _is_at(conversation: str, start: int, message: str) -> bool:
    ends_line = _LINE_END.match(conversation, start + len(message))
    return ends_line is not None and conversation.startswith(message, start)


def _without_notes(text: str, *names: str) -> str:
    """A message without the thought, actions and attachments that the runtime lists under it."""
    whose = "|".join(map(re.escape, names))
    note = rf"\n ?\((?:(?:{whose})'s (?:internal thought|actions)|Attachments): "
    return re.split(note, text, maxsplit=1)[0].strip()
