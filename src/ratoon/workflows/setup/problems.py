"""Checking a task's problems before anything is learned from them."""

from collections.abc import Sequence
from typing import get_args

from ratoon.core.episodes import Problem
from ratoon.core.errors import RatoonError, TaskError, describe
from ratoon.core.event_loop import EventLoop
from ratoon.core.seeds import fingerprint
from ratoon.core.task import Metric, Split, Task


def checked_problems(task: Task, loop: EventLoop) -> dict[Split, Sequence[Problem]]:
    """A task's problems, once the task has passed its own check."""
    try:
        problems: dict[Split, Sequence[Problem]] = {
            split: list(task.problems(split)) for split in get_args(Split)
        }
        loop.run(task.check())
    except RatoonError:
        raise
    except Exception as error:
        raise TaskError(f"The task failed: {describe(error)}") from error
    if not all(isinstance(p, Problem) for listed in problems.values() for p in listed):
        raise TaskError("A task's problems() must return ratoon.Problem objects.")
    if task.metric not in get_args(Metric):
        raise TaskError(f"A task's metric is one of {get_args(Metric)}, not {task.metric!r}.")
    trained = {mark for problem in problems["train"] for mark in _marks(problem)}
    if seen := next((p for p in problems["test"] if trained.intersection(_marks(p))), None):
        raise TaskError(
            f"The test problem {seen.id}, or its family, is also among the training ones."
        )
    if not problems["test"]:
        raise TaskError("The task has no test problems, so nothing could be shown about it.")
    return problems


def _marks(problem: Problem) -> list[str]:
    """What shows that two problems are the same. One with no content is only its seed."""
    marks = [problem.family] if problem.family else []
    if content := problem.row or problem.demonstration:
        marks.append(fingerprint([problem.id, content]))
    return marks
