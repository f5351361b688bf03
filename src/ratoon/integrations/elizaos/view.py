"""The short view of a chat that the gate reads, whichever prompt the chat came in.

A small model is poor at matching names, and pays for every token. So the view does the matching:
the agent is always Bot, the author of the last line is Ann, and everybody else is Tom. It keeps
the agent's latest line and the last two, and notes whom the author calls or has been talking with.
"""

import re
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, get_args

Action = Literal["RESPOND", "IGNORE", "STOP"]
Channel = Literal["direct", "group", "voice"]
Line = tuple[str, str]
"""A speaker and a text."""

ACTIONS: tuple[Action, ...] = get_args(Action)
AGENT, AUTHOR, OTHER = "Bot", "Ann", "Tom"
LINES_READ = 12

_EARLIER_CHARS, _AGENT_CHARS, _LAST_CHARS = 30, 60, 160
_TITLES = {"the", "its", "mrs", "miss", "sir", "aunt", "uncle", "captain", "professor", "doctor"}
# Chinese, Japanese and Korean put no space beside a name, so their letters do not continue one.
_LETTER = re.compile(r"[^\W\u2e80-\uffff]")
_ROLE = re.compile(rf"\b({AGENT}|{AUTHOR}|{OTHER})\b")
_CALLED = re.compile(
    rf"^({AGENT}|{OTHER}) ?[,:>;-]|^@({AGENT}|{OTHER})\b[,:]?|(?:, @?| @)({AGENT}|{OTHER})(?=\W*$)"
)


class Room(NamedTuple):
    """What the gate decides on. The last of the lines is the message that was received."""

    agent: str
    channel: Channel
    lines: Sequence[Line]


def view(room: Room) -> str:
    """The room in about 40 tokens."""
    lines = room.lines[-LINES_READ:]
    roles = {speaker: OTHER for speaker, _ in lines} | {lines[-1][0]: AUTHOR, room.agent: AGENT}
    rename = _renamer(roles)
    *earlier, (_, last) = [(roles[speaker], rename(text)) for speaker, text in lines]
    latest_of = {speaker: index for index, (speaker, _) in enumerate(earlier)}
    kept = {latest_of.get(AGENT), len(earlier) - 1}
    shown: list[str] = [room.channel]
    for index, (speaker, text) in enumerate(earlier):
        if index in kept:
            most = _AGENT_CHARS if speaker == AGENT else _EARLIER_CHARS
            shown.append(f"{speaker}: {_shortened(text, most)}")
    notes = [f"with {role}" for role in (AGENT, OTHER) if _talk(earlier, role)]
    if [speaker for speaker, _ in earlier if speaker != AUTHOR][-1:] == [AGENT]:
        notes.append(f"after {AGENT}")
    if len(notes) == 3:  # an exchange with the agent that is going on outweighs any other
        notes.remove(f"with {OTHER}")
    author = f"{AUTHOR} ({', '.join(notes)})" if notes else AUTHOR
    if called := _CALLED.search(last):  # which settles whom it is for, whatever came before
        author = f"{AUTHOR} to {called[1] or called[2] or called[3]}"
        last = _CALLED.sub("", last, count=1).strip()
    return "\n".join([*shown, f"{author}: {_shortened(last, _LAST_CHARS)}"])


def _talk(lines: Sequence[Line], role: str) -> bool:
    """Whether the author has named someone in this role, or has been named by them."""
    return any(
        {speaker, named} == {AUTHOR, role}
        for speaker, text in lines
        for named in _ROLE.findall(text)
    )


def _renamer(roles: dict[str, str]) -> Callable[[str], str]:
    """Replaces each speaker's name in a text, in any letter case, and any other @handle."""
    whole = {name.casefold(): role for name, role in roles.items() if name.strip()}
    short = {part: role for name, role in roles.items() for part in _short_names(name)}
    patterns = [
        *(
            f"(?i:{re.escape(name)})"
            for name in sorted(roles, key=len, reverse=True)
            if name.strip()
        ),
        *map(re.escape, short),
        r"(?<=@)\w+",
    ]
    names = re.compile(f"@?({'|'.join(patterns)})")

    def role_of(found: re.Match[str]) -> str:
        text, start, end = found.string, found.start(), found.end()
        if (start and _LETTER.match(text, start - 1)) or _LETTER.match(text, end):
            return found[0]  # a part of a longer word
        role = whole.get(found[1].casefold()) or short.get(found[1], OTHER)
        return "@" * found[0].startswith("@") + role

    return lambda text: names.sub(role_of, " ".join(text.split()))


def _short_names(name: str) -> list[str]:
    """What people call "Dr. Byte" or "marta_k".

    One of several words may be a common one, as in "Code Helper", so it must be spelled as it is.
    """
    parts = [part for part in re.findall(r"[^\W\d_]{3,}", name) if part.lower() not in _TITLES]
    return [*parts, parts[0].lower()] if len(parts) == 1 else parts[:1]


def _shortened(text: str, most: int) -> str:
    """A long text keeps its beginning and its end, and any of our names between them."""
    if len(text) <= most:
        return text
    head = text[: 2 * most // 3].rsplit(" ", 1)[0]
    tail = text[-(most // 3) :].split(" ", 1)[-1]
    between = dict.fromkeys(_ROLE.findall(text[len(head) : len(text) - len(tail)]))
    return " ".join([head, *between, "...", tail])
