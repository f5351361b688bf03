"""Everything about a run that can be settled before the model loads."""

import copy
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ratoon.backends.model import ModelSetup
from ratoon.config.plugins import ALGORITHMS
from ratoon.config.settings import flag
from ratoon.core.episodes import Group, Problem, Recording
from ratoon.core.errors import ConfigError, DataError
from ratoon.core.progress import Progress
from ratoon.core.seeds import fingerprint
from ratoon.core.task import DIVERGENCE, Split, Task
from ratoon.evaluation.evaluator import RECORDED_METRICS
from ratoon.evaluation.trained_on import as_held_out, leaks, marks_of, read_trained_on, unseen
from ratoon.formats.labelled import label_key
from ratoon.rollout.replay import demonstrate, replay
from ratoon.store.provenance import trajectory_marks
from ratoon.tasks.builder import BuildContext
from ratoon.tasks.classify import LabelledTask
from ratoon.tasks.judged import JudgedTask
from ratoon.tasks.logs.task import LogsTask
from ratoon.tasks.settings import checked_problems
from ratoon.training import fitting
from ratoon.training.algorithms.grpo import Grpo
from ratoon.training.defaults import (
    fixed_settings,
    logs_builder,
    run_defaults,
    warn_of_overruled,
    warn_of_unused,
    with_mode_defaults,
)
from ratoon.training.settings import PER_STAGE, TrainConfig

if TYPE_CHECKING:
    from ratoon.evaluation.sides import Side
    from ratoon.training.imitation import OnMiss, Taught
    from ratoon.training.teacher import LocalTeacher

logger = logging.getLogger(__name__)


_HELD_OUT: tuple[Split, ...] = ("validation", "test")


class Plan:
    """A run's task, problems and final settings.

    Attributes:
        config: Resolved: it names each stage's steps, batch size and learning rate.
        task: What is tested, and in all but offline mode also played.
        logs: The logs that a live task learns from, in offline and hybrid mode.
        problems: In offline mode, those to train on are the logs'. The test has none that
            the weights will have been trained on.
        recorded: The groups of each stage that replays answers. A hybrid one also plays.
        trained_on: Hashes of all that the weights are trained on, in this run or earlier.
        leaks: A warning for each test set, of this run or another, that overlaps with training.
        teacher: The model that a stage distils, if one does.
        taught: What came of asking a teacher for the missing answers, if there is a teacher.
    """

    def __init__(self, asked: TrainConfig, context: BuildContext, *, resumes: bool = False) -> None:
        side = None
        if asked.teacher:
            from ratoon.training.teacher import find_teacher  # `openai` takes a second to import

            side, asked = find_teacher(asked)
            asked = asked.with_task().with_defaults({"method": "sft"})
        asked = with_mode_defaults(asked.with_task())
        fixed = fixed_settings(asked)
        given = asked.with_defaults(fixed)
        given.check_consistent()
        uses_store = side or given.judge_model or given.adds_logs or given.builder.reads_store
        if not (uses_store or given.adapter):
            given.refuse("it is for logs, a judge, or a version as --adapter", "database_url")
        building = replace(context, is_training=True, has_teacher=bool(side))
        self.task = given.without_logs().build_task(building)
        self.problems: dict[Split, Sequence[Problem]] = checked_problems(self.task, context.loop)
        self.logs = self._read_logs(given, context) if given.adds_logs else None
        if self.logs and given.mode == "offline":
            self.problems["train"] = self.logs.problems("train")
        if not self.problems["train"]:
            raise DataError(
                "No problem is left to train on after holding some out for the test. --data needs "
                "at least two different prompts, or one that --eval-data does not have."
            )
        warn_of_overruled(asked, self.task.defaults, fixed)
        defaults = run_defaults(self.task, self.logs, given)
        config = given.with_defaults({n: v for n, v in defaults.items() if n not in fixed})
        self.stages = config.stages
        config = self._with_teachers_test(config)
        self._check_stages(config)
        warn_of_unused(given, config, self.task.defaults)
        self.model = ModelSetup(config)
        self.teacher: LocalTeacher | None = None
        on_miss: OnMiss = "leave out" if resumes else "ask" if context.ask_judge else "count"
        self.taught = self._teach(side, context, on_miss) if side else None
        self.trained_on, self.leaks = self._keep_test_unseen(self.model.config)
        self._set_labels()
        self.recorded = self._render(config, context.progress)
        self.config = self._resolve(self.model.config)

    @property
    def can_be_timed(self) -> bool:
        """Whether timing the local model predicts the speed of the stages on recorded data."""
        is_shared = any(extension.shares_work for extension in self.config.extensions)
        return not (self.model.is_hosted or is_shared or self.config.mode == "hybrid")

    @property
    def fingerprint(self) -> str:
        """Changes when the problems do, or the way that they are rendered."""
        listed: dict[str, Sequence[Problem]] = {str(s): p for s, p in self.problems.items()}
        if self.logs and self.config.mode == "hybrid":
            listed["logs"] = self.logs.problems("train")
        contents = [
            (split, p.row, p.label, p.demonstration, *map(_content, p.recordings))
            for split, problems in listed.items()
            for p in problems
        ]
        return fingerprint([self.model.renderer.template, contents])

    @property
    def trajectories(self) -> Mapping[str, float | None] | None:
        """The reward of each trajectory that was read, if any were."""
        logs = self.logs or self.task
        return logs.rewards_by_id if isinstance(logs, LogsTask) else None

    @property
    def refused(self) -> tuple[str, ...]:
        """A message for each record of the task's files or the logs that could not be read."""
        return tuple(text for part in self._sources for text in part.refused)

    @property
    def warnings(self) -> tuple[str, ...]:
        """Those of the task, the logs and the teacher, so far."""
        return tuple(text for part in self._sources for text in part.warnings)

    @property
    def caveat(self) -> str:
        """Says so if the test's right answers are the teacher's."""
        theirs = self.taught.in_test if self.taught else set()
        if not (count := sum(problem.id in theirs for problem in self.problems["test"])):
            return ""
        total = len(self.problems["test"])
        return (
            f"{'All' if count == total else f'{count} of'} the test's {total} answers are the "
            "teacher's, so the score shows agreement with the teacher, and not what is right."
        )

    @property
    def _sources(self) -> "list[Task | Taught]":
        return [part for part in (self.task, self.logs, self.taught) if part is not None]

    def _with_teachers_test(self, config: TrainConfig) -> TrainConfig:
        """Without a reward, a run is tested by what its last stage learns from the teacher."""
        distils = "teacher" in config.signals
        if not (config.test_by_teacher or (distils and self.task.metric == "loss per token")):
            return config
        config.refuse("the test is against the teacher, and not by a reward", "reward_range")
        if isinstance(self.task, JudgedTask):
            config.refuse("the test is against the teacher, and not by a judge", "rubric")
        self.task = copy.copy(self.task)  # which may be the user's object
        self.task.metric, self.task.reward_range = DIVERGENCE if distils else "loss per token", None
        if distils and not config.stated().get("eval_temperature", 1):
            raise ConfigError(
                "A divergence is measured on sampled answers: raise --eval-temperature."
            )
        return config.with_defaults({"eval_temperature": 1.0} if distils else {})

    def _teach(self, side: "Side", context: BuildContext, on_miss: "OnMiss") -> "Taught":
        """Check the teacher, and fill in the missing answers."""
        from ratoon.evaluation.sides import Served
        from ratoon.training.imitation import teach
        from ratoon.training.teacher import LocalTeacher, ServedTeacher

        config = self.model.config
        teacher = (
            ServedTeacher(side, config)
            if isinstance(side, Served)
            else LocalTeacher(side, self.model)
        )
        if isinstance(teacher, LocalTeacher) and "teacher" in config.signals:
            teacher.check_reads_student()
            self.teacher = teacher
        student = self.model.renderer
        task = self.task.played if isinstance(self.task, JudgedTask) else self.task
        taught = teach(teacher, student, task, self.problems, config, context, on_miss)
        self.problems = taught.problems
        return taught

    def _keep_test_unseen(self, config: TrainConfig) -> tuple[set[str], list[str]]:
        """Drop trained-on problems from the test. Returns the training marks, and warnings."""
        trained = [] if self.logs and config.mode == "offline" else list(self.problems["train"])
        marks = marks_of(self.task, trained) | trajectory_marks(self.trajectories or ())
        marks |= read_trained_on(config.model, None if config.reset_adapter else config.adapter)
        if self.logs:
            marks |= marks_of(self.logs, self.logs.problems("train"))
        test = as_held_out(self.task, self.problems["test"], is_fixed=bool(config.eval_data))
        self.problems["test"], left_out = unseen(test, marks)
        return marks, leaks(trained) + left_out

    def _set_labels(self) -> None:
        """Add a classifier's new labels to its old ones. Training on another task clears them."""
        renderer = self.model.renderer
        if isinstance(self.task, LabelledTask) and self.task.labels:
            before = () if self.model.config.reset_adapter else renderer.labels
            by_key = {label_key(label): label for label in (*before, *self.task.labels)}
            renderer.labels = tuple(sorted(by_key.values()))
            if (most := renderer.held_to(renderer.labels).longest) > self.model.config.max_tokens:
                notice = (
                    "A label that is cut off counts as wrong. For all to fit, add --max-tokens %d."
                )
                logger.warning(notice, most)
        elif not isinstance(self.task, LogsTask):  # a watched classifier's logs are its own calls
            renderer.labels = ()

    def _read_logs(self, config: TrainConfig, context: BuildContext) -> LogsTask:
        """Read the logs as training data, except for the problems that the live task holds out."""
        if config.offline != "resample":
            config.refuse("only --offline resample would use it", "reward")
        tested = (*self.problems["validation"], *self.problems["test"])
        held_out = {name for problem in tested for name in (problem.id, problem.family) if name}
        return logs_builder(config).build(replace(context, held_out=held_out))

    def _check_stages(self, config: TrainConfig) -> None:
        last, signals = self.stages[-1].upper(), config.signals
        if "rewards" in signals and self.task.metric == "loss per token":
            raise ConfigError(
                f"{last} needs a reward: add --reward file.py:name, or a --judge-model and its "
                "--rubric, or use --method sft."
            )
        if "rewards" in signals and config.group_size < 2:
            raise ConfigError(f"{last} compares episodes, so --group-size must be at least 2.")
        if "teacher" in signals and config.adds_logs:
            raise ConfigError(f"{last} plays the task, and reads no logs. Leave out --mode.")
        if config.mode in ("online", "hybrid") and not {"rewards", "teacher"} & {*signals}:
            raise ConfigError(
                f"--mode {config.mode} plays the task, which --method {config.method} does not. "
                "Use --method grpo or sft+grpo, or leave out --mode."
            )
        if "pairs" in signals and not any(p.recordings for p in self.problems["train"]):
            raise ConfigError(f"{last} needs pairs: use --task chat with a file of them, or logs.")
        with_logs = config.offline == "outcomes" or config.mode == "hybrid"
        if (
            with_logs
            and "rewards" in signals
            and not isinstance(config.algorithm(self.stages[-1]), Grpo)
        ):
            raise ConfigError(f"{last} learns only from its own answers. Add --offline resample.")

    def _render(self, config: TrainConfig, progress: Progress) -> dict[str, list[Group]]:
        rendering = self.model.renderer, self.model.config.max_length
        own = self.problems["train"]
        # What a teacher left unanswered has been reported.
        answered = [p for p in own if p.demonstration or p.recordings] if self.taught else own
        renderers = {"demonstrations": (demonstrate, answered or own), "pairs": (replay, own)}
        if config.offline == "outcomes":
            renderers["rewards"] = replay, self.logs.problems("train") if self.logs else own
        recorded = {
            stage: render(problems, *rendering, progress)
            for stage, signal in zip(self.stages, config.signals, strict=True)
            if signal in renderers
            for render, problems in [renderers[signal]]
        }
        if render_held_out := RECORDED_METRICS.get(self.task.metric):
            for split in filter(self.problems.get, _HELD_OUT):
                try:  # to fail before training
                    render_held_out(self.problems[split], *rendering, warn=False)
                except DataError as error:
                    raise DataError(f"In the {split} split: {error}") from error
        return recorded

    def _epoch(self, stage: str, config: TrainConfig) -> int:
        """The groups in an epoch. A hybrid stage's epoch is one pass over the logs."""
        ratio = config.hybrid_online_ratio
        if self.logs and ratio is not None and config.algorithm(stage).learns_from == "rewards":
            logged = self.recorded.get(stage) or self.logs.problems("train")
            return round(len(logged) / (1 - ratio)) if ratio < 1 else len(self.problems["train"])
        return len(self.recorded.get(stage) or self.problems["train"])

    def _test_size(self, most: int) -> int | None:
        if (size := len(self.problems["test"])) <= most:
            return None
        notice = "To save time, %d of the %d test problems are scored. For all, add --eval-size %d."
        logger.warning(notice, most, size, size)
        return most

    def describe(self, stage: str) -> str:
        """A stage's length and pace, in a sentence."""
        steps, batch, rate = (self.config.of_stage(stage, name) for name in PER_STAGE)
        size = self._epoch(stage, self.config)
        return (
            f"Stage {stage}: {steps} steps of {batch} at a learning rate of {rate:g}, which is "
            f"{steps / math.ceil(size / batch):.2g} times through {size} problems."
        )

    def _resolve(self, config: TrainConfig) -> TrainConfig:
        of_stages = (f"{stage}_{name}" for stage in ALGORITHMS for name in PER_STAGE)
        resolved: dict[str, Any] = dict.fromkeys([*PER_STAGE, "epochs", *of_stages])
        capacity = self.model.capacity
        for stage in self.stages:
            own = {name: config.of_stage(stage, name) for name in PER_STAGE}
            size = self._epoch(stage, config)
            batch = own["batch_size"] = own["batch_size"] or fitting.batch_size(size, capacity)
            own["lr"] = own["lr"] or fitting.learning_rate(config.optimizer, capacity)
            if own["steps"] is None:
                epochs = config.epochs or fitting.EPOCHS
                if not config.epochs and (groups := self.recorded.get(stage)):
                    epochs = fitting.epochs(groups, batch, capacity)
                    most = fitting.most_tested(groups, batch, capacity)
                    if not self.caveat:  # answers that were paid for are all scored
                        resolved["eval_size"] = config.eval_size or self._test_size(most)
                own["steps"] = math.ceil(epochs * math.ceil(size / batch))
            if config.min_lr > own["lr"]:
                raise ConfigError(f"--min-lr is above the learning rate of {stage}, {own['lr']}.")
            resolved |= {f"{stage}_{name}": value for name, value in own.items()}

        for name, value in self.model.adapter_shape.items():
            if config.lora and name in config.model_fields_set and getattr(config, name) != value:
                raise ConfigError(
                    f"{flag(name)} cannot change that of --adapter, which is {value}."
                )
        return config.model_copy(
            update=resolved | (self.model.adapter_shape if config.lora else {})
        )


def _content(recording: Recording) -> tuple[object, ...]:
    """What is fingerprinted. Fields are listed, so adding one to `Outcome` breaks no resume."""
    outcome = recording.outcome
    scored = outcome.reward, outcome.parts, outcome.turn_rewards, outcome.prediction, outcome.valid
    return recording.calls, scored, recording.imitate
