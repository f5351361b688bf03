"""Other shapes as episodes: ART rows, scored chats, scored answers and ``tj-*.json`` stages."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter
from typing_extensions import TypedDict

from ratoon.core.episodes import is_imitated
from ratoon.core.errors import DataError
from ratoon.core.validation import validate
from ratoon.formats.chats import to_chat_row
from ratoon.formats.log_episodes import as_object, content_id, logged_prompt
from ratoon.formats.log_schema import CALL, Amount, Object
from ratoon.formats.rows import Record
from ratoon.formats.scores import to_score

_NUMBER: TypeAdapter[float | None] = TypeAdapter(Amount)
_OBJECT: TypeAdapter[dict[str, Any] | None] = TypeAdapter(Object)
_MADE_UP_ANSWER = re.compile(r"I will (.*)\.\n(?:Reasoning: [\s\S]*\n)?Parameters: \{.*\}")


def is_art_row(record: Mapping[str, Any]) -> bool:
    """Whether a record is a conversation that a trajectory logger exported."""
    return "messages" in record and "trajectoryId" in as_object(record.get("metadata"))


def art_episode(record: Mapping[str, Any]) -> dict[str, Any]:
    """One step per assistant turn, since the exporter joins independent calls into one chat."""
    validate(CALL, {"messages": record["messages"]})
    metadata = record["metadata"]
    messages = logged_prompt(None, None, record["messages"])
    system = [message for message in messages[:1] if message["role"] == "system"]
    steps: list[dict[str, Any]] = []
    asked: list[dict[str, Any]] = []
    for message in messages[len(system) :]:
        if message["role"] != "assistant":
            asked.append(message)
            continue
        if made_up := _MADE_UP_ANSWER.fullmatch(message["content"]):
            steps.append({"action": {"actionType": made_up[1]}})
        else:
            steps.append({"llmCalls": [_call(system + asked, message)]})
        asked = []
    context = as_object(metadata.get("environmentContext"))
    if steps and context.get("initialPnL") is not None:
        steps[0]["environmentState"] = {"agentPnL": context["initialPnL"]}
    actions = context.get("actionsTaken")
    if isinstance(actions, list) and len(actions) == len(steps):
        for step, action in zip(steps, actions, strict=True):
            step["action"] = {"actionType": action}
    metrics = validate(_OBJECT, record.get("metrics"), "metrics")
    return {
        **{name: metadata.get(name) for name in ("trajectoryId", "agentId", "scenarioId")},
        **{name: record[name] for name in record if name not in ("messages", "reward")},
        "totalReward": validate(_NUMBER, record.get("reward"), "reward"),
        "metrics": as_object(metadata.get("metrics")) | as_object(metrics),
        "steps": steps,
    }


def chat_episode(record: Mapping[str, Any]) -> dict[str, Any]:
    """One step per assistant turn. Chats with the same first prompt share a scenario.

    A turn that is marked as context only is a step without a call, so that nothing learns from it.
    """
    row = to_chat_row(Record(dict(record), ""))
    messages = list(row.chat.messages)
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not answers:
        raise DataError("has a prompt but no answer, so it records nothing that an agent did")
    calls = {
        index: [_call(messages[:index], message) | {"tools": list(row.chat.tools)}]
        for index, message in enumerate(messages)
        if is_imitated(message)
    }
    reward = validate(_NUMBER, row.fields.get("reward"), "reward")
    return {
        "scenarioId": _scenario(messages[: answers[0]]),
        **row.fields,
        "trajectoryId": content_id(record),
        "totalReward": row.score if reward is None else reward,
        "steps": [{"llmCalls": calls.get(index, [])} for index in answers],
    }


def with_scored_answer(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """Add a call to a scored task's last step, from its task and answer. Leave others unchanged."""
    match record:
        case {
            "metadata": {"task": str(task)},
            "steps": [*earlier, {"action": {"parameters": {"text": str(text)}}} as last],
        } if not any(map(_has_calls, record["steps"])):
            score = to_score(record.get("score")) if record.get("isScored") else None
            answered = {**last, "llmCalls": [{"userPrompt": task, "response": text}]}
            defaults = {"scenarioId": _scenario(task), "totalReward": score, "aiJudgeReward": score}
            return {**defaults, **record, "steps": [*earlier, answered]}
    return record


def _has_calls(step: Any) -> bool:
    return any(map(as_object(step).get, ("llmCalls", "llm_calls")))


def _scenario(prompt: Any) -> str:
    return f"prompt-{content_id(prompt)}"


def _call(prompt: list[dict[str, Any]], answer: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "messages": prompt,
        "response": answer["content"],
        "toolCalls": answer.get("tool_calls"),
        "reasoning": answer.get("reasoning_content"),
    }


class _Stage(TypedDict, total=False):
    kind: str
    startedAt: Any
    model: Object
    tool: Object


_STAGES = TypeAdapter(list[_Stage])


def stages_episode(record: Mapping[str, Any]) -> dict[str, Any]:
    """A step for each stage that called a model or ran a tool."""
    metrics = validate(_OBJECT, record.get("metrics"), "metrics") or {}
    ending = {"finalStatus": "error"} if record.get("status") == "errored" else {}
    stages = enumerate(validate(_STAGES, record["stages"], "stages"))
    return {
        **{name: record[name] for name in record if name != "stages"},
        "startTime": record.get("startedAt"),
        "endTime": record.get("endedAt"),
        "metrics": metrics | ending,
        "steps": [_step(n, one) for n, one in stages if one.get("model") or one.get("tool")],
    }


def _step(number: int, stage: _Stage) -> dict[str, Any]:
    step: dict[str, Any] = {"stepNumber": number, "timestamp": stage.get("startedAt")}
    if model := stage.get("model"):
        names = {"userPrompt": model.get("prompt"), "model": model.get("modelName")}
        call = model | names | {"purpose": stage.get("kind")}
        validate(CALL, call, f"stages[{number}].model")
        step["llmCalls"] = [call]
    if tool := stage.get("tool"):
        step["action"] = tool | {"actionType": tool.get("name"), "parameters": tool.get("args")}
    return step
