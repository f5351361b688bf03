"""Exports that hold many records in one JSON object: groups, scenarios and samples."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ratoon.formats.json_files import too_long
from ratoon.formats.json_text import Snippet, parse_json
from ratoon.formats.log_schema import babylon_names, spellings
from ratoon.formats.scanner import Scanner

_OF_ONE_RECORD = babylon_names(
    ("trajectory", "trajectoryId", "steps", "llmCalls", "messages", "prompt", "request", "calls")
)
_LIST_OF_OBJECTS = re.compile(r"\[\s*\{")


@dataclass(frozen=True)
class Member:
    """A record in a bundle, and the scenario that the bundle files it under."""

    snippet: Snippet
    scenario: str | None


def is_bundle(record: Mapping[str, Any]) -> bool:
    """Whether an object holds records, and is not one itself."""
    if not any(record.values()) or not _OF_ONE_RECORD.keys().isdisjoint(record):
        return False
    return (
        isinstance(record.get("trajectories"), list)
        or isinstance(record.get("samples"), dict)
        or all(map(_starts_with_an_object, record.values()))
    )


def members(scanner: Scanner, *, by_scenario: bool = True) -> Iterator[Member]:
    """Take the bundle that the scanner stands before, one record at a time."""
    if scanner.next_char() != "{":
        too_long(scanner)
    scenario, found_any = None, False
    for key in scanner.keys():  # noqa: SIM118
        opening = scanner.next_char()
        if key in _OF_ONE_RECORD:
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
