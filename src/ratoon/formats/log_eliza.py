"""What is particular to ElizaOS 2's logs: the rows of its table, and the files of its exports."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ratoon.formats.log_schema import spellings

ROW_COLUMNS = ("agent_id", "source", "status", "start_time", "steps_json")
"""The columns by which a row of its table is recognised."""

HOW_TO_EXPORT = "export again as JSON or ZIP, with includePrompts: true"

_EXPORTED = (
    *("agentId", "startTime", "endTime", "durationMs", "scenarioId", "episodeId", "batchId"),
    *("groupIndex", "steps", "totalReward", "rewardComponents", "metrics", "metadata"),
    *("aiJudgeReward", "isEvaluation"),
)


def is_row(record: Mapping[str, Any]) -> bool:
    """Whether a record is a row of the table."""
    return all(name in record for name in ROW_COLUMNS)


def row_episode(row: Mapping[str, Any]) -> dict[str, Any]:
    """A row with the fields that an export gives it, so that the two count as duplicates.

    ``is_training_data`` is left out: ElizaOS never sets it, so it is false in every row.
    """
    return {"trajectoryId": row.get("id")} | {
        name: row[column]
        for name in _EXPORTED
        for column in spellings(name)
        if row.get(column) is not None
    }


def is_summary(record: Mapping[str, Any]) -> bool:
    """Whether a record without steps counts its calls, as the rows of a CSV export do."""
    return any(name in record for name in spellings("llmCallCount"))


def is_unfinished(record: Mapping[str, Any]) -> bool:
    """Whether the agent was still at work. An export says so by an end time of 0."""
    if "stages" in record:
        return record.get("status") == "running"
    if is_row(record):
        return bool(record["status"] == "active")
    return record.get("endTime") == 0 and bool(record.get("startTime"))


def index_files(files: Collection[Path]) -> set[Path]:
    """The manifest and summaries of a ZIP export, which only describe its trajectories."""
    folders = [file.parent for file in files if file.name == "trajectory.json"]
    summaries = {folder / "summary.json" for folder in folders}
    return summaries | {folder.parent / "manifest.json" for folder in folders}
