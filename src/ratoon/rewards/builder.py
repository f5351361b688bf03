"""The settings of scoring, and the scorer that follows from them."""

import logging
import os
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from ratoon.backends.settings import ModelConfig
from ratoon.config.settings import Mark, Needs, NonNegative, Settings
from ratoon.core.errors import ConfigError, DataError
from ratoon.core.trajectories import Cohort, OutcomeName
from ratoon.rewards.archetypes import load_archetypes
from ratoon.rewards.judge import Cache, Judge
from ratoon.rewards.outcomes import recorded_outcomes
from ratoon.rewards.scorer import Scorer
from ratoon.store.settings import StoreConfig

logger = logging.getLogger(__name__)

UNREWARDED = (
    "Every reward in these logs is ElizaOS's default of 0, so nothing tells good from bad. To "
    "imitate the calls, train with --method sft. To rank them, give --judge-model. To score fresh "
    "answers, train with --offline resample and --reward."
)


class RoleConfig(Settings):
    """How episodes and logs are scored without a reward function."""

    archetype: str | None = None
    """Score by this role's aim, such as trader. By default by the recorded outcome alone."""
    rubrics: Annotated[Path | None, Mark.MAY_MOVE] = None
    """A file of archetypes to use in place of the built-in ones."""

    def named_archetypes(self) -> list[str]:
        """The names in the comma-separated ``archetype``, or else all archetypes."""
        known, text = load_archetypes(self.rubrics), self.archetype or "all"
        if text.strip().lower() == "all":
            names = [name for name in known if name != "default"] or ["default"]
        else:
            names = [known[name].name for name in text.split(",") if name.strip()]
        if not names:
            raise ConfigError("--archetype needs names with commas between them, or all.")
        if strange := [name for name in names if Path(name).name != name or name.startswith(".")]:
            raise ConfigError(f"The archetype {strange[0]!r} cannot be the name of a run's folder.")
        return names


class JudgeConfig(Settings):
    """How episodes and logs are scored without a reward function."""

    judge_model: str | None = None
    """Have this model rank each group: its name at the endpoint, or a hub name or a folder."""
    judge_url: Annotated[
        str | None, Needs("judge_model"), Mark.SECRET, Mark.MAY_CHANGE, Mark.MAY_MOVE
    ] = None
    """The judge's OpenAI-compatible endpoint, or "local". By default OPENAI_BASE_URL or OpenAI."""
    judge_temperature: Annotated[NonNegative, Needs("judge_model")] = 0.0
    """The temperature of the judge."""


class RubricConfig(JudgeConfig):
    """How episodes and logs are scored without a reward function."""

    rubric: Annotated[Annotated[str, Field(pattern=r"\S")] | None, Needs("judge_model")] = None
    """What the judge is to reward, in plain words. The task then needs no reward of its own."""


class ScoringConfig(RubricConfig, RoleConfig):
    """How episodes and logs are scored without a reward function."""

    outcome: OutcomeName | None = None
    """The recorded outcome. By default the first that tells a group apart, but never final_pnl."""


def choose_outcomes(cohorts: Sequence[Cohort], config: ScoringConfig) -> list[Cohort]:
    """The cohorts, marked with ``--outcome`` if it is given. Logs which outcomes they go by."""
    if config.judge_model and config.outcome not in (None, "final_pnl"):
        raise ConfigError("Episodes are scored by --outcome or by --judge-model, not both.")
    changes: dict[str, Any] = {"outcome": config.outcome}
    if not config.outcome and are_unrewarded(cohorts):
        changes["total_reward"] = None  # a score of 0 would mark every answer as bad
    marked = [
        replace(c, trajectories=tuple(replace(t, **changes) for t in c.trajectories))
        for c in cohorts
    ]
    if marked and not config.judge_model:
        found = [recorded_outcomes(cohort.trajectories) for cohort in marked]
        used = Counter(name if _any_known(values) else "none" for name, values in found)
        if config.outcome and config.outcome not in used:
            raise DataError(f"No trajectory has the --outcome {config.outcome}.")
        counts = ", ".join(f"{name} in {count}" for name, count in used.most_common())
        logger.info("Outcome used: %s of %d groups.", counts, len(marked))
        if lacking := sum(values.count(None) for _, values in found if _any_known(values)):
            advice = "They have no score; --outcome names another."
            logger.warning("Trajectories that lack their group's outcome: %d. %s", lacking, advice)
    return marked


def are_unrewarded(cohorts: Sequence[Cohort]) -> bool:
    """Whether nothing has set a reward in these logs, as is so in a stock ElizaOS agent."""
    return {t.has_default_reward for cohort in cohorts for t in cohort.trajectories} == {True}


def outcome_of(cohort: Cohort) -> OutcomeName | None:
    """The name of the cohort's recorded outcome, if any member has one."""
    name, values = recorded_outcomes(cohort.trajectories)
    return name if _any_known(values) else None


def _any_known(values: Sequence[float | None]) -> bool:
    return any(value is not None for value in values)


def build_scorer(config: ScoringConfig, *, alone: bool = False) -> Scorer:
    """Check the settings. A judge's libraries and its cache are opened only if there is one.

    Verdicts are kept in the config's store, or locally if it names only files or a foreign table.
    """
    config.part(ScoringConfig).check_needs()
    archetypes = load_archetypes(config.rubrics)
    archetype = None if config.archetype is None else archetypes[config.archetype]
    if config.rubric:
        config.refuse("--rubric takes the place of an archetype's", "archetype", "rubrics")
        if os.path.isfile(config.rubric):  # noqa: PTH113 - a Path would raise on a long text
            raise ConfigError('--rubric takes words, and not a file. Use --rubric "$(cat FILE)".')
        archetype = replace(archetypes["default"], name="given", rubric=config.rubric)
    return Scorer(archetype, build_judge(config), archetypes["default"], alone=alone)


def build_judge(config: JudgeConfig) -> Judge | None:
    if not config.judge_model:
        return None

    from ratoon.rewards.chat_models import EndpointModel, LocalModel

    if (config.judge_url or "").lower() != "local":
        served = EndpointModel(config.judge_model, config.judge_url, config.judge_temperature)
        return Judge(served, open_cache(config), identity=served.identify)

    from ratoon.backends.model import ModelSetup

    setup = ModelSetup(ModelConfig(model=config.judge_model))
    model = LocalModel(setup.load, setup.renderer, config.judge_temperature)
    identity = f"{revision(str(setup.config.model))} at temperature {config.judge_temperature}"
    return Judge(model, open_cache(config), identity=identity)


def revision(model: str) -> str:
    """An id of a model's weights: its files' sizes and times, or its commit on the hub."""
    from transformers.utils.hub import cached_file

    if not Path(model).is_dir():
        return f"{model} {Path(str(cached_file(model, 'config.json'))).parent.name}"
    files = {path.name: path.stat() for path in sorted(Path(model).iterdir()) if path.is_file()}
    return f"{model} {[(name, file.st_size, file.st_mtime_ns) for name, file in files.items()]}"


def open_cache(config: Settings) -> Cache:
    """Where the replies of a judge or a teacher are kept."""
    from ratoon.store.database import LOCAL_URL
    from ratoon.store.store import open_store

    given = dict(config)
    url = given.get("database_url") or (LOCAL_URL if given.get("data") else None)
    store = open_store(StoreConfig(database_url=url))
    verdicts = store.verdicts
    weakref.finalize(verdicts, store.close)
    return verdicts
