"""Logs with one record to a model call: eliza_native_v1, and the samples of training_data.json."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Required

from pydantic import TypeAdapter
from typing_extensions import TypedDict

from ratoon.core.errors import DataError
from ratoon.core.trajectories import FAILED_ENDINGS
from ratoon.core.validation import validate
from ratoon.formats.json_text import MAX_RECORD_CHARS, TOO_LONG, Snippet
from ratoon.formats.log_episodes import STEPS_FIELDS, content_id
from ratoon.formats.log_schema import (
    CALL,
    Amount,
    LoggedMessage,
    Name,
    Number,
    Object,
    Time,
    any_spelling,
)

GATHERED = "ratoon_calls_v1"
"""The ``format`` of a record that holds, in ``calls``, all the records of one trajectory."""


class _Settings(TypedDict, total=False):
    temperature: Number


class _Request(TypedDict, total=False):
    system: str | None
    prompt: str | None
    messages: list[LoggedMessage] | None
    tools: list[dict[str, Any]] | Object
    settings: _Settings | None


class _Response(TypedDict, total=False):
    text: str | None
    toolCalls: list[dict[str, Any]] | None


class _Native(TypedDict):
    request: Required[_Request]
    response: Required[_Response]


@any_spelling
class _Place(TypedDict, total=False):
    trajectoryId: Name
    agentId: Name
    scenarioId: Name
    stepIndex: int | None
    stepNumber: int | None
    callIndex: int | None
    timestamp: Time
    trajectoryScore: Amount
    judgeScore: Amount
    scenarioStatus: str | None
    status: Any
    stepReward: Amount
    actionType: str | None
    actionSuccess: bool | None


_NATIVE = TypeAdapter(_Native)
_PLACE = TypeAdapter(_Place)
_RECORDS = TypeAdapter(list[dict[str, Any]])


@dataclass(frozen=True)
class PlacedCall:
    """A call in the layout of a step's ``llmCalls``, with its position in its trajectory."""

    place: _Place
    call: Mapping[str, Any]

    @property
    def step(self) -> int:
        return self.place.get("stepIndex") or self.place.get("stepNumber") or 0


def is_call(record: Mapping[str, Any]) -> bool:
    """Whether a record is a single call."""
    is_sample = "user_prompt" in record and record.keys().isdisjoint(STEPS_FIELDS)
    return is_sample or record.get("format") == "eliza_native_v1"


def check_call(record: Mapping[str, Any]) -> PlacedCall:
    """Check a single call, or raise a ``DataError`` that names the field."""
    call = dict(record)
    if "user_prompt" not in record:
        settings = validate(_NATIVE, record)["request"].get("settings") or {}
        request, response = dict(call.pop("request")), dict(call.pop("response"))
        call |= {
            "systemPrompt": request.pop("system", None),
            "userPrompt": request.pop("prompt", None),
            "messages": request.pop("messages", None),
            "tools": request.pop("tools", None),
            "temperature": settings.get("temperature"),
            "response": response.pop("text", None),
            "toolCalls": response.pop("toolCalls", None),
            "requestDetails": request,
            "responseDetails": response,
        }
    validate(CALL, call)
    return PlacedCall(validate(_PLACE, record), call)


def calls_episode(records: Any) -> dict[str, Any]:
    """Build an episode from the calls of one trajectory.

    Without a ``trajectoryScore``, a passed scenario earns its ``judgeScore`` or else 1, and a
    failed one earns 0. The answers of a failed or skipped scenario are never imitated.
    """
    calls = [check_call(record) for record in validate(_RECORDS, records, "calls")]
    if not calls:
        raise DataError("is empty", field="calls")
    steps: dict[int, list[PlacedCall]] = defaultdict(list)
    for call in sorted(calls, key=lambda call: (call.step, call.place.get("callIndex") or 0)):
        steps[call.step].append(call)
    times = [time for call in calls if (time := call.place.get("timestamp"))]
    status, judged = _first_value(calls, "scenarioStatus"), _first_value(calls, "judgeScore")
    score, ending = _first_value(calls, "trajectoryScore"), _first_value(calls, "status")
    by_status = {"passed": 1.0 if judged is None else judged, "failed": 0.0}.get(status)
    return {
        "trajectoryId": _first_value(calls, "trajectoryId") or content_id(records),
        "agentId": _first_value(calls, "agentId"),
        "scenarioId": _first_value(calls, "scenarioId"),
        "startTime": min(times, default=None),
        "endTime": max(times, default=None),
        "totalReward": by_status if score is None else score,
        "aiJudgeReward": judged,
        "metrics": {"finalStatus": ending} if ending in FAILED_ENDINGS else None,
        "metadata": {"scenarioStatus": status} if status else None,
        "steps": [_step(number, calls) for number, calls in steps.items()],
    }


def _step(number: int, calls: list[PlacedCall]) -> dict[str, Any]:
    action = {
        "actionType": _first_value(calls, "actionType"),
        "success": _first_value(calls, "actionSuccess"),
    }
    return {
        "stepNumber": number,
        "timestamp": _first_value(calls, "timestamp"),
        "llmCalls": [call.call for call in calls],
        "action": action if action["actionType"] else None,
        "reward": _first_value(calls, "stepReward"),
    }


def _first_value(calls: list[PlacedCall], field: str) -> Any:
    return next((value for call in calls if (value := call.place.get(field)) is not None), None)


class Gatherer:
    """Groups calls by trajectory within one file, on disk, since they may come in any order."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._database: sqlite3.Connection | None = None

    def add(self, trajectory: str, snippet: Snippet) -> None:
        if self._database is None:
            self._database = sqlite3.connect("", check_same_thread=False)
            self._database.execute("CREATE TABLE calls (trajectory, line, text)")
            self._database.execute("CREATE INDEX by_trajectory ON calls (trajectory)")
        row = (trajectory, snippet.line, snippet.text)
        self._database.execute("INSERT INTO calls VALUES (?, ?, ?)", row)

    def gathered(self) -> Iterator[Snippet | DataError]:
        """One record for each trajectory, at the line of its first call."""
        if self._database is None:
            return
        sizes = "SELECT trajectory, min(line), sum(length(text)) FROM calls GROUP BY 1"
        calls = "SELECT text FROM calls WHERE trajectory = ? ORDER BY rowid"
        for trajectory, line, size in self._database.execute(f"{sizes} ORDER BY min(rowid)"):
            if size > MAX_RECORD_CHARS:
                problem = f"with the other calls of its trajectory, {TOO_LONG}"
                yield DataError(problem, f"{self._path}:{line}")
                continue
            texts = dict.fromkeys(text for (text,) in self._database.execute(calls, [trajectory]))
            text = f'{{"format":"{GATHERED}","calls":[{",".join(texts)}]}}'
            yield Snippet(text, self._path, line)

    def close(self) -> None:
        if self._database:
            self._database.close()
