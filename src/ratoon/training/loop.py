"""The one training loop: draw groups, learn, record, validate, checkpoint."""

import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Literal

from ratoon.core.backend import Backend, Update
from ratoon.core.episodes import GroupSource
from ratoon.core.errors import RunInterruptedError, ServiceError
from ratoon.core.progress import PASSING, Progress, in_time
from ratoon.evaluation.results import Evaluation, direction
from ratoon.rewards import trl
from ratoon.rollout.summaries import first_error
from ratoon.training.algorithms.base import Method, StepRecord
from ratoon.training.checkpoints import Checkpoints
from ratoon.training.journal import Journal
from ratoon.training.metrics import ON_EVERY_LINE, Metrics, diagnose, level_shares

logger = logging.getLogger(__name__)

Decay = Literal["cosine", "linear", "constant"]

_SHOWN = {
    "loss": "loss",
    "avg_score": "reward",
    "kl": "KL",
    "teacher_kl": "teacher KL",
    "tied_share": "tied",
}


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up, then a decay towards ``min_lr``. No step has a rate of zero."""

    steps: int
    lr: float
    warmup_steps: int = 0
    lr_scheduler: Decay = "cosine"
    min_lr: float = 0.0

    def rate(self, step: int) -> float:
        """The rate of a step, counted from 1."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        done = (step - 1 - self.warmup_steps) / (self.steps - self.warmup_steps)
        left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}
        return self.min_lr + (self.lr - self.min_lr) * left[self.lr_scheduler]


@contextmanager
def deferred_signals() -> Iterator[threading.Event]:
    """Turn the first SIGINT or SIGTERM into an event. A second acts as it normally would."""
    received = threading.Event()
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    previous = {number: signal.getsignal(number) for number in numbers}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def defer(*_: object) -> None:
        restore()
        received.set()
        notice = "Stopping after this step, with a checkpoint. Signal again to stop now."
        logger.warning(notice, extra=PASSING)

    for number in numbers:
        signal.signal(number, defer)
    try:
        yield received
    finally:
        restore()


@dataclass(frozen=True, kw_only=True)
class Stage:
    """A stretch of training with one method on one source."""

    name: str
    method: Method
    source: GroupSource
    schedule: Schedule
    batch_size: int
    update: Update
    """Its learning rate is replaced by the schedule's."""
    validate_every: int
    """0 for never."""
    levels: tuple[str, ...] = ()
    """The difficulty levels whose share of each batch is logged."""
    estimates_pace: bool = False
    """Whether to estimate the stage's duration from its first step."""


@dataclass
class RunState:
    """Where a run stands. With the backend's files, it is all that a resume needs."""

    run_id: str
    step: int = 0
    """Steps made over all stages."""
    updates: int = 0
    """Steps that changed the weights, logged as ``train/successful_steps``."""
    groups: int = 0
    """Groups drawn, logged as ``windows_processed``."""
    stage: str | None = None
    stage_step: int = 0
    synced_at: int | None = None
    """The stage's step at which a lagging sampler last took the weights."""
    stopped_early: bool = False
    validation_owed: bool = False
    """The last step completed, but its validation did not, so a resume must run it."""
    source: dict[str, Any] = field(default_factory=dict)
    method: dict[str, Any] = field(default_factory=dict)
    best_step: int | None = None
    best_score: float | None = None
    warnings: dict[str, str] = field(default_factory=dict)


@dataclass(kw_only=True)
class Trainer:
    """Runs training stages on a backend."""

    backend: Backend
    state: RunState
    journal: Journal
    checkpoints: Checkpoints
    save_every: int
    validate: Callable[[], Evaluation] | None
    progress: Progress

    def run(self, stage: Stage) -> None:
        """Train a stage to its end, or go on with it if the state is in it.

        Raises:
            RunInterruptedError: A signal came, and a checkpoint was written.
            ServiceError: A server failed. The last whole step was saved, if that could be done.
        """
        self._enter(stage)
        try:
            if self.state.validation_owed:
                self.journal.amend(self._validate())
                self._save()
            self._train(stage)
        except ServiceError:
            if self.state.stage_step:  # otherwise the previous stage saved the last step
                with suppress(ServiceError):  # the server that failed may hold the weights
                    self._save()
            raise

    def _train(self, stage: Stage) -> None:
        activity, state = f"Training ({stage.name})", self.state
        with deferred_signals() as interrupted:
            self.progress(activity, state.stage_step, stage.schedule.steps)
            while not self._finished(stage):
                line = self._step(stage)
                self.progress(activity, state.stage_step, stage.schedule.steps, _summary(line))
                left = stage.schedule.steps - state.stage_step
                if state.stage_step == 1 and left and stage.estimates_pace:
                    pace = in_time(left * line["seconds/step"])
                    logger.info("At this pace, the rest of %s will take %s.", stage.name, pace)
                due = state.stage_step % self.save_every == 0 or state.best_step == state.step
                stopping = interrupted.is_set()
                if due or stopping or self._finished(stage):
                    self._save()
                if stopping or (interrupted.is_set() and self._finished(stage)):
                    raise RunInterruptedError(
                        f"Stopped after step {state.step}, with a checkpoint."
                    )

    def _enter(self, stage: Stage) -> None:
        if self.state.stage == stage.name:
            stage.source.restore(self.state.source)
            stage.method.restore(self.state.method)
        else:
            self.state.stage, self.state.stage_step, self.state.stopped_early = stage.name, 0, False
            self.backend.reset_optimizer()
            stage.method.begin(self.backend)

    def _finished(self, stage: Stage) -> bool:
        return self.state.stopped_early or self.state.stage_step >= stage.schedule.steps

    def _step(self, stage: Stage) -> dict[str, Any]:
        state, started = self.state, time.perf_counter()
        update = replace(stage.update, lr=stage.schedule.rate(state.stage_step + 1))
        with trl.at(trl.Clock(state.stage_step, stage.schedule.steps, stage.batch_size)):
            step = stage.method.step(self.backend, stage.source, stage.batch_size, update)
        step.metrics["seconds/step"] = time.perf_counter() - started
        state.step += 1
        state.stage_step += 1
        state.updates += step.updated
        state.groups += len(step.groups)
        state.stopped_early = step.stop_reason is not None
        # Taken now, as a step that fails halfway has already moved the source on.
        state.source, state.method = stage.source.state(), stage.method.state()
        state.validation_owed = self._validates(stage)

        line = {
            "timestamp": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "run_id": state.run_id,
            "step": state.step,
            "stage": stage.name,
            "train/learning_rate": update.lr,
            "train/successful_steps": state.updates,
            "windows_processed": state.groups,
            "num_samples": 0,
            **dict.fromkeys(ON_EVERY_LINE),
            **step.metrics,
            **level_shares(step.groups, stage.levels),
        }
        try:
            if state.validation_owed:
                line |= self._validate()
        finally:
            self.journal.record(line, step.groups)
            self._warn(stage, step)
        return line

    def _validates(self, stage: Stage) -> bool:
        every = stage.validate_every
        return bool(every) and (self.state.stage_step % every == 0 or self._finished(stage))

    def _validate(self) -> Metrics:
        state, started = self.state, time.perf_counter()
        result = self.validate() if self.validate else None
        state.validation_owed = False
        if result is None:
            return {}
        sign = direction(result.metric)
        if state.best_score is None or sign * result.score >= sign * state.best_score:
            state.best_step, state.best_score = state.step, result.score
        seconds = time.perf_counter() - started
        return {"seconds/validation": seconds, "validation/score": result.score}

    def _warn(self, stage: Stage, step: StepRecord) -> None:
        """Log each diagnosed problem once per stage."""
        lines = self.journal.lines[-self.state.stage_step :]
        troubles = diagnose(lines, finished=self._finished(stage))
        if error := next(filter(None, map(first_error, step.groups)), None):
            troubles["failed"] = f"Episodes fail, and are left out of training: {error}"
        if step.stop_reason:
            troubles["stopped"] = f"The stage ends early: {step.stop_reason}."
        for name, text in troubles.items():
            if (key := f"{stage.name}/{name}") not in self.state.warnings:
                self.state.warnings[key] = f"Step {self.state.step}: {text}"
                logger.warning("%s", self.state.warnings[key])

    def _save(self) -> None:
        state = self.state
        self.journal.sync()
        self.checkpoints.save(state.step, self.backend, asdict(state), state.best_step)


def _summary(line: dict[str, Any]) -> str:
    shown = [f"{name} {line[key]:.3g}" for key, name in _SHOWN.items() if line.get(key) is not None]
    unscored = [f"no score {share:.0%}"] if (share := line.get("unscored_share")) else []
    return "  ".join(shown + unscored)
