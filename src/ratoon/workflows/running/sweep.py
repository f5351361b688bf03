"""One run for each archetype, in turn."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from ratoon.core.errors import ConfigError, RunInterruptedError, describe
from ratoon.core.files import write_atomically
from ratoon.core.progress import Progress, no_progress
from ratoon.rewards import load_archetypes
from ratoon.workflows.results import TrainResult
from ratoon.workflows.running.folder import RunFolder
from ratoon.workflows.running.train import dry_run, train
from ratoon.workflows.settings.layers import overlay, read_toml, validate
from ratoon.workflows.settings.train import TrainConfig

logger = logging.getLogger(__name__)

SUMMARY_VERSION = 1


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
        progress: Hears how far the work has come.
        **settings: Those of `train`. ``archetype`` holds names with commas between them, or
            "all", which is the default. ``task`` is "trading" unless it is "logs".

    Example:
        >>> ratoon.sweep(archetype="trader,degen", output="runs/roles").runs["degen"].adapter
    """
    settings = overlay({"task": "trading"}, read_toml(Path(config)) if config else {}, settings)
    if resume and "output" not in settings:
        raise ConfigError("--resume needs the sweep's folder as --output.")
    output = Path(settings.pop("output", f"runs/sweep-{datetime.now():%Y%m%d-%H%M%S}")).resolve()
    if RunFolder(output).holds_run:
        raise ConfigError(f"{output} holds a single run, not a sweep. Choose another --output.")
    if not resume:
        RunFolder(output).check_unused()
    jobs: dict[str, dict[str, Any]] = {
        name: settings | {"archetype": name, "output": output / name, "resume": resume}
        for name in named_archetypes(settings)
    }
    settings["archetype"] = next(iter(jobs))
    dry_run(**settings)  # what would fail every run is a usage error

    runs: dict[str, TrainResult] = {}
    failures: dict[str, str] = {}
    for number, (name, job) in enumerate(jobs.items(), 1):
        logger.info("Training %s, %d of %d.", name, number, len(jobs))
        try:
            runs[name] = train(progress=progress, **job)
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


def named_archetypes(settings: Mapping[str, Any]) -> list[str]:
    """Those that ``archetype`` lists with commas between them, or all."""
    given = validate(TrainConfig, {name: settings.get(name) for name in ("archetype", "rubrics")})
    known, text = load_archetypes(given.rubrics), given.archetype or "all"
    if text.strip().lower() == "all":
        names = [name for name in known if name != "default"] or ["default"]
    else:
        names = [known[name].name for name in text.split(",") if name.strip()]
    if not names:
        raise ConfigError("--archetype needs names with commas between them, or all.")
    if strange := [name for name in names if Path(name).name != name or name.startswith(".")]:
        raise ConfigError(f"The archetype {strange[0]!r} cannot be the name of a run's folder.")
    return names
