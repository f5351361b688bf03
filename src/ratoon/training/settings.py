"""The settings of `train`: the run's own, and those of every registered algorithm and extension."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import Field, create_model

from ratoon.backends.settings import TuningConfig
from ratoon.config.plugins import ALGORITHMS, EXTENSIONS, load_all, registered_task
from ratoon.config.settings import (
    Count,
    CountOrZero,
    Mark,
    Needs,
    NonNegative,
    Positive,
    Settings,
    Share,
    YieldsTo,
    extended_by,
)
from ratoon.core.errors import ConfigError
from ratoon.rewards.builder import RoleConfig
from ratoon.tasks.builder import TakesRubric
from ratoon.tasks.logs.builder import LogsTaskConfig
from ratoon.tasks.settings import BUILDERS, TaskConfig
from ratoon.training.algorithms.base import Algorithm, PlayConfig
from ratoon.training.extension import Extension

PER_STAGE = {
    "steps": (Count, "Steps", ("steps", "epochs")),
    "batch_size": (Count, "The batch size", ("batch_size",)),
    "lr": (Positive, "The learning rate", ("lr",)),
}
"""The settings that each stage has of its own, and the general ones that override them."""

_ALGORITHMS: dict[str, type[Algorithm]] = load_all(ALGORITHMS)
_EXTENSIONS: list[type[Extension]] = [*load_all(EXTENSIONS).values()]


def _with_stage_settings(stage: str, algorithm: type[Algorithm]) -> type[Settings]:
    fields: dict[str, Any] = {}
    for name, (kind, words, general) in PER_STAGE.items():
        usual = algorithm.defaults.get(name)
        default = "it suits the data and the hardware" if usual is None else f"{usual:g}"
        field = Field(
            None, description=f"{words} of the {stage} stage alone. By default {default}."
        )
        fields[f"{stage}_{name}"] = Annotated[kind | None, YieldsTo(general)], field
    return create_model(algorithm.__name__, __base__=algorithm, __doc__=algorithm.__doc__, **fields)


STAGE_CONFIGS = {name: _with_stage_settings(name, kind) for name, kind in _ALGORITHMS.items()}
"""All the settings of each stage."""


class TeacherConfig(Settings):
    """A teacher, which gives the answers that are missing, or is distilled."""

    teacher: Annotated[str, Field(pattern=r"\S")] | None = None
    """A hub name, a model's or a run's folder, a version in the registry, or URL#MODEL."""
    teacher_limit: Annotated[Count | None, Needs("teacher")] = None
    """Answer at most this many training problems. By default all rows, or 1,000 seeded ones."""
    teacher_temperature: Annotated[NonNegative, Needs("teacher")] = 0.0
    """The temperature of the teacher's answers."""
    teacher_concurrency: Annotated[Count, Needs("teacher"), Mark.MAY_CHANGE] = 8
    """Requests that the teacher's endpoint gets at once."""
    test_by_teacher: Annotated[bool, Needs("teacher")] = False
    """For a task of your own that gives no reward: test how close the model is to the teacher."""


@extended_by(*STAGE_CONFIGS.values(), *BUILDERS.values(), *_EXTENSIONS)
class TrainConfig(TeacherConfig, PlayConfig, TaskConfig, TuningConfig):
    """How a run trains, and what it keeps."""

    output: Annotated[Path | None, Mark.MAY_CHANGE] = None
    """The run's folder. By default a new one in ./runs."""
    steps: Annotated[Count | None, YieldsTo(("epochs",))] = None
    """Steps in each stage."""
    epochs: Annotated[Positive | None, YieldsTo(("steps",))] = None
    """Passes over the training problems in each stage, in place of steps."""
    batch_size: Count | None = None
    """Problems in a step."""
    lr: Positive | None = None
    """The peak learning rate."""
    lr_scheduler: Literal["cosine", "linear", "constant"] = "cosine"
    """How the learning rate decays."""
    warmup_steps: CountOrZero | None = None
    """By default a tenth of the stage, and at most 10."""
    min_lr: NonNegative = 0.0
    """What the learning rate decays towards."""
    max_grad_norm: NonNegative = 1.0
    """Clip the gradient to this norm. 0 for no clipping."""
    weight_decay: NonNegative = 0.0
    """Decoupled from the gradient, as in AdamW."""
    mode: Literal["offline", "online", "hybrid"] | None = None
    """Learn from logs, by playing the task, or both. By default only --task logs is offline."""
    hybrid_online_ratio: Share | None = None
    """The share of live groups in hybrid training. By default HYBRID_ONLINE_RATIO, or 0.2."""
    eval_temperature: NonNegative = 0.0
    """The temperature of answers drawn for scoring. 0 takes the likeliest token."""
    save_every: Annotated[Count, Mark.MAY_CHANGE] = 10
    """Steps between checkpoints."""
    keep_checkpoints: Annotated[Count, Mark.MAY_CHANGE] = 3
    """How many of the latest to keep, besides the best on validation."""
    validate_every: Annotated[CountOrZero | None, Mark.MAY_CHANGE] = None
    """Steps between validations, or 0 for none. By default a third of the stage, at least 10."""

    @property
    def extensions(self) -> list[Extension]:
        return [self.part(kind) for kind in _EXTENSIONS]

    @property
    def adds_logs(self) -> bool:
        """Whether the run reads logs besides its task."""
        return self.mode in ("offline", "hybrid") and self.task != "logs"

    def algorithm(self, stage: str) -> Algorithm:
        return self.part(_ALGORITHMS[stage])

    def of_stage(self, stage: str, name: str) -> Any:
        """A stage's ``steps``, ``batch_size`` or ``lr``."""
        return getattr(self, f"{stage}_{name}") or getattr(self, name)

    def validation_interval(self, stage: str) -> int:
        """The steps between a stage's validations, or 0 for none."""
        usual = max(math.ceil(self.of_stage(stage, "steps") / 3), 10)
        return usual if self.validate_every is None else self.validate_every

    def without_logs(self) -> Self:
        """The live task's settings, without those such as ``data`` that describe the added logs."""
        if not self.adds_logs:
            return self
        shared = {
            "eval_data",
            *(RoleConfig.model_fields if isinstance(self.builder, RoleConfig) else ()),
        }
        if self.rubric and isinstance(self.builder, TakesRubric):
            shared |= {*TakesRubric.model_fields, "database_url"}
        return self.part(type(self), without={*LogsTaskConfig.model_fields, "reward"} - shared)

    def check_consistent(self) -> None:
        """Refuse settings that cannot go together."""
        if self.steps and self.epochs:
            raise ConfigError("Give --steps or --epochs, not both.")
        if "teacher" in self.signals and not self.teacher:
            raise ConfigError(f"--method {self.method} needs --teacher, the model to learn from.")
        if registered_task(self.task) not in (None, "agent"):
            self.refuse("it is for a task of your own", "test_by_teacher")
        self.check_needs()
        self.check_tuning()
        self.builder.check_run(self)
        for stage in _ALGORITHMS:
            self.algorithm(stage).check()

    def to_toml(self) -> str:
        """The settings as TOML, without ``output``, so that the file can start a new run."""
        if self.database_url:
            from ratoon.store.database import parse_url

            parse_url(self.database_url)  # a malformed URL could hide its password from saved()
        try:
            return tomli_w.dumps(self.model_copy(update={"output": None}).saved())
        except TypeError as error:
            raise ConfigError(f"--chat-template-args cannot be saved as TOML: {error}") from error
