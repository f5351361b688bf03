"""The settings of every command that plays a task, and the way from them to its problems."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self, get_args

from ratoon.backends.settings import ModelConfig
from ratoon.config.plugins import TASK_VARIANTS, TASKS, load_all, registered_task
from ratoon.config.settings import Mark, extended_by
from ratoon.core.episodes import Problem
from ratoon.core.errors import ConfigError, RatoonError, TaskError, describe
from ratoon.core.seeds import fingerprint
from ratoon.core.task import EventLoop, Metric, Split, Task
from ratoon.tasks.builder import BuildContext, ProblemsConfig, RewardConfig, RowsConfig, TaskBuilder
from ratoon.tasks.dataset import with_data_files
from ratoon.tasks.detection import Clues, check_parts, detected
from ratoon.tasks.judged import with_judge
from ratoon.tasks.logs.builder import LogsTaskConfig
from ratoon.tasks.own import OwnBuilder
from ratoon.tasks.user_code import TASK_CHOICES

BUILDERS: dict[str, type[TaskBuilder]] = load_all(TASKS | TASK_VARIANTS) | {
    "file.py:name": OwnBuilder
}


@extended_by(*BUILDERS.values(), without=Mark.TRAINING)
class TaskConfig(ProblemsConfig, RowsConfig, RewardConfig, LogsTaskConfig, ModelConfig):
    """The settings of all tasks, and of the model that plays them."""

    @classmethod
    def read(cls, settings: Mapping[str, Any], file: str | Path | None = None) -> Self:
        """Rows that are held in memory or on the hub are first written to a file."""
        settings = cls.overlay(cls.read_toml(Path(file)) if file else {}, settings)
        if "agent" in settings:
            settings.setdefault("task", "agent")
        return super().read(with_data_files(settings, cls.data_split(settings)))

    @classmethod
    def load(cls, file: Path) -> Self:
        """The settings that a run saved."""
        return cls.checked(cls.upgraded(cls.read_toml(file)))

    @staticmethod
    def upgraded(saved: Mapping[str, Any]) -> dict[str, Any]:
        """The settings of a saved run or suite, with any that its release did not have yet."""
        builder = BUILDERS[registered_task(saved.get("task")) or "file.py:name"]
        return {**builder.earlier_values, **saved}

    @staticmethod
    def data_split(settings: Mapping[str, Any]) -> str:
        """The split that ``data`` stands for, if it is a data set with several."""
        return "train"

    @property
    def builder(self) -> TaskBuilder:
        """The task's builder, with the settings that it takes."""
        return self.part(BUILDERS[self._builder_name()])

    def with_task(self) -> Self:
        """Work out the task from the data if none is named, and fill in its early defaults."""
        config = self.model_copy(update=detected(self.part(Clues)))
        if config.task is None:
            raise ConfigError(f"Say what to work on: --data FILE, or --task {TASK_CHOICES}.")
        return config.with_defaults(config.builder.early_defaults())

    def build_task(self, context: BuildContext) -> Task:
        """The task, with its files read. Settings that are for other tasks are refused."""
        chosen = self._builder_name()
        builder = self.part(BUILDERS[chosen])
        if isinstance(builder, OwnBuilder):
            context.code.task(str(self.task))  # a mistyped name is the first thing to mend
        # The store also holds suites and versions, so only the command knows if it is needed.
        for name in sorted(
            self.changed().keys() - {*BUILDERS[chosen].model_fields, "database_url"}
        ):
            if takers := [task for task, kind in BUILDERS.items() if name in kind.model_fields]:
                tasks = " or ".join(
                    [task for task in takers if task not in TASK_VARIANTS] or takers
                )
                besides = f", and not for {chosen}" if chosen in TASK_VARIANTS else ""
                self.refuse(f"it is for --task {tasks}{besides}", name)
        if builder.on_rows:
            check_parts(self.columns, self.task)
        return with_judge(builder.build(context), builder, self, context)

    def _builder_name(self) -> str:
        variants = (name for name in TASK_VARIANTS if self.part(BUILDERS[name]).replaces_task)
        return next(variants, registered_task(self.task) or "file.py:name")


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
    trained = {mark for problem in problems["train"] for mark in _overlap_keys(problem)}
    if seen := next((p for p in problems["test"] if trained.intersection(_overlap_keys(p))), None):
        raise TaskError(
            f"The test problem {seen.id}, or its family, is also among the training ones."
        )
    if not problems["test"]:
        raise TaskError("The task has no test problems, so nothing could be shown about it.")
    return problems


def _overlap_keys(problem: Problem) -> list[str]:
    """Keys that detect a test problem in training. A problem that is only a seed has none."""
    marks = [problem.family] if problem.family else []
    if content := problem.row or problem.demonstration:
        marks.append(fingerprint([problem.id, content]))
    return marks
