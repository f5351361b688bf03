"""JSON records: one to a line, or laid out freely in an array or one after another."""

import re
from collections.abc import Callable, Iterator
from typing import NoReturn, TypeVar

from ratoon.core.errors import DataError
from ratoon.formats.json_text import Snippet
from ratoon.formats.limits import TOO_LONG
from ratoon.formats.scanner import Scanner

T = TypeVar("T")

JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[\[\]{])')
_GLANCE = 4096
_SMALL_FILE = 1 << 20


def is_json(scanner: Scanner) -> bool:
    """Whether a file starts like JSON or, in case its start is damaged, is named like it."""
    name = scanner.path.name.lower().removesuffix(".gz")
    return name.endswith(tuple(JSON_SUFFIXES)) or bool(_JSON_START.match(scanner.ahead(_GLANCE)))


def too_long(scanner: Scanner) -> NoReturn:
    """Refuse the record that the scanner stands before."""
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
    text = scanner.ahead(_SMALL_FILE)
    if opening == "{" and len(text) < _SMALL_FILE and text.find("\n}") == len(text.rstrip()) - 2:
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
    first, _, rest = scanner.ahead(length + _GLANCE).partition("\n")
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
