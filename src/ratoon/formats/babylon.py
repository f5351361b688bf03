"""A trajectory as a row of Babylon's ``trajectories`` table."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from pydantic import TypeAdapter
from typing_extensions import TypedDict

from ratoon.core.errors import DataError
from ratoon.core.trajectories import Action, Call, Step, Trajectory
from ratoon.core.validation import validate
from ratoon.formats.json_text import to_json
from ratoon.formats.log_episodes import renamed
from ratoon.formats.log_schema import Name, Time, any_spelling, babylon_names

_MILLISECOND = timedelta(milliseconds=1)
_EPOCH = datetime.fromtimestamp(0, UTC)


@any_spelling
class _ExtraColumns(TypedDict, total=False):
    """Columns that a `Trajectory` has in its ``extra`` or its ``metrics``."""

    id: Name
    episodeId: Name
    batchId: Name
    trainedInBatch: Name
    finalStatus: Name
    aiJudgeReasoning: Name
    durationMs: float
    windowHours: int
    tradesExecuted: int
    postsCreated: int
    usedInTraining: bool
    judgedAt: Time


_EXTRA_COLUMNS = TypeAdapter(_ExtraColumns)
_NAMES = babylon_names(_ExtraColumns.__annotations__)
COLUMNS = (
    *("trajectoryId", "agentId", "windowId", "scenarioId", "archetype", "startTime", "endTime"),
    *("stepsJson", "rewardComponentsJson", "metricsJson", "metadataJson", "episodeLength"),
    *("totalReward", "finalPnL", "finalBalance", "aiJudgeReward", "isTrainingData", "isEvaluation"),
    *_ExtraColumns.__annotations__,
)


def to_babylon_row(trajectory: Trajectory) -> dict[str, Any]:
    """A value for every column but ``createdAt`` and ``updatedAt``, with times in naive UTC.

    Raises:
        DataError: The trajectory lacks a start or a reward, which the table requires.
    """
    start, reward = trajectory.start, trajectory.total_reward
    rewards = [step.reward for step in trajectory.steps if step.reward is not None]
    if start is None or (reward is None and not rewards):
        field = "startTime" if start is None else "totalReward"
        raise DataError("is missing, but Babylon's table requires it", field=field)
    end = trajectory.end or start
    recorded = renamed(trajectory.metrics, _NAMES) | renamed(trajectory.extra, _NAMES)
    kept = validate(_EXTRA_COLUMNS, recorded)
    return {
        **dict.fromkeys(COLUMNS),
        "windowHours": 1,
        "usedInTraining": False,
        **kept,
        "id": kept.get("id") or trajectory.id,
        "trajectoryId": trajectory.id,
        "agentId": trajectory.agent_id,
        "windowId": trajectory.window_id,
        "scenarioId": trajectory.scenario_id,
        "archetype": trajectory.archetype,
        "startTime": _naive(start),
        "endTime": _naive(end),
        "judgedAt": _naive(kept.get("judgedAt")),
        "durationMs": round(kept.get("durationMs", (end - start) / _MILLISECOND)),
        "stepsJson": to_json([_step(step) for step in trajectory.steps]),
        "rewardComponentsJson": to_json(trajectory.extra.get("rewardComponents", {})),
        "metricsJson": to_json(dict(trajectory.metrics)),
        "metadataJson": to_json(dict(trajectory.metadata)),
        "episodeLength": len(trajectory.steps),
        "finalStatus": kept.get("finalStatus") or "completed",
        "totalReward": sum(rewards) if reward is None else reward,
        "finalPnL": trajectory.final_pnl,
        "finalBalance": trajectory.final_balance,
        "aiJudgeReward": trajectory.judge_reward,
        "isTrainingData": trajectory.is_training_data,
        "isEvaluation": trajectory.is_evaluation,
    }


def _naive(time: datetime | None) -> datetime | None:
    return time.astimezone(UTC).replace(tzinfo=None) if time else None


def _step(step: Step) -> dict[str, Any]:
    return _record(
        step.extra,
        stepNumber=step.number,
        timestamp=(step.time - _EPOCH) // _MILLISECOND if step.time else None,
        environmentState=dict(step.state),
        llmCalls=[_call(call) for call in step.calls],
        action=_action(step.action) if step.action else None,
        reward=step.reward,
    )


def _call(call: Call) -> dict[str, Any]:
    last = {message["role"]: message["content"] for message in call.messages}
    plain = [{"role": role, "content": last[role]} for role in ("system", "user") if last.get(role)]
    return _record(
        call.extra,
        model=call.model,
        systemPrompt=last.get("system", ""),
        userPrompt=last.get("user", ""),
        messages=None if plain == list(call.messages) else call.messages,
        tools=call.tools or None,
        response=call.response,
        toolCalls=call.tool_calls or None,
        reasoning=call.reasoning,
        temperature=call.temperature,
        purpose=call.purpose,
        actionType=call.action_type,
    )


def _action(action: Action) -> dict[str, Any]:
    return _record(
        action.extra,
        actionType=action.type,
        parameters=dict(action.parameters),
        success=action.success,
        result=dict(action.result) or None,
        error=action.error,
        reasoning=action.reasoning,
    )


def _record(extra: Mapping[str, Any], **known: Any) -> dict[str, Any]:
    return dict(extra) | {name: value for name, value in known.items() if value is not None}
