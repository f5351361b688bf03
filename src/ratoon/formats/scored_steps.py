"""Scored JSONL: a task and the steps that an agent took, of which the last holds the answer."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field, TypeAdapter

from ratoon.core.chats import Chat
from ratoon.formats.messages import Content
from ratoon.formats.validation import validate


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("is empty")
    return text


_Text = Annotated[Content, AfterValidator(_not_blank)]


class _Parameters(BaseModel):
    text: _Text


class _Action(BaseModel):
    parameters: _Parameters


class _LastStep(BaseModel):
    action: _Action


class _Metadata(BaseModel):
    task: _Text


class _Trajectory(BaseModel):
    metadata: _Metadata
    steps: list[Any] = Field(min_length=1)
    is_scored: bool | None = Field(default=None, alias="isScored")


_TRAJECTORY = TypeAdapter(_Trajectory)
_LAST_STEP = TypeAdapter(_LastStep)


def split_scored_steps(fields: dict[str, Any]) -> tuple[Chat, dict[str, Any]]:
    """Give the chat and the other fields, among which a score stays only if ``isScored``."""
    trajectory = validate(_TRAJECTORY, fields)
    last = validate(_LAST_STEP, trajectory.steps[-1], f"steps[{len(trajectory.steps) - 1}]")
    question = {"role": "user", "content": trajectory.metadata.task}
    answer = {"role": "assistant", "content": last.action.parameters.text}
    dropped = {"steps"} if trajectory.is_scored else {"steps", "score"}
    return Chat((question, answer)), {key: fields[key] for key in fields if key not in dropped}
