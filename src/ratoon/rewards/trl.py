"""Calling a reward function as TRL's `GRPOTrainer` does."""

import copy
import inspect
import math
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, SupportsFloat

from ratoon.core.episodes import Episode, as_reward
from ratoon.core.errors import TaskError

_TRL_PARAMETERS = {"prompts", "completions", "completion_ids"}


@dataclass(frozen=True)
class Clock:
    """How far a stage of training has come."""

    step: int = 0
    steps: int = 1
    batch_size: int = 0


_CLOCK: ContextVar[Clock | None] = ContextVar("clock", default=None)


def clock() -> Clock:
    """The training progress. It is step 0 outside a step, so held-out scores stay comparable."""
    return _CLOCK.get() or Clock()


@contextmanager
def at(time: Clock) -> Iterator[None]:
    """Set the `clock` for the episodes that are played meanwhile."""
    token = _CLOCK.set(time)
    try:
        yield
    finally:
        _CLOCK.reset(token)


def is_trl(function: Callable[..., object]) -> bool:
    """Whether a function has TRL's signature, and not ``(messages, reply, row)`` by any names."""
    signature = inspect.signature(function)
    named = not _TRL_PARAMETERS.isdisjoint(signature.parameters)
    open_ended = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    try:
        signature.bind("messages", "reply", "row")
    except TypeError:
        return named or open_ended
    return named and open_ended


def arguments(row: Mapping[str, Any], episodes: Sequence[Episode], size: int) -> dict[str, Any]:
    """What TRL would pass for a group's answers to a row, in a training set of ``size`` rows."""
    from transformers import TrainerState  # which takes seconds

    # TRL's functions look for the reasoning's tags themselves, so they get the text as written.
    texts = [e.turns[-1].written or e.messages[-1]["content"] for e in episodes]
    replies = [e.messages[-1] | {"content": text} for e, text in zip(episodes, texts, strict=True)]
    is_text = row.get("is_text")
    columns = dict.fromkeys(row.get("columns", ())) | {"tools": [*row["tools"]]} | row["fields"]
    columns["prompts"] = row["messages"][-1]["content"] if is_text else [*row["messages"]]
    given = {name: [copy.deepcopy(value) for _ in episodes] for name, value in columns.items()}
    given["completions"] = texts if is_text else [[reply] for reply in copy.deepcopy(replies)]
    if all(episode.turns[-1].tokens for episode in episodes):  # an endpoint gives none
        given["completion_ids"] = [[*episode.turns[-1].tokens] for episode in episodes]

    now = clock()
    epochs_a_step = now.batch_size / max(size, 1)
    state = TrainerState(
        global_step=now.step,
        max_steps=now.steps,
        epoch=now.step * epochs_a_step,
        num_train_epochs=max(math.ceil(now.steps * epochs_a_step), 1),
    )
    return given | {"trainer_state": state}


async def call(
    function: Callable[..., Any], given: Mapping[str, Any], logged: dict[str, float]
) -> list[float | None]:
    """A score or ``None`` for each completion. What the function logs is added to ``logged``.

    Its ``log_metric`` values become parts of the outcome. Its ``log_extra`` calls are ignored.
    """

    def log_metric(name: str, value: float) -> None:
        if math.isfinite(value):
            logged[name] = float(value)

    offered = {**given, "log_metric": log_metric, "log_extra": lambda column, values: None}
    parameters = inspect.signature(function).parameters
    if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        offered = {name: value for name, value in offered.items() if name in parameters}
    for name, parameter in parameters.items():
        is_needed = parameter.default is parameter.empty and parameter.kind in (
            parameter.POSITIONAL_OR_KEYWORD,
            parameter.KEYWORD_ONLY,
        )
        if is_needed and name not in offered:
            raise TaskError(f"it takes {name!r}, and there are only {', '.join(given)}")

    scores = function(**offered)
    if inspect.isawaitable(scores):
        scores = await scores
    scores = scores.tolist() if hasattr(scores, "tolist") else scores
    count = len(given["completions"])
    if not isinstance(scores, list | tuple) or len(scores) != count:
        raise TaskError(
            f"it must return a list with a score for each of its {count} completions, "
            f"not {reprlib.repr(scores)}"
        )
    return [None if _is_missing(score) else as_reward(score) for score in scores]


def _is_missing(score: object) -> bool:
    """TRL turns ``None`` into NaN, so the two mean the same."""
    return score is None or (isinstance(score, SupportsFloat) and math.isnan(score))
