"""`train` and `dry_run`, and `sweep`, which trains each archetype in turn."""

import json
import logging
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from ratoon.backends.memory import needing_memory
from ratoon.core.errors import ConfigError, RunInterruptedError, describe
from ratoon.core.files import write_atomically
from ratoon.core.progress import Progress, no_progress
from ratoon.core.task import EventLoop, Split
from ratoon.evaluation.eval_sets import draw_problems
from ratoon.store.runs import RunFolder
from ratoon.tasks.builder import BuildContext
from ratoon.training.estimates import TokenEstimate, estimate_tokens, most_judge_calls
from ratoon.training.run import Run, TrainResult
from ratoon.training.settings import TrainConfig

logger = logging.getLogger(__name__)

SUMMARY_VERSION = 1


@dataclass(frozen=True)
class DryRun:
    """A run that could start."""

    config: TrainConfig
    """Resolved, as its ``config.toml`` would be."""
    problems: dict[Split, int]
    """How many it would train on, and score."""
    refused: tuple[str, ...]
    tokens: TokenEstimate | None = None
    """On a hosted backend, about how many the run will be billed for."""
    teacher_calls: int | None = None
    """How many calls a teacher would get. An episode's later turns are counted on trial replies."""
    teacher_may_get_more: bool = False
    """Whether that is only the least, since a tool call makes an episode go on."""
    judge_calls: int | None = None
    """The most calls that a judge would get, without retries. A cached verdict needs none."""

    def summary(self) -> dict[str, Any]:
        return {
            "config": self.config.saved(),
            "problems": self.problems,
            "refused": self.refused,
            "tokens": self.tokens and asdict(self.tokens),
            "teacher_calls": self.teacher_calls,
            "teacher_may_get_more": self.teacher_may_get_more,
            "judge_calls": self.judge_calls,
        }


def train(
    config: str | Path | None = None,
    *,
    resume: bool = False,
    progress: Progress = no_progress,
    **settings: Any,
) -> TrainResult:
    """Train a model, and compare it with its starting point on problems it never trained on.

    Args:
        config: A TOML file of settings.
        resume: Go on with the run in ``output`` from its newest whole checkpoint.
        progress: Is told how far the work has come.
        **settings: Those of `TrainConfig`, which override the file's. ``task`` may also be a
            `Task` or an ``async def play(problem, policy)``, ``reward`` may hold functions, and
            ``data`` and ``eval_data`` may be a `datasets.Dataset` or a list of dicts.

    Example:
        >>> result = ratoon.train(data="chats.jsonl")
        >>> print(result.evidence.conclusion, result.adapter)
    """
    return _train(_read(config, settings, resume), progress, resume)


@needing_memory()
def dry_run(
    config: str | Path | None = None,
    *,
    resume: bool = False,
    progress: Progress = no_progress,
    **settings: Any,
) -> DryRun:
    """Check the arguments of `train`, without loading weights, asking a model or starting a run."""
    with closing(EventLoop()) as loop:
        context = BuildContext(loop, progress, ask_judge=False)
        plan = Run(_read(config, settings, resume), context, resume=resume).plan
        tokens = estimate_tokens(plan, loop) if plan.model.is_hosted else None
    sizes = {
        split: len(
            pool if split == "train" else draw_problems(plan.problems, split, plan.config)[0]
        )
        for split, pool in plan.problems.items()
    }
    calls, more = (plan.taught.calls, plan.taught.may_call_more) if plan.taught else (None, False)
    return DryRun(plan.config, sizes, plan.refused, tokens, calls, more, most_judge_calls(plan))


@dataclass(frozen=True)
class SweepResult:
    """What became of each archetype."""

    output: Path
    runs: Mapping[str, TrainResult]
    failures: Mapping[str, str]
    """Why each of the others has no adapter."""

    @property
    def refused(self) -> tuple[str, ...]:
        """A message for each record of the data that could not be used."""
        return tuple(dict.fromkeys(text for run in self.runs.values() for text in run.refused))

    def summary(self) -> dict[str, Any]:
        return {
            "version": SUMMARY_VERSION,
            "output": str(self.output),
            "runs": {name: run.summary() for name, run in self.runs.items()},
            "failures": dict(self.failures),
        }


@needing_memory()
def sweep(
    config: str | Path | None = None,
    *,
    resume: bool = False,
    progress: Progress = no_progress,
    **settings: Any,
) -> SweepResult:
    """Train an adapter for each archetype. If one fails, the others go on.

    Args:
        config: A TOML file of settings.
        resume: Go on with the sweep in ``output``, which needs the same settings again.
        progress: Is told how far the work has come.
        **settings: Those of `train`. ``archetype`` holds names with commas between them, or
            "all", which is the default. ``task`` is "trading" unless it is "logs".

    Example:
        >>> ratoon.sweep(archetype="trader,degen", output="runs/roles").runs["degen"].adapter
    """
    given = TrainConfig.read(settings, config).with_defaults({"task": "trading"})
    if resume and not given.output:
        raise ConfigError("--resume needs the sweep's folder as --output.")
    output = (given.output or Path(f"runs/sweep-{datetime.now():%Y%m%d-%H%M%S}")).resolve()
    if RunFolder(output).holds_run:
        raise ConfigError(f"{output} holds a single run, not a sweep. Choose another --output.")
    if not resume:
        RunFolder(output).check_unused()
    jobs = {
        name: given.model_copy(update={"archetype": name, "output": output / name})
        for name in given.named_archetypes()
    }
    with closing(EventLoop()) as loop:  # what would fail every run is a usage error
        first = given.model_copy(update={"archetype": next(iter(jobs)), "output": None})
        Run(first, BuildContext(loop, no_progress, ask_judge=False))

    runs: dict[str, TrainResult] = {}
    failures: dict[str, str] = {}
    for number, (name, job) in enumerate(jobs.items(), 1):
        logger.info("Training %s, %d of %d.", name, number, len(jobs))
        try:
            runs[name] = _train(job, progress, resume)
        except RunInterruptedError:
            again = f"Go on with the same command, with --output {output} --resume."
            raise RunInterruptedError(f"The sweep was stopped in {name}. {again}") from None
        except Exception as error:
            failures[name] = describe(error)
            logger.warning("%s failed: %s", name, failures[name])
    result = SweepResult(output, runs, failures)
    output.mkdir(parents=True, exist_ok=True)
    write_atomically(output / "summary.json", json.dumps(result.summary(), indent=2))
    return result


@needing_memory()
def _train(config: TrainConfig, progress: Progress, resume: bool) -> TrainResult:
    with closing(EventLoop()) as loop:
        return Run(config, BuildContext(loop, progress), resume=resume).execute()


def _read(file: str | Path | None, settings: Mapping[str, Any], resume: bool) -> TrainConfig:
    """A run can also be resumed by naming the config in its folder."""
    if resume and file and not Path(file).is_file():
        raise ConfigError(
            f"{file} is no config file, and --resume takes no path. Give a run's folder as "
            "--output, or another trainer's checkpoint as --model."
        )
    config = TrainConfig.read(settings, file)
    if resume and file and (folder := RunFolder(Path(file).resolve().parent)).holds_run:
        return config.with_defaults({"output": folder.path})
    return config
