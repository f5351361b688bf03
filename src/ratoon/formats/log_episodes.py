"""Validating an episode in the layout that the loggers share, and building its `Trajectory`."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import TypeAdapter

from ratoon.core.actions import first
from ratoon.core.episodes import Message, Tool
from ratoon.core.errors import DataError
from ratoon.core.trajectories import Action, Call, Step, Trajectory, archetype_name
from ratoon.core.validation import validate
from ratoon.formats.json_text import to_json
from ratoon.formats.log_schema import (
    EPISODE,
    MARKS,
    OUTCOME,
    STEPS,
    LoggedAction,
    LoggedCall,
    LoggedEpisode,
    LoggedStep,
    Name,
    babylon_names,
    in_utc,
    spellings,
    unpacked,
)

_ROLES = {"developer": "system", "human": "user", "model": "assistant"}
_STEP_NAMES = babylon_names(LoggedStep.__annotations__)
_CALL_NAMES = babylon_names(LoggedCall.__annotations__)
_ACTION_NAMES = babylon_names(LoggedAction.__annotations__)
_STATE_NAMES = babylon_names(
    (
        *("agentBalance", "agentPnL", "agentPoints", "openPositions", "activeMarkets"),
        *("portfolioValue", "unreadMessages", "recentEngagement", "reputationDelta"),
        *("followersGained", "positiveReactions", "informationSpread"),
    )
)

UNDATED = "undated"
"""The window of a trajectory that records neither a window nor a time."""

STEPS_FIELDS = spellings("steps")
_NAME: TypeAdapter[str | None] = TypeAdapter(Name)
_EPISODE_NAMES = babylon_names([*LoggedEpisode.__annotations__, "steps"])
_METRIC_NAMES = babylon_names(
    (
        *("episodeLength", "finalStatus", "finalBalance", "finalPnL", "tradesExecuted"),
        *("postsCreated", "messagesHandled", "successRate", "errorCount"),
    )
)


def logged_prompt(
    system: str | None, user: str | None, messages: Sequence[Mapping[str, Any]] | None
) -> tuple[Message, ...]:
    """The logged messages, with the system and user prompts added where the messages lack them.

    Logs record what happened, so odd content is converted to text and never refused.
    """
    prompt = [turn for message in messages or () for turn in _turns(message)]
    if user and all(turn["role"] == "system" for turn in prompt):
        prompt.append({"role": "user", "content": user})
    if system and all(turn["role"] != "system" for turn in prompt):
        prompt.insert(0, {"role": "system", "content": system})
    return tuple(prompt)


def logged_tools(tools: Sequence[Tool] | Mapping[str, Any] | None) -> tuple[Tool, ...]:
    """Normalise tools that are given as a list, or as a mapping from their names."""
    if isinstance(tools, Mapping):
        tools = [{"name": name} | _dict_or_empty(tool) for name, tool in tools.items()]
    return tuple(map(_tool, tools or ()))


def logged_tool_call(call: Mapping[str, Any]) -> dict[str, Any]:
    """A tool call with its arguments parsed."""
    inner = _dict_or_empty(call.get("function")) or call
    name = first(inner, "name", "toolName")
    arguments = first(inner, "arguments", "input", "args")
    try:
        arguments = unpacked(arguments)
    except DataError:
        arguments = {"value": arguments}
    function = {"name": as_text(name), "arguments": as_object(arguments)}
    identity = first(call, "id", "toolCallId")
    return {"type": "function", "function": function} | ({"id": str(identity)} if identity else {})


def as_text(value: Any) -> str:
    """Text as it is, nothing as "", and any other value as JSON."""
    return value if isinstance(value, str) else "" if value is None else to_json(value)


def as_object(value: Any) -> dict[str, Any]:
    """An object as it is, nothing as {}, and any other value under the key ``value``."""
    return value if isinstance(value, dict) else {} if value is None else {"value": value}


def _turns(message: Mapping[str, Any]) -> Iterator[Message]:
    """One turn, or one for each tool result that the message holds."""
    role = message["role"].strip().lower()
    content = message.get("content", "")
    listed = first(message, "tool_calls", "toolCalls")
    calls = [_dict_or_empty(call) for call in listed] if isinstance(listed, list) else []
    texts, has_results = [], False
    for part in content if isinstance(content, list) else [content]:
        match part:
            case {"type": "tool-call"}:
                calls.append(part)
            case {"type": "tool-result"}:
                has_results = True
                yield _tool_result(part)
            case {"type": "reasoning"}:
                pass
            case {"text": str(text)}:
                texts.append(text)
            case {"type": str(kind)}:
                texts.append(f"[{kind}]")
            case _:
                texts.append(as_text(part))
    if texts or calls or not has_results:
        yield _without_blanks(
            role=_ROLES.get(role, role),
            content="".join(texts),
            name=as_text(message.get("name")),
            reasoning_content=as_text(message.get("reasoning_content")),
            tool_calls=list(map(logged_tool_call, calls)),
            tool_call_id=as_text(first(message, "tool_call_id", "toolCallId")),
        )


def _tool_result(part: Mapping[str, Any]) -> Message:
    match output := first(part, "output", "result"):
        case {"type": str(), "value": value}:
            output = value
    return _without_blanks(
        role="tool",
        content=as_text(output),
        name=as_text(part.get("toolName")),
        tool_call_id=as_text(part.get("toolCallId")),
    )


def _tool(tool: Tool) -> Tool:
    function = _dict_or_empty(tool.get("function")) or {
        k: v for k, v in tool.items() if k != "type"
    }
    function = {("parameters" if k == "inputSchema" else k): v for k, v in function.items()}
    return {"type": "function", "function": function}


def _without_blanks(*, role: str, content: str, **optional: Any) -> Message:
    return {"role": role, "content": content} | {k: v for k, v in optional.items() if v}


def _dict_or_empty(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def to_step(index: int, step: LoggedStep, record: Mapping[str, Any]) -> Step:
    """Build the step at ``index``, which cannot fail once it has been checked."""
    known, extra = split_fields(record, _STEP_NAMES)
    number, action = step.get("stepNumber"), step.get("action")
    state = renamed(known.get("environmentState"), _STATE_NAMES)
    checked = (step.get("environmentState") or {}).items()
    return Step(
        number=index if number is None else number,
        time=in_utc(step.get("timestamp")),
        state=state | {name: value for name, value in checked if isinstance(state.get(name), str)},
        calls=tuple(map(_call, step.get("llmCalls") or (), known.get("llmCalls") or ())),
        action=_action(action, known["action"]) if action else None,
        reward=step.get("reward"),
        extra=extra,
    )


def split_fields(
    record: Mapping[str, Any], names: Mapping[str, str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The known fields under Babylon's names, and the others. The first spelling counts."""
    known: dict[str, Any] = {}
    extra = dict(record)
    for spelling, name in names.items():
        if spelling in extra and name not in known:
            known[name] = extra.pop(spelling)
    return known, extra


def renamed(record: Mapping[str, Any] | None, names: Mapping[str, str]) -> dict[str, Any]:
    """The fields that have a value, the known ones under Babylon's names."""
    known, extra = split_fields(record or {}, names)
    return {name: value for name, value in (known | extra).items() if value is not None}


def _call(call: LoggedCall, record: Mapping[str, Any]) -> Call:
    known, extra = split_fields(record, _CALL_NAMES)
    return Call(
        messages=logged_prompt(
            call.get("systemPrompt"), call.get("userPrompt"), known.get("messages")
        ),
        response=call.get("response") or "",
        purpose=(call.get("purpose") or "action").strip().lower(),
        tools=logged_tools(call.get("tools")),
        tool_calls=tuple(map(logged_tool_call, call.get("toolCalls") or ())),
        reasoning=call.get("reasoning"),
        model=call.get("model"),
        temperature=call.get("temperature"),
        action_type=call.get("actionType"),
        extra=extra,
    )


def _action(action: LoggedAction, record: Mapping[str, Any]) -> Action:
    return Action(
        type=action["actionType"],
        parameters=action.get("parameters") or {},
        success=action.get("success"),
        result=as_object(action.get("result")),
        error=as_text(action.get("error")) or None,
        reasoning=action.get("reasoning"),
        extra=split_fields(record, _ACTION_NAMES)[1],
    )


@dataclass(frozen=True)
class Checked:
    """A validated episode. Building its steps is the slow part, so that waits for `build`."""

    outline: Trajectory
    """The trajectory without steps. ``metrics`` is as logged, and ``extra`` is the whole record."""
    components: dict[str, Any]
    steps: list[LoggedStep]
    step_records: list[dict[str, Any]]

    def build(self) -> Trajectory:
        steps = map(to_step, range(len(self.steps)), self.steps, self.step_records)
        _, extra = split_fields(self.outline.extra, _EPISODE_NAMES)
        return replace(
            self.outline,
            steps=tuple(steps),
            metrics=renamed(self.outline.metrics, _METRIC_NAMES),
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
        or content_id({**split_fields(record, _EPISODE_NAMES)[1], **episode, "steps": step_records})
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
    for holder in _archetype_sources(episode, steps):
        name = holder.get("archetype") if isinstance(holder, dict) else None
        if isinstance(name, str) and name.strip():
            yield archetype_name(name).replace("\0", "\ufffd")


def _archetype_sources(episode: LoggedEpisode, steps: list[LoggedStep]) -> Iterator[Any]:
    yield episode
    for part in ("parameters", "result"):
        yield from (action.get(part) for step in steps if (action := step.get("action")))
    yield episode.get("metadata")
