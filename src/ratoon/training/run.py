"""A training run: planning, resuming, testing around each stage, and saving the results."""

import logging
import re
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from ratoon.backends.builder import backend_builder
from ratoon.backends.torch.hardware import keep_few_kernels
from ratoon.config.settings import Mark, flag
from ratoon.core.backend import Backend
from ratoon.core.errors import ConfigError, RunError, RunInterruptedError, ServiceError, WriteError
from ratoon.core.files import publishing, write_atomically
from ratoon.core.progress import PASSING, listening_to_warnings
from ratoon.evaluation.breakdowns import slice_figures
from ratoon.evaluation.evaluator import Evaluator
from ratoon.evaluation.evidence import START, Evidence, score_summary, standing_summary
from ratoon.evaluation.report import listed, render_report
from ratoon.evaluation.results import Evaluation
from ratoon.evaluation.trained_on import write_trained_on
from ratoon.store.runs import RunFolder
from ratoon.tasks.builder import BuildContext, DataConfig
from ratoon.tasks.judged import judge_of
from ratoon.training.checkpoints import Checkpoints
from ratoon.training.estimates import announce_duration
from ratoon.training.journal import Journal
from ratoon.training.loop import RunState, Trainer
from ratoon.training.plan import Plan
from ratoon.training.session import Session
from ratoon.training.settings import TrainConfig
from ratoon.training.status import StatusFile

logger = logging.getLogger(__name__)

_OTHER_JUDGE = (
    "The judge's address or weights changed after the first test, which may explain the "
    "difference. Check it with `ratoon compare`."
)


@dataclass(frozen=True)
class TrainResult:
    """A finished run."""

    output: Path
    adapter: Path
    """The trained weights: a PEFT folder, or a whole model after full fine-tuning."""
    report: Path
    best_checkpoint: Path | None
    """The best on validation, if the run had any."""
    evidence: Evidence
    warnings: tuple[str, ...]
    """All that were logged for the run."""
    refused: tuple[str, ...]
    """A message for each record of the data that could not be used."""

    @property
    def before(self) -> float:
        return self.evidence.first.score

    @property
    def after(self) -> float:
        return self.evidence.last.score

    @property
    def gain(self) -> float:
        """Paired, over the problems that have both scores. Positive is better."""
        return self.evidence.overall.gain.value

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95 % interval of the gain."""
        return self.evidence.overall.gain.interval

    def summary(self) -> dict[str, Any]:
        evidence, gains = self.evidence, self.evidence.gains
        return {
            "adapter": str(self.adapter),
            "metric": evidence.last.metric,
            "before": self.before,
            "after": self.after,
            **evidence.overall.summary(),
            "caveat": evidence.last.caveat or None,
            "valid_format": evidence.last.valid_format,
            **slice_figures(evidence.last),
            **standing_summary(evidence.last),
            "stages": [
                {
                    "name": name,
                    **score_summary(result),
                    "paired": gains[name].summary() if name in gains else None,
                }
                for name, result in evidence.evaluations.items()
            ],
            "output": str(self.output),
            "report": str(self.report),
            "best_checkpoint": self.best_checkpoint and str(self.best_checkpoint),
            "warnings": self.warnings,
            "refused": self.refused,
        }


class Run:
    """A run that has passed every check that needs no weights."""

    def __init__(self, config: TrainConfig, context: BuildContext, *, resume: bool = False) -> None:
        self._status = StatusFile()
        with listening_to_warnings(partial(self._status.warn, step=0)):
            self._prepare(config, context, resume)

    def _prepare(self, config: TrainConfig, context: BuildContext, resume: bool) -> None:
        for extension in config.extensions:
            config = extension.prepare(config)
        folder = RunFolder(config.output.resolve()) if config.output else None
        if resume and not folder:
            raise ConfigError("--resume needs the run's folder as --output.")
        self._resuming = bool(resume and folder and folder.holds_run)
        if folder and self._resuming:
            run_id = folder.manifest()["run_id"]
            config = config.with_defaults(config.load(folder.config).stated())
            context = replace(context, pinned=folder.manifest().get("trajectories", {}))
        else:
            run_id = f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"
            if folder:
                folder.check_unused()
            if folder and resume:
                notice = "%s holds no run to resume, so a new one begins."
                logger.warning(notice, folder.path, extra=PASSING)
        # A problem is named after its file, which a resume will read by its absolute path.
        files = {name: path.resolve() for name, path in config.part(DataConfig).stated().items()}
        has_steps = bool(folder and self._resuming and folder.last_checkpoint)
        self.plan = plan = Plan(config.model_copy(update=files), context, resumes=has_steps)
        for warning in plan.leaks:
            logger.warning("%s", warning)
        for extension in plan.config.extensions:
            extension.check(plan)
        self._loop, self._progress = context.loop, context.progress
        self._config_text = plan.config.to_toml()
        self._folder = folder or _new_folder(str(plan.config.task), run_id)
        self._checkpoints = Checkpoints(
            self._folder.checkpoints, plan.config.keep_checkpoints, self._annotate
        )
        self._checkpoint = self._checkpoints.latest()
        self._state = RunState(**self._checkpoint.state) if self._checkpoint else RunState(run_id)
        if self._resuming:
            check_resumable(plan, self._folder, self._state)

    def execute(self) -> TrainResult:
        """Load the model, and train and test it."""
        plan, folder, state = self.plan, self._folder, self._state
        with ExitStack() as stack:
            stack.enter_context(listening_to_warnings(self._note))
            for extension in plan.config.extensions:
                extension.connect(plan, stack)
            if len(plan.recorded) == len(plan.stages):
                keep_few_kernels()  # recorded batches seldom have one size twice
            backend = plan.model.load(plan.config)
            stack.enter_context(folder.locked())
            self._begin(backend)
            for warning in state.warnings.values():
                self._note(warning)
            stack.enter_context(self._status.training(folder, state.step, self._behind))
            folder.describe(state.run_id, plan.fingerprint, self._config_text, plan.trajectories)
            with self._advising_to_resume():
                with ExitStack() as parts:
                    session = Session(plan, backend, state, folder.path, self._loop, parts)
                    journal = Journal(folder.path, state.step, session.listeners)
                    evidence = self._train(session, journal)
                return self._publish(backend, evidence, journal)

    def _begin(self, backend: Backend) -> None:
        """Check that no other process has used the folder, and load its checkpoint, if any."""
        plan, folder, state = self.plan, self._folder, self._state
        if not self._resuming:
            folder.check_unused()  # another run may have begun while the model loaded
        if self._checkpoints.latest() != self._checkpoint:
            raise RunError(f"Another process trained in {folder.path} meanwhile. Resume again.")
        logger.info("The run is in %s.", folder.path)
        for stage in plan.stages:
            logger.info("%s", plan.describe(stage))
        announce_duration(plan, backend, state)
        if self._checkpoint:  # after the timing, whose cached weights would change the last bits
            logger.info("Resuming after step %d.", state.step)
            backend.load(self._checkpoint.folder)

    def _note(self, warning: str) -> None:
        self._status.warn(warning, self._state.step)

    @property
    def _behind(self) -> list[str]:
        """The start and the stages that the run has left, whose tests are saved."""
        names = [START, *self.plan.stages]
        return names[: names.index(self._state.stage or START)]

    @contextmanager
    def _advising_to_resume(self) -> Iterator[None]:
        again = self._folder.resume_command
        try:
            yield
        except RunInterruptedError as error:
            raise RunInterruptedError(f"{error} Go on with: {again}") from None
        except WriteError as error:
            raise WriteError(f"{error} Once that is mended, go on with: {again}") from error
        except ServiceError as error:
            kept = self._checkpoints.latest()
            saved = "No step was made" if not self._state.step else "No step could be saved"
            saved = f"Step {kept.state['step']} has a checkpoint" if kept else saved
            advice = f"{saved}. Once the server works, go on with: {again}"
            raise ServiceError(f"{error}\n{advice}") from error

    def _train(self, session: Session, journal: Journal) -> Evidence:
        plan, config, state = self.plan, self.plan.config, self._state
        test = session.evaluator("test")
        validation = session.evaluator("validation")
        trainer = Trainer(
            backend=session.learner,
            state=state,
            journal=journal,
            checkpoints=self._checkpoints,
            save_every=config.save_every,
            validate=partial(validation.evaluate, self._progress, "Validating")
            if validation.problems
            else None,
            progress=self._progress,
        )

        behind = self._behind
        evaluations = {name: Evaluation.read(self._folder.evaluation(name)) for name in behind}
        if not behind:
            evaluations[START] = self._evaluate(test, START)
        for stage in plan.stages:
            if stage not in behind:
                trainer.run(session.stage(stage))
                evaluations[stage] = self._evaluate(test, stage)
        return Evidence(evaluations)

    def _evaluate(self, evaluator: Evaluator, stage: str) -> Evaluation:
        activity = "Testing the starting model" if stage == START else f"Testing after {stage}"
        evaluation = evaluator.evaluate_for_reading(self._progress, activity)
        judge = judge_of(self.plan.task)
        first = judge if stage == START else self._folder.evaluation(START).get("judge")
        is_other = judge and first and judge != first
        evaluation = replace(evaluation, caveat=_OTHER_JUDGE if is_other else self.plan.caveat)
        self._folder.save_evaluation(stage, evaluation.record() | {"judge": judge})
        self._status.tested(stage)
        return evaluation

    def _annotate(self, weights: Path) -> None:
        self.plan.model.renderer.save(weights)
        write_trained_on(weights, self.plan.trained_on)

    def _publish(self, backend: Backend, evidence: Evidence, journal: Journal) -> TrainResult:
        config, folder, state = self.plan.config, self._folder, self._state
        weights = folder.weights(lora=config.lora)
        with publishing(weights) as draft:
            backend.export(draft)
            self._annotate(draft)
        for warning in self.plan.warnings:
            logger.warning("%s", warning)
        title = f"{folder.path.name}: {config.model}"
        for warning in (*self.plan.leaks, *state.warnings.values(), *self.plan.warnings):
            self._note(warning)  # which a logger that is set to be silent has not passed on
        warnings = tuple(self._status.status.warnings)
        page = render_report(title, evidence, journal.lines, warnings, listed(config))
        write_atomically(folder.report, page)
        return TrainResult(
            output=folder.path,
            adapter=weights,
            report=folder.report,
            best_checkpoint=self._checkpoints.folder(state.best_step) if state.best_step else None,
            evidence=evidence,
            warnings=warnings,
            refused=self.plan.refused,
        )


def _new_folder(task: str, run_id: str) -> RunFolder:
    name = re.sub(r"[^\w-]", "", task.rpartition(":")[2]) + f"-{run_id}"
    return RunFolder(Path("runs", name).resolve())


def check_resumable(plan: Plan, folder: RunFolder, state: RunState) -> None:
    """Refuse a resume with changed problems or settings.

    Only `Mark.MAY_CHANGE` settings and the steps of the current and later stages may differ. A chat
    template that prints today's date also keeps a resume from being exact.
    """
    if not state.step:
        if not folder.finished:
            return  # nothing was learned yet, so nothing can be lost
        raise ConfigError(
            f"{folder.path} is finished and has no checkpoint left, so resuming would overwrite "
            "it. To train further, start a new run with its weights as --adapter or --model."
        )
    ahead = plan.stages[plan.stages.index(state.stage) :] if state.stage in plan.stages else []
    free = plan.config.marked(Mark.MAY_CHANGE) | {
        f"{stage}_steps" for stage in ahead or plan.stages
    }
    saved = TrainConfig.load(folder.config)
    changes = [
        f"{flag(name)} was {getattr(saved, name)} and is now {value}"
        for name, value in plan.config
        if name not in free and value != getattr(saved, name)
    ]
    if saved.backend != plan.config.backend and (
        backend_builder(saved).is_hosted or plan.model.is_hosted
    ):
        changes.append("an optimizer cannot move to or from a hosted backend")
    if plan.fingerprint != folder.manifest()["problems"]:
        changes.append("the task's problems have changed, or the chat template has")
    if ahead and plan.config.of_stage(ahead[0], "steps") < state.stage_step:
        changes.append(f"{state.stage} has already made {state.stage_step} steps")
    if changes:
        raise ConfigError(
            f"{folder.path} cannot be resumed: {'; '.join(changes)}. To go on from its weights "
            "with other settings, start a new run with a checkpoint as --adapter."
        )
