"""The interface that builds a task from settings, and the settings that several tasks share."""

import re
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

from ratoon.config.plugins import ALGORITHMS, load
from ratoon.config.settings import Count, Ends, Limits, Mark, Needs, Repeatable, Settings
from ratoon.core.episodes import Problem
from ratoon.core.progress import Progress
from ratoon.core.task import EventLoop, Metric, Task
from ratoon.formats.rows import Record
from ratoon.market import Scenario
from ratoon.rewards.builder import RubricConfig
from ratoon.tasks.dataset import Files
from ratoon.tasks.user_code import TASK_CHOICES, UserCode, reward_text, task_text

if TYPE_CHECKING:
    MethodName = str
else:
    MethodName = Literal[(*ALGORITHMS, *(f"sft+{name}" for name in ALGORITHMS if name != "sft"))]

TaskName = Annotated[str | None, PlainValidator(task_text)]
Signal = Literal["demonstrations", "pairs", "rewards", "teacher"]
"""What an algorithm learns from."""


def _from_pairs(value: Any) -> Any:
    """Read ``text=body,label=topic``, which is how columns are typed."""
    if not isinstance(value, str):
        return value
    pairs = [pair.split("=", 1) for pair in re.split(r"[,\s]+(?=\w+\s*=)", value.strip())]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError("write each as part=column, such as text=body,label=topic")
    return {part.strip().lower(): column.strip() for part, column in pairs}


def _split_at_commas(labels: tuple[str, ...]) -> tuple[str, ...]:
    """Labels that hold commas can be given one by one."""
    given = labels[0].split(",") if len(labels) == 1 else labels
    return tuple(" ".join(label.split()) for label in given if label.strip())


class ProblemsConfig(Settings):
    """Which task, and how it is learned and tested."""

    LISTED_FIRST = True

    task: Annotated[TaskName, Mark.MAY_MOVE] = Field(
        None, description=f"{TASK_CHOICES}. By default, what the data holds."
    )
    method: MethodName | None = None
    """How the task is learned, which can decide its score. By default the task's choice."""
    split_seed: int = 0
    """Decides which rows are held out."""
    eval_size: Count | None = None
    """Score at most this many held-out problems."""
    reward_range: Annotated[Ends | None, Mark.MAY_CHANGE, Mark.MAY_MOVE] = None
    """The least and the most that a score can be, such as 0 1. Few problems then suffice."""

    @property
    def stages(self) -> list[str]:
        """The algorithms of ``method``, in order."""
        return self.method.split("+") if self.method else []

    @property
    def signals(self) -> list[Signal]:
        """What each stage learns from."""
        return [load(ALGORITHMS, stage).learns_from for stage in self.stages]


class DataConfig(Settings):
    """The data."""

    LISTED_FIRST = True

    data: Path | None = None
    """Rows as CSV, JSONL, Parquet or hf:NAME, or a file or folder of logs in place of the store."""
    eval_data: Path | None = None
    """Held-out rows. Without them, a share of the data is held out."""


class RowsConfig(DataConfig):
    """The data."""

    # A resume may change this and min_score, since it compares the problems that they lead to.
    columns: Annotated[dict[str, str], BeforeValidator(_from_pairs), Mark.MAY_CHANGE] = Field(
        default_factory=dict
    )
    """The data's own names: text=body,label=topic or prompt=asked,response=said."""


class RatingConfig(Settings):
    """The data."""

    min_score: Annotated[float, Mark.MAY_CHANGE] = 0.7
    """Leave out rows that have a score below this."""


class RewardConfig(Settings):
    """The data."""

    reward: Annotated[
        tuple[Annotated[str, PlainValidator(reward_text)], ...], Repeatable, Mark.MAY_MOVE
    ] = ()
    """For chat and logs: file.py:name, or file.py:name:weight. May be repeated."""


class TakesRubric(RubricConfig):
    """A builder that also inherits this has its task scored by a judge, given a rubric."""


class LabelsConfig(Settings):
    """The data."""

    labels: Annotated[
        tuple[str, ...],
        AfterValidator(_split_at_commas),
        Repeatable,
        Mark.TRAINING,
        Needs("teacher"),
    ] = ()
    """For classify: what a teacher may label texts as, such as spam,ham, besides the file's own."""


class ConstrainConfig(Settings):
    """Which task, and how it is learned and tested."""

    constrain: bool = True
    """Hold replies to the task's labels, or to the actions that are open in trading."""


@dataclass(frozen=True)
class BuildContext:
    """What building a task needs besides its settings."""

    loop: EventLoop
    progress: Progress
    code: UserCode = field(default_factory=UserCode)
    is_training: bool = False
    has_teacher: bool = False
    """Rows may lack an answer."""
    only_test: bool = False
    """All of the data is to be held out."""
    pinned: Mapping[str, float | None] = field(default_factory=dict)
    """The trajectories that a resumed run began with, and the rewards that they had then."""
    only: Collection[str] = ()
    """If not empty, the ids of the trajectories that a new run uses, whatever their age."""
    ask_judge: bool = True
    """False in a dry run, which assumes that the judge would give distinct scores."""
    held_out: Collection[str] | None = None
    """If set, the scenarios that a live task tests on. Logs of all others are trained on."""


@dataclass(frozen=True)
class SavedProblems:
    """What a saved suite keeps of its task."""

    metric: Metric
    problems: tuple[Problem, ...]
    scenarios: tuple[Scenario, ...]
    """The worlds that trading problems name."""


class TaskBuilder(ProblemsConfig):
    """Builds a task from its fields, which are the settings that the task takes.

    A setting that only other tasks take is refused.
    """

    limits: ClassVar[Limits | None] = None
    """The settings of a run that the task fixes."""
    on_rows: ClassVar[bool] = False
    """It learns from its own rows, and has no world in which logs could be tested."""
    earlier_values: ClassVar[Mapping[str, Any]] = {}
    """For a setting that is newer than some saved runs and suites, the value that those had."""
    shares_world: ClassVar[bool] = False
    """A server makes its worlds, so they cannot be saved, and are played only by the run."""

    @abstractmethod
    def build(self, context: BuildContext) -> Task:
        """The task, with its files read."""

    def reopen(self, saved: SavedProblems, context: BuildContext) -> Task:
        """A task that can play and score a suite's problems, whose data may be gone."""
        return self.build(context)

    def scenarios(self, task: Task, problems: Sequence[Problem]) -> tuple[Scenario, ...]:
        """The worlds that a suite must keep with these problems."""
        return ()

    def rules(self, saved: SavedProblems) -> str:
        """A fingerprint of whatever scores a suite and is neither in it nor the user's code."""
        return ""

    def early_defaults(self) -> dict[str, Any]:
        """The defaults that decide what is read, and so cannot wait for `Task.defaults`."""
        return {}

    def check_run(self, config: Any) -> None:
        """Refuse settings of a training run, given whole, that do not suit the task."""

    @property
    def has_data(self) -> bool:
        """Whether the problems come from the user's files."""
        return "data" in self.stated()

    @property
    def reads_store(self) -> bool:
        return False

    @property
    def replaces_task(self) -> bool:
        """For a builder in ``TASK_VARIANTS``: whether the settings select it over ``--task``."""
        return False

    @staticmethod
    def recognises(item: Record | str) -> bool:
        """Whether a record, or a chat's answer, shows that a file is for this task."""
        return False


class RowsBuilder(TaskBuilder, RowsConfig):
    """Builds a task whose problems are the rows of the user's files."""

    def files(self, context: BuildContext) -> Files | None:
        if context.only_test:
            return Files(None, self.data, columns=self.columns)
        if self.data or self.eval_data:
            return Files(self.data, self.eval_data, self.split_seed, self.columns)
        self.refuse("it is for a file of rows", "columns")
        return None
