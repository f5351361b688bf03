"""Build the steps of an episode from their checked fields and the records that these came from."""

from collections.abc import Mapping
from typing import Any

from ratoon.core.trajectories import Action, Call, Step
from ratoon.formats.log_messages import (
    as_object,
    as_text,
    logged_prompt,
    logged_tool_call,
    logged_tools,
)
from ratoon.formats.log_schema import (
    LoggedAction,
    LoggedCall,
    LoggedStep,
    babylon_names,
    in_utc,
)

_STEP = babylon_names(LoggedStep.__annotations__)
_CALL = babylon_names(LoggedCall.__annotations__)
_ACTION = babylon_names(LoggedAction.__annotations__)
_STATE = babylon_names(
    (
        *("agentBalance", "agentPnL", "agentPoints", "openPositions", "activeMarkets"),
        *("portfolioValue", "unreadMessages", "recentEngagement", "reputationDelta"),
        *("followersGained", "positiveReactions", "informationSpread"),
    )
)


def to_step(index: int, step: LoggedStep, record: Mapping[str, Any]) -> Step:
    """Build the step at ``index``, which cannot fail once it has been checked."""
    known, extra = split_fields(record, _STEP)
    number, action = step.get("stepNumber"), step.get("action")
    state = renamed(known.get("environmentState"), _STATE)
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
    known, extra = split_fields(record, _CALL)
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
        extra=split_fields(record, _ACTION)[1],
    )
