"""Streaming the trajectories in files and folders, also from exports that bundle many."""

import io
import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import ZipInfo

from ratoon.core.errors import DataError
from ratoon.formats.archives import Archive
from ratoon.formats.babylon import COLUMNS
from ratoon.formats.files import file_records, text_records
from ratoon.formats.json_files import JSON_SUFFIXES, Scanner, too_long
from ratoon.formats.json_text import Snippet, parse_json, to_json
from ratoon.formats.log_calls import Gatherer, check_call, is_call
from ratoon.formats.log_eliza import HOW_TO_EXPORT, index_files
from ratoon.formats.log_schema import babylon_names, spellings
from ratoon.formats.logged import REDACTED, Logged, to_logged, with_id
from ratoon.formats.rows import NAMES, Record, plain
from ratoon.formats.scores import require_one_reading

logger = logging.getLogger(__name__)

_SINGLE_RECORD_KEYS = babylon_names(
    ("trajectory", "trajectoryId", "steps", "llmCalls", "messages", "prompt", "request", "calls")
)
_LIST_OF_OBJECTS = re.compile(r"\[\s*\{")
_TEXT_SUFFIXES = (*sorted(JSON_SUFFIXES), ".csv", ".tsv")
_SUFFIXES = (*_TEXT_SUFFIXES, ".parquet", ".gz", ".zip")
_CSV_NAMES = {name.lower(): name for name in COLUMNS}
_CSV_COLUMNS = ("prompt", "messages", "stepsjson", "steps_json", "user_prompt", "llm_call_count")
_NUMERIC_COLUMNS = {*map(plain, NAMES["score"]), "finalpnl", "finalbalance", "aijudgereward"} - {
    "weight"
}

_AMBIGUOUS_TIME = re.compile(r"(?![2-7]\d{4}\b)[1-9]\d{0,7}([.,]\d+)?")
"""A number that is no serial date, and as Unix time lies before 1974."""

_DIGEST = re.compile(r"[0-9a-f]{24}")


@dataclass(frozen=True)
class Member:
    """A record in a bundle, and the scenario that the bundle files it under."""

    snippet: Snippet
    scenario: str | None


def is_bundle(record: Mapping[str, Any]) -> bool:
    """Whether an object holds records, and is not one itself."""
    if not any(record.values()) or not _SINGLE_RECORD_KEYS.keys().isdisjoint(record):
        return False
    return (
        isinstance(record.get("trajectories"), list)
        or isinstance(record.get("samples"), dict)
        or all(map(_starts_with_an_object, record.values()))
    )


def members(scanner: Scanner, *, by_scenario: bool = True) -> Iterator[Member]:
    """Stream the records of the bundle at the scanner's position."""
    if scanner.next_char() != "{":
        too_long(scanner)
    scenario, found_any = None, False
    for key in scanner.keys():  # noqa: SIM118
        opening = scanner.next_char()
        if key in _SINGLE_RECORD_KEYS:
            too_long(scanner)
        if key == "samples" and opening == "{":
            found_any = True
            yield from members(scanner, by_scenario=False)
        elif opening == "[" and _holds_records(key, scanner):
            found_any = True
            name = scenario if key == "trajectories" or not by_scenario else key
            for _ in scanner.items():
                yield Member(scanner.require_value(), None if name == "default" else name)
        else:
            value = scanner.require_value().text
            if key in ("scenarioId", "scenario_id") and opening == '"':
                scenario = parse_json(value)
    if by_scenario and not found_any:
        too_long(scanner)


def _starts_with_an_object(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(first, dict) for first in value[:1])


def _holds_records(key: str, scanner: Scanner) -> bool:
    """Whether the list ahead is of records, unlike a group's shared prefix or its rankings."""
    is_likely = key == "trajectories" or bool(_LIST_OF_OBJECTS.match(scanner.ahead(1000)))
    return is_likely and key not in spellings("sharedPrefix")


_Item = Snippet | Member | Record | DataError


def read_trajectories(paths: Iterable[Path]) -> Iterator[Logged | DataError]:
    """Yield each trajectory in the files and folders, or the reason why a record is refused.

    Shapes are recognised from the content, and folders are walked in the order of their names.
    Nothing is raised: a file that cannot be read, or read to its end, yields an error too.
    """
    for path in map(Path, paths):
        for file in _log_files(path) if path.is_dir() else [path]:
            if isinstance(file, DataError):
                yield file
            elif file.suffix.lower() == ".zip":
                yield from _read_archive(file)
            else:
                yield from _read_file(file, file_records(file, _CSV_COLUMNS, members))


def _log_files(folder: Path) -> Iterator[Path | DataError]:
    errors: list[OSError] = []
    files = []
    for parent, folders, names in os.walk(folder, onerror=errors.append):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for link in filter(Path.is_symlink, (Path(parent, name) for name in folders)):
            logger.warning("%s is a link to a folder, and is read only if you name it.", link)
        files += [Path(parent, name) for name in sorted(names) if not name.startswith(".")]
    for error in errors:
        yield DataError(f"cannot be read: {error.strerror}", error.filename)
    try:
        yield from _logs_among(files, folder, _SUFFIXES)
    except DataError as error:
        yield error


def _logs_among(files: list[Path], holder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """The files of a folder or an archive that are to be read."""
    others = [file for file in files if not file.name.lower().endswith(suffixes)]
    if len(others) == len(files):
        raise DataError(f"holds no file that ends in {', '.join(suffixes)}", str(holder))
    if others:
        notice = "Files in %s that are not named like logs, such as %s, were left out: %d."
        logger.info(notice, holder, others[0].name, len(others))
    left_out = index_files(files).union(others)
    return [file for file in files if file not in left_out]


def _read_archive(path: Path) -> Iterator[Logged | DataError]:
    def records(file: Path, info: ZipInfo) -> Iterator[_Item]:
        with archive.open(file, info) as data:
            yield from text_records(data, file, _CSV_COLUMNS, members)

    try:
        with closing(Archive(path)) as archive:
            logs = set(_logs_among([file for file, _ in archive.files], path, _TEXT_SUFFIXES))
            for file, info in archive.files:
                if file in logs:
                    yield from _read_file(file, records(file, info))
    except DataError as error:
        yield error


def _read_file(path: Path, items: Iterable[_Item]) -> Iterator[Logged | DataError]:
    is_empty = True
    for item in _read_items(path, items):
        is_empty = False
        yield item
    if is_empty:
        logger.warning("%s holds no records.", path)


def _read_items(path: Path, items: Iterable[_Item]) -> Iterator[Logged | DataError]:
    counts: Counter[str] = Counter()
    with closing(Gatherer(path)) as gatherer:
        try:
            for item in items:
                yield from _read_item(item, gatherer, counts)
        except DataError as error:
            ending = "" if error.origin == str(path) else "; the rest of the file was not read"
            yield DataError(error.problem + ending, error.origin, error.field)
        for item in gatherer.gathered():
            yield from _read_item(item, gatherer, counts)


def _read_item(
    item: _Item, gatherer: Gatherer, counts: Counter[str]
) -> Iterator[Logged | DataError]:
    if isinstance(item, DataError):
        yield item
        return
    snippet = _snippet(item)
    try:
        if isinstance(item, Record):
            _check_cells(item)
        record = snippet.fields(mend=True)
        if is_bundle(record) and not isinstance(item, Member):
            for member in members(Scanner(io.StringIO(snippet.text), snippet.path, snippet.line)):
                yield from _read_item(member, gatherer, counts)
        elif is_call(record) and (owner := check_call(record).place.get("trajectoryId")):
            gatherer.add(owner, snippet)
        else:
            logged = _logged(snippet, record, item.scenario if isinstance(item, Member) else None)
            yield _numbered(logged, snippet, counts) if _has_no_id(logged, record) else logged
    except DataError as error:
        yield DataError(error.problem, error.origin or snippet.origin, error.field)


def _logged(snippet: Snippet, record: dict[str, Any], scenario: str | None) -> Logged:
    logged = to_logged(snippet.text, record, snippet.origin)
    if REDACTED in logged.text and _answers(logged) == {REDACTED}:
        raise DataError(f"its calls are all {REDACTED}; {HOW_TO_EXPORT}")
    if logged.scenario_id or not scenario:
        return logged
    filed = {"scenarioId": scenario}
    return to_logged(to_json(snippet.fields() | filed), record | filed, snippet.origin)


def _answers(logged: Logged) -> set[str]:
    return {call.response for step in logged.trajectory.steps for call in step.calls}


def _has_no_id(logged: Logged, record: dict[str, Any]) -> bool:
    is_digest = bool(_DIGEST.fullmatch(logged.id)) and logged.id not in logged.text
    return is_digest and not (record.get("trajectoryId") or record.get("trajectory_id"))


def _numbered(logged: Logged, snippet: Snippet, counts: Counter[str]) -> Logged:
    """Give identical records without ids the ids HASH, HASH-2 and so on, as each is its own event.

    The hash is of the record as the file stores it, so importing a file again gives the same ids.
    """
    digest = logged.id
    if snippet.as_held:
        with suppress(DataError):
            digest = to_logged("", parse_json(snippet.as_held), "").id
    counts[digest] += 1
    return with_id(logged, digest if counts[digest] == 1 else f"{digest}-{counts[digest]}")


def _check_cells(row: Record) -> None:
    """Refuse the numbers and times that a spreadsheet has left ambiguous."""
    for key, cell in row.fields.items():
        name = _CSV_NAMES.get(key, key)
        if plain(key) in _NUMERIC_COLUMNS:
            require_one_reading(cell.strip(), name, decimal_comma=key in row.comma_columns)
        elif plain(key) in ("starttime", "endtime") and _AMBIGUOUS_TIME.fullmatch(cell.strip()):
            problem = f"{cell!r} is ambiguous; write a time like 2026-01-31T09:05:00Z"
            raise DataError(problem, field=name)


def _snippet(item: Snippet | Member | Record) -> Snippet:
    if isinstance(item, Record):
        cells = {_CSV_NAMES.get(name, name): cell for name, cell in item.fields.items() if cell}
        path, _, line = item.origin.rpartition(":")
        return Snippet(to_json(cells), Path(path), int(line))
    return item.snippet if isinstance(item, Member) else item
