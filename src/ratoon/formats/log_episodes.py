"""Check an episode in the layout that Babylon's recorder and the trajectory logger share."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pydantic import TypeAdapter

from ratoon.core.errors import DataError
from ratoon.core.trajectories import Trajectory, archetype_name
from ratoon.formats.log_schema import (
    EPISODE,
    MARKS,
    OUTCOME,
    STEPS,
    LoggedEpisode,
    LoggedStep,
    Name,
    babylon_names,
    in_utc,
    spellings,
    unpacked,
)
from ratoon.formats.log_steps import renamed, split_fields, to_step
from ratoon.formats.validation import validate

UNDATED = "undated"
"""The window of a trajectory that records neither a window nor a time."""
STEPS_FIELDS = spellings("steps")

_NAME: TypeAdapter[str | None] = TypeAdapter(Name)
_EPISODE = babylon_names([*LoggedEpisode.__annotations__, "steps"])
_METRICS = babylon_names(
    (
        *("episodeLength", "finalStatus", "finalBalance", "finalPnL", "tradesExecuted"),
        *("postsCreated", "messagesHandled", "successRate", "errorCount"),
    )
)


@dataclass(frozen=True)
class Checked:
    """An episode that is known to be sound. Its steps, which cost most, are built on demand."""

    outline: Trajectory
    """Without steps, and with its metrics and the whole record, as ``extra``, as logged."""
    components: dict[str, Any]
    steps: list[LoggedStep]
    step_records: list[dict[str, Any]]

    def build(self) -> Trajectory:
        steps = map(to_step, range(len(self.steps)), self.steps, self.step_records)
        _, extra = split_fields(self.outline.extra, _EPISODE)
        return replace(
            self.outline,
            steps=tuple(steps),
            metrics=renamed(self.outline.metrics, _METRICS),
            extra=extra | {"rewardComponents": self.components} if self.components else extra,
        )


def check_episode(record: Mapping[str, Any]) -> Checked:
    """Check every field, or raise a ``DataError`` that names the first faulty one."""
    episode = validate(EPISODE, record)
    steps, step_records = _checked_steps(record)
    metrics, components = episode.get("metrics") or {}, episode.get("rewardComponents") or {}
    metadata = episode.get("metadata") or {}
    stated: dict[str, Any] = {
        name: value
        for source in (
            validate(MARKS, metadata, "metadata"),
            validate(OUTCOME, components, "rewardComponents"),
            validate(OUTCOME, metrics, "metrics"),
            episode,
        )
        for name, value in source.items()
        if value is not None
    }
    identity = (
        episode.get("trajectoryId")
        or validate(_NAME, record.get("id"), "id")
        or content_id({**split_fields(record, _EPISODE)[1], **episode, "steps": step_records})
    )
    start = episode.get("startTime") or in_utc(steps[0].get("timestamp") if steps else None)
    outline = Trajectory(
        id=identity,
        agent_id=episode.get("agentId") or identity,
        window_id=episode.get("windowId") or (f"{start:%Y-%m-%dT%H}:00" if start else UNDATED),
        steps=(),
        scenario_id=episode.get("scenarioId"),
        archetype=next(_archetypes(episode, steps), None),
        start=start,
        end=episode.get("endTime"),
        total_reward=episode.get("totalReward"),
        final_pnl=stated.get("finalPnL"),
        final_balance=stated.get("finalBalance"),
        judge_reward=stated.get("aiJudgeReward"),
        is_training_data=stated.get("isTrainingData", True),
        is_evaluation=stated.get("isEvaluation", False),
        metrics=metrics,
        metadata=metadata,
        extra=record,
    )
    return Checked(outline, components, steps, step_records)


def content_id(value: Any) -> str:
    """An id that depends on a JSON value, but not on its layout or the order of its keys."""
    text = json.dumps(value, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _checked_steps(record: Mapping[str, Any]) -> tuple[list[LoggedStep], list[dict[str, Any]]]:
    given = [name for name in STEPS_FIELDS if record.get(name) is not None]
    if not given:
        raise DataError("is missing; give 'steps' or 'stepsJson'", field="steps")
    field = next((name for name in given if record[name]), given[0])
    try:
        records = unpacked(record[field])
    except DataError as error:
        raise DataError(error.problem, field=field) from None
    return validate(STEPS, records, field), records


def _archetypes(episode: LoggedEpisode, steps: list[LoggedStep]) -> Iterator[str]:
    """The archetypes that the episode names, the most authoritative first."""
    for holder in _holders(episode, steps):
        name = holder.get("archetype") if isinstance(holder, dict) else None
        if isinstance(name, str) and name.strip():
            yield archetype_name(name).replace("\0", "\ufffd")


def _holders(episode: LoggedEpisode, steps: list[LoggedStep]) -> Iterator[Any]:
    yield episode
    for part in ("parameters", "result"):
        yield from (action.get(part) for step in steps if (action := step.get("action")))
    yield episode.get("metadata")
