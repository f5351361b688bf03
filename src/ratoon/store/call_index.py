"""Keeping the index by which captured calls are listed and searched.

Words are split here and stored as hashes. So both databases match the same words in any script,
no text is read as a query's syntax, and a deleted call leaves no words in the index's old pages.
"""

import hashlib
import random
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cache, lru_cache
from itertools import islice, pairwise
from typing import Any

import sqlalchemy as sql
from sqlalchemy.dialects import postgresql, sqlite

from ratoon.core.errors import DataError
from ratoon.formats.json_text import parse_json
from ratoon.store.tables import call_index, call_words, calls, episodes

MOST_WORDS = 20_000
"""The different words that are kept of a call: its answer's, and then its latest messages'."""

DISPUTED = 2.0
"""The doubt about a call on which an audit disagreed. Any other's is 1 less its confidence."""

_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17d3\u3005\u3040-\u30fa\u30fc-\u30ff\u3400-\u9fff"
    "\uac00-\ud7a3\U00020000-\U0003ffff"
)
"""Thai, Lao, Burmese, Khmer, Japanese, Chinese and Korean, where spaces do not part all words."""
_ACCENT = re.compile("[\u0300-\u036f](?<=[a-z\u00df-\u02af\u0370-\u052f].)[\u0300-\u036f]*")
"""On a Latin, Greek or Cyrillic letter. In other scripts, a mark makes another word."""
_NOT_SAID = {"role", "type", "id", "tool_call_id", "image_url", "input_audio", "file"}
_EPOCH, _MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
_BATCH = 1000


def number_at(time: datetime) -> int:
    """A call's number is its time in microseconds, so one key gives both its order and its age."""
    return (time.astimezone(UTC) - _EPOCH) // _MICROSECOND


def time_of(number: int) -> datetime:
    return _EPOCH + number * _MICROSECOND


def terms_of(text: str) -> list[str]:
    """The hashes of a text's different words, whatever their case and accents.

    In an unspaced script, each character and each pair of neighbours counts as a word.
    """
    plain = _ACCENT.sub("", unicodedata.normalize("NFKD", text).casefold())
    words: dict[str, None] = {}
    for run, word in _word_pattern().findall(unicodedata.normalize("NFC", plain)):
        if word:
            words[word] = None
        else:
            words |= dict.fromkeys([*run, *map("".join, pairwise(run))])
    return [*map(_hashed, islice(words, MOST_WORDS))]


@cache
def _word_pattern() -> re.Pattern[str]:
    """Matches an unspaced run or a word. Python's own words would end at a vowel sign."""
    signs = map(chr, [*range(0x300, 0xFE00), *range(0x11000, 0x12000)])
    marks = "".join(sign for sign in signs if unicodedata.category(sign) in ("Mn", "Mc"))
    letters = f"[^\\W_{_UNSPACED}]"
    return re.compile(f"([{_UNSPACED}]+)|({letters}+(?:(?![ -~])[{marks}]+{letters}*)*)")


def user_term(user: str) -> str:
    """A user is indexed as one more word, which no text can spell."""
    return _hashed(f"user {user}")


@lru_cache(2**16)
def _hashed(word: str) -> str:
    return hashlib.blake2b(word.encode(errors="surrogatepass"), digest_size=5).hexdigest()


def logged_call(record: str) -> dict[str, Any]:
    """The call in a row of ``calls``, or nothing if the record is damaged."""
    with suppress(DataError, LookupError, TypeError, ValueError):
        return dict(parse_json(record, mend=True)["llmCalls"][0])
    return {}


def entry_of(
    key: str, time: datetime, call: Mapping[str, Any], name: str, user: str | None
) -> dict[str, Any]:
    """What the index holds of a logged call, which was captured under ``name``."""
    note = call.get("ratoon") or {}
    return {
        "number": number_at(time),
        "id": key,
        "kind": note.get("kind") or name,
        "version": call.get("modelVersion") or 0,
        "reward": None,
        "doubt": DISPUTED if note.get("agrees") is False else 1 - note.get("confidence", 1.0),
        "is_tested": False,
        "words": _words(call, user),
    }


def reword(
    connection: sql.Connection,
    number: int,
    call: Mapping[str, Any],
    user: str | None,
    right: Mapping[str, Any] | None,
) -> None:
    """Index a call's words again, with those of its right answer if it has one."""
    update = call_words.update().where(call_words.c.rowid == number)
    connection.execute(update, {"words": _words(call, user, right)})


def _words(call: Mapping[str, Any], user: str | None, right: object = None) -> str:
    said = [call.get(part) for part in ("response", "toolCalls", "reasoning")]
    terms = terms_of(" ".join(_texts([right, *said, *reversed(call.get("messages") or ())])))
    return " ".join([*terms, user_term(user)] if user else terms)


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            if name == "arguments" and isinstance(inner, str):
                with suppress(DataError):  # whose escapes would hide words
                    inner = parse_json(inner, mend=True)
            yield from () if name in _NOT_SAID else _texts(inner)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _texts(inner)
    elif value is not None:
        yield str(value)


def add(connection: sql.Connection, entry: Mapping[str, Any]) -> None:
    """Index a new call. One whose microsecond is taken moves on by less than a millisecond."""
    dialect = sqlite if connection.dialect.name == "sqlite" else postgresql
    insert = dialect.insert(call_index).on_conflict_do_nothing(index_elements=["number"])
    row = dict(entry)
    words = row.pop("words")
    while connection.scalar(insert.returning(call_index.c.number), row) is None:
        row["number"] += random.randrange(1, 1000)
    connection.execute(call_words.insert(), {"rowid": row["number"], "words": words})


def add_many(connection: sql.Connection, entries: Iterable[Mapping[str, Any]]) -> None:
    """Index calls whose numbers are known to be free."""
    rows = sorted(map(dict, entries), key=lambda row: row["number"])  # as FTS5 writes fastest
    words = [{"rowid": row["number"], "words": row.pop("words")} for row in rows]
    connection.execute(call_index.insert(), rows)
    connection.execute(call_words.insert(), words)


def index_all(connection: sql.Connection) -> None:
    """Fill an empty index with the calls that an earlier release captured."""
    e, taken = episodes.c, set[int]()
    joined = calls.join(episodes, e.id == calls.c.trajectory_id)
    in_order = sql.select(calls.c.id).select_from(joined).order_by(e.start, calls.c.step)
    ids = connection.scalars(in_order).all()
    query = sql.select(calls.c.id, calls.c.record, e.name, e.user_id, e.start, e.reward)
    for start in range(0, len(ids), _BATCH):
        page = query.select_from(joined).where(calls.c.id.in_(ids[start : start + _BATCH]))
        entries = []
        for row in connection.execute(page).all():
            time = row.start
            with suppress(DataError, LookupError, TypeError, ValueError):
                time = datetime.fromisoformat(parse_json(row.record)["timestamp"])
            entry = entry_of(row.id, time, logged_call(row.record), row.name, row.user_id)
            while entry["number"] in taken:
                entry["number"] += random.randrange(1, 1000)
            taken.add(entry["number"])
            entries.append(entry | {"reward": row.reward})
        add_many(connection, entries)


def of_trajectories(ids: Collection[str]) -> sql.Select[Any]:
    """The ids of these trajectories' calls."""
    return sql.select(calls.c.id).where(calls.c.trajectory_id.in_(ids))


def remove(connection: sql.Connection, trajectories: Collection[str]) -> None:
    """Take the calls of some trajectories out of the index, before they are deleted."""
    theirs = call_index.c.id.in_(of_trajectories(trajectories))
    numbers = sql.select(call_index.c.number).where(theirs)
    connection.execute(call_words.delete().where(call_words.c.rowid.in_(numbers)))
    connection.execute(call_index.delete().where(theirs))
