"""One logged trajectory in the form in which it is kept, and which of its calls are examples."""

import reprlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from ratoon.core.episodes import Chat, Message
from ratoon.core.errors import NEWER, DataError
from ratoon.core.trajectories import Call, Step, Trajectory
from ratoon.formats.json_text import parse_json, to_json
from ratoon.formats.log_calls import GATHERED, calls_episode, is_call
from ratoon.formats.log_chats import (
    art_episode,
    chat_episode,
    is_art_row,
    stages_episode,
    with_scored_answer,
)
from ratoon.formats.log_eliza import HOW_TO_EXPORT, is_row, is_summary, is_unfinished, row_episode
from ratoon.formats.log_episodes import STEPS_FIELDS, Checked, as_object, check_episode

GIVEN_ID = "ratoon_id"
"""The field in which Ratoon stores a record's id when that differs from its content hash."""

_HINDSIGHT_FIELDS = {
    *("trueProbabilities", "actualOutcomes", "futureOutcomes", "gameKnowledge", "hiddenVariables"),
    *("finalPnL", "finalBalance"),
}

_RECORDER_PARAMETERS = {"archetype", "state", "pnlChange", "initialPnL", "finalPnL"}
"""Parameters that a recorder adds to the agent's own."""

REDACTED = "[redacted]"
"""What ElizaOS exports in place of every prompt and answer, unless told to include them."""


@dataclass(frozen=True, kw_only=True)
class Logged:
    """A validated record, with the fields of its `Trajectory` that are used to select it."""

    text: str = field(repr=False)
    """The record as it was logged, on one line of JSON: keep or export this to lose nothing.

    NUL and half surrogate pairs occur in it only as escapes, so any database takes it as text.
    """
    origin: str
    id: str
    agent_id: str
    window_id: str
    scenario_id: str | None
    archetype: str | None
    start: datetime | None
    end: datetime | None
    step_count: int
    total_reward: float | None
    final_pnl: float | None
    is_training_data: bool
    is_evaluation: bool
    is_unfinished: bool = False
    """Whether the agent was still at work, so that a later record will have the same id."""

    @cached_property
    def trajectory(self) -> Trajectory:
        """The whole trajectory, built on first use."""
        return parse_trajectory(self.text)


def parse_trajectory(text: str) -> Trajectory:
    """The trajectory of a `Logged.text`. Half a surrogate pair becomes U+FFFD in it."""
    return _check(parse_json(text, mend=True)).build()


def to_trajectory(record: Mapping[str, Any], origin: str = "") -> Trajectory:
    """Convert one parsed record of any shape, such as a row of Babylon's table.

    Times may be ``datetime`` objects, which are in UTC if they have no zone.

    Raises:
        DataError: The record is broken. The error names ``origin`` and the field.
    """
    try:
        return parse_trajectory(to_json(dict(record)))
    except DataError as error:
        raise DataError(error.problem, origin, error.field) from None


def to_logged(text: str, record: Mapping[str, Any], origin: str) -> Logged:
    """Validate ``record``, the parsed form of ``text``, or raise a ``DataError`` with the field."""
    checked = _check(record)
    outline = checked.outline
    return Logged(
        text="".join(map(str.strip, text.split("\n"))) if "\n" in text else text.strip(),
        origin=origin,
        id=outline.id,
        agent_id=outline.agent_id,
        window_id=outline.window_id,
        scenario_id=outline.scenario_id,
        archetype=outline.archetype,
        start=outline.start,
        end=outline.end,
        step_count=len(checked.steps),
        total_reward=outline.total_reward,
        final_pnl=outline.final_pnl,
        is_training_data=outline.is_training_data,
        is_evaluation=outline.is_evaluation,
        is_unfinished=is_unfinished(record),
    )


def with_id(logged: Logged, identity: str) -> Logged:
    """The record with this id, which is stored in `GIVEN_ID` unless it is the record's own."""
    if identity == logged.id:
        return logged
    text = f'{logged.text[:-1]},"{GIVEN_ID}":{to_json(identity)}}}'
    return to_logged(text, parse_json(text, mend=True), logged.origin)


def _check(record: Mapping[str, Any]) -> Checked:
    if GIVEN_ID not in record:
        return check_episode(_as_episode(record))
    episode = _as_episode({name: record[name] for name in record if name != GIVEN_ID})
    return check_episode({**episode, "trajectoryId": record[GIVEN_ID]})


def _as_episode(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """Recognise a record's format, and convert it to the episode layout."""
    if isinstance(inner := record.get("trajectory"), dict):
        # The calls beside the trajectory repeat those in its steps.
        repeated = ("trajectory", "llmCalls", "llm_calls")
        return {name: record[name] for name in record if name not in repeated} | inner
    if is_row(record):
        return row_episode(record)
    if any(name in record for name in STEPS_FIELDS):
        return with_scored_answer(record)
    if record.get("format") == GATHERED:
        return calls_episode(record.get("calls"))
    if str(record.get("format")).startswith(GATHERED.removesuffix("1")):
        raise DataError(NEWER)
    if is_call(record):
        return calls_episode([record])
    if is_art_row(record):
        return art_episode(record)
    if "chosen" in record and "rejected" in record:
        raise DataError("is a preference pair and not a log; train on it with --method dpo")
    if "messages" in record or "prompt" in record:
        return chat_episode(record)
    if "stages" in record:
        return stages_episode(record)
    if is_summary(record):
        raise DataError(f"only counts a trajectory's calls; {HOW_TO_EXPORT}")
    if "trajectoryId" in record or "trajectory_id" in record:
        return record
    found = reprlib.repr(list(record))
    raise DataError(
        f"needs 'steps', 'stepsJson', 'messages' or 'prompt', but its fields are {found}"
    )


class CallExample(NamedTuple):
    """A chat that ends with the agent's answer, and where in its trajectory it comes from."""

    step: int
    """An index into the trajectory's ``steps``."""
    call: int | None
    """An index into the step's ``calls``, or None for a rendered step, which has none."""
    chat: Chat


def calls_of(
    trajectory: Trajectory,
    *,
    purposes: Collection[str] = (),
    max_steps: int | None = None,
    render_steps: bool = False,
    think: bool = False,
) -> Iterator[CallExample]:
    """Yield each call that has a prompt and an answer, with the prompt as it was recorded.

    Args:
        trajectory: The episode.
        purposes: Take only calls with one of these purposes. By default all.
        max_steps: Take at most this many steps, from the end.
        render_steps: For a finished step without calls, make up one whose purpose is ``action``.
            Its prompt is the state before the action, and its answer is the action as JSON.
        think: Put the recorded reasoning before the answer, in a think block.
    """
    wanted = {purpose.strip().lower() for purpose in purposes}
    first = max(len(trajectory.steps) - max_steps, 0) if max_steps else 0
    for step_index, step in enumerate(trajectory.steps[first:], first):
        calls: list[tuple[int | None, Call]] = list(enumerate(step.calls))
        if render_steps and not calls and (rendered := _rendered(step)):
            calls = [(None, rendered)]
        for call_index, call in calls:
            if (not wanted or call.purpose in wanted) and _is_complete(call):
                chat = Chat((*call.messages, _answer(call, think)), call.tools)
                yield CallExample(step_index, call_index, chat)


def _is_complete(call: Call) -> bool:
    asked = any(message["content"].strip() for message in call.messages)
    details = as_object(call.extra.get("responseDetails")) or call.extra
    is_answer = call.response != REDACTED and details.get("finishReason") != "error"
    return asked and is_answer and bool(call.response.strip() or call.tool_calls)


def _answer(call: Call, think: bool) -> Message:
    content, reasoning = call.response, (call.reasoning or "").strip()
    if think and reasoning and "</think>" not in content:
        content = f"<think>\n{reasoning}\n</think>\n\n{content}"
    answer: Message = {"role": "assistant", "content": content}
    return answer | {"tool_calls": list(call.tool_calls)} if call.tool_calls else answer


def _rendered(step: Step) -> Call | None:
    state = {
        name: value
        for name, value in step.state.items()
        if name not in _HINDSIGHT_FIELDS and name != "timestamp"
    }
    if step.action is None or step.action.type == "pending" or not state:
        return None
    chosen = {k: v for k, v in step.action.parameters.items() if k not in _RECORDER_PARAMETERS}
    prompt = f"Your state: {to_json(state)}\nChoose your next action, and answer in JSON."
    return Call(
        messages=({"role": "user", "content": prompt},),
        response=to_json({"action": step.action.type} | chosen),
        reasoning=step.action.reasoning,
    )
