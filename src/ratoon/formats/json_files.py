"""JSON records, one to a line or laid out freely, read with little more than one in memory."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn, TextIO, TypeVar

from ratoon.core.errors import DataError
from ratoon.formats.json_text import MAX_RECORD_CHARS, TOO_LONG, Snippet, describe_fault

_CHUNK = 1 << 16
_LONGEST_TOKEN = len("\\ud83d\\ude00")
_NOT_SEPARATOR = re.compile(r"[^\s,]")
_KEY = re.compile(r'("(?:[^"\\\n]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+")\s*:')
_DECODER = json.JSONDecoder()

T = TypeVar("T")

JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[\[\]{])')
_PEEK_CHARS = 4096
_SMALL_FILE_CHARS = 1 << 20


class Scanner:
    """A buffered cursor in a JSON file. Its methods raise ``DataError`` on malformed input."""

    def __init__(self, file: TextIO, path: Path, line: int = 1) -> None:
        self.path = path
        self.line = line
        self._file = file
        self._buffer = ""
        self._at = 0
        self._is_read = False

    @property
    def origin(self) -> str:
        return f"{self.path}:{self.line}"

    def ahead(self, size: int) -> str:
        """The next characters, without moving."""
        while len(self._buffer) - self._at < size and self._read_more():
            pass
        return self._buffer[self._at : self._at + size]

    def advance(self, size: int) -> None:
        """Move past characters that have been looked at."""
        self.line += self._buffer.count("\n", self._at, self._at + size)
        self._at += size

    def next_char(self) -> str:
        """Move past white space and commas, and give what follows, or "" at the end."""
        line = self.line
        while not (found := _NOT_SEPARATOR.search(self._buffer, self._at)):
            self.advance(len(self._buffer) - self._at)
            if not self._read_more():
                self.line = line
                return ""
        self.advance(found.start() - self._at)
        return found[0]

    def line_length(self) -> int | None:
        """The length of the rest of the line, or None if that is too long for a record."""
        while (end := self._buffer.find("\n", self._at)) < 0:
            if len(self._buffer) - self._at > MAX_RECORD_CHARS:
                return None
            if not self._read_more():
                return len(self._buffer) - self._at
        return end - self._at if end - self._at <= MAX_RECORD_CHARS else None

    def take_line(self) -> Snippet | None:
        """The rest of the line, or None, without moving, if it is too long."""
        if (size := self.line_length()) is None:
            return None
        self._at += size
        return Snippet(self._buffer[self._at - size : self._at], self.path, self.line)

    def skip_line(self) -> None:
        """Move to the end of the line, however long it is."""
        while self.take_line() is None:
            self._at += MAX_RECORD_CHARS

    def take_value(self) -> Snippet | None:
        """The next JSON value, or None, without moving, if it is too long."""
        self.next_char()
        if len(self._buffer) - self._at < _CHUNK:
            self.ahead(8 * _CHUNK)  # Read ahead, to avoid parsing a value twice.
        may_grow = True
        while (end := self._end_of_value(may_grow)) is None:
            if len(self._buffer) - self._at > MAX_RECORD_CHARS + _LONGEST_TOKEN:
                return None
            may_grow = self._read_more()
        if end - self._at > MAX_RECORD_CHARS:
            return None
        snippet = Snippet(self._buffer[self._at : end], self.path, self.line)
        self.advance(end - self._at)
        return snippet

    def require_value(self) -> Snippet:
        """The next JSON value, which must be within the limit."""
        if snippet := self.take_value():
            return snippet
        raise DataError(TOO_LONG, self.origin)

    def items(self) -> Iterator[None]:
        """Enter an array or an object, and stop before each item for the caller to take it."""
        kind, closing = ("array", "]") if self.next_char() == "[" else ("object", "}")
        self.advance(1)
        while (char := self.next_char()) != closing:
            if not char:
                raise DataError(f"the JSON {kind} is never closed", self.origin)
            yield
        self.advance(1)

    def keys(self) -> Iterator[str]:
        """Enter an object, and stop after each key for the caller to take its value."""
        for _ in self.items():
            if not (found := _KEY.match(self.ahead(10_000))):
                raise DataError("not valid JSON (Expecting a key in quotes)", self.origin)
            self.advance(found.end())
            yield json.loads(found[1], strict=False)

    def _end_of_value(self, may_grow: bool) -> int | None:
        """Where the value ends in the buffer, or None if more text could change the answer."""
        settled = len(self._buffer) - _LONGEST_TOKEN
        try:
            _, end = _DECODER.raw_decode(self._buffer, self._at)
        except json.JSONDecodeError as error:
            if may_grow and (error.pos > settled or error.msg.startswith("Unterminated")):
                return None
            self.advance(error.pos - self._at)
            raise DataError(
                f"not valid JSON ({error.msg.removesuffix(' at')})", self.origin
            ) from None
        except (RecursionError, ValueError) as error:
            raise DataError(describe_fault(error), self.origin) from None
        return None if may_grow and end > settled else end

    def _read_more(self) -> bool:
        wanted = max(_CHUNK, len(self._buffer) - self._at)
        more = "" if self._is_read else self._file.read(wanted)
        self._is_read = len(more) < wanted
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)


def is_json(scanner: Scanner) -> bool:
    """Whether a file starts like JSON or, in case its start is damaged, is named like it."""
    name = scanner.path.name.lower().removesuffix(".gz")
    return name.endswith(tuple(JSON_SUFFIXES)) or bool(
        _JSON_START.match(scanner.ahead(_PEEK_CHARS))
    )


def too_long(scanner: Scanner) -> NoReturn:
    """Raise the error for an oversized record at the scanner's position."""
    raise DataError(TOO_LONG, scanner.origin)


def json_snippets(
    scanner: Scanner, split: Callable[[Scanner], Iterator[T]]
) -> Iterator[Snippet | DataError | T]:
    """Yield the text of each record of a JSON file, or the reason why it is refused.

    Args:
        scanner: At the start of the file.
        split: Takes a value that is too long for one record piece by piece, or refuses it.

    Raises:
        DataError: A syntax error in an array or in indented JSON hides where the next record is.
    """
    opening = scanner.next_char()
    if _is_one_record_to_a_line(scanner, opening):
        yield from _lines(scanner, split)
        return
    text = scanner.ahead(_SMALL_FILE_CHARS)
    if (
        opening == "{"
        and len(text) < _SMALL_FILE_CHARS
        and text.find("\n}") == len(text.rstrip()) - 2
    ):
        yield Snippet(text, scanner.path, scanner.line)  # One object, whose end needs no search.
        return
    while opening := scanner.next_char():
        for _ in scanner.items() if opening == "[" else [None]:
            snippet = scanner.take_value()
            yield from [snippet] if snippet else split(scanner)


def _is_one_record_to_a_line(scanner: Scanner, opening: str) -> bool:
    length = scanner.line_length()
    if length is None:
        return opening != "["
    first, _, rest = scanner.ahead(length + _PEEK_CHARS).partition("\n")
    first = first.rstrip(" \t,")
    if opening == "[":
        return first.endswith("]") and bool(rest.strip())
    if opening != "{" or first.endswith("}"):
        return True
    is_cut_short = first != "{" and not first.endswith("[")
    return is_cut_short and (not rest.strip() or rest.lstrip("\n").startswith("{"))


def _lines(
    scanner: Scanner, split: Callable[[Scanner], Iterator[T]]
) -> Iterator[Snippet | DataError | T]:
    while scanner.next_char():
        if snippet := scanner.take_line():
            yield snippet
            continue
        try:
            yield from split(scanner)
        except DataError as error:
            yield error
            scanner.skip_line()
