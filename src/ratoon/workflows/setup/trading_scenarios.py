"""From settings to the scenarios that are played."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, islice

from ratoon.core.errors import ConfigError, DataError
from ratoon.core.progress import Progress
from ratoon.core.task import Split
from ratoon.market import (
    DIFFICULTIES,
    Scenario,
    read_snapshot,
    scenario,
    scenario_ids,
    scenario_like,
)
from ratoon.workflows.settings.layers import flag
from ratoon.workflows.settings.logs import LogsConfig
from ratoon.workflows.settings.trading import MarketConfig

logger = logging.getLogger(__name__)

_CAVEATS_SHOWN = 4


def pool(config: MarketConfig, split: Split, count: int) -> list[Scenario]:
    """Up to so many of a split's first scenarios, with the difficulties in turn."""
    listed = [scenario_ids(difficulty, split) for difficulty in _difficulties(config)]
    ids = chain.from_iterable(zip(*listed, strict=True))
    return [scenario(id, shuffled_news=config.shuffle_news) for id in islice(ids, count)]


def own_scenarios(
    config: MarketConfig, logs: LogsConfig, progress: Progress, *, to_test: bool
) -> tuple[list[Scenario], tuple[str, ...]]:
    """Those of the user's snapshots and logs, and what is wrong with each broken record.

    Logs that are marked for evaluation are used only ``to_test``.
    """
    if config.snapshot and config.shuffle_news:
        raise ConfigError("--shuffle-news cannot go with --snapshot, which is replayed as it is.")
    found = [read_snapshot(path) for path in config.snapshot]
    if len({snapshot.id for snapshot in found}) < len(found):
        raise ConfigError("Each --snapshot needs a file name of its own, which becomes its id.")
    refused: tuple[str, ...] = ()
    if config.logged_scenarios or logs.data:
        logged, refused = _logged(config, logs, progress, to_test)
        found += logged
    elif unused := logs.model_dump(include={*LogsConfig.model_fields}, exclude_defaults=True):
        raise ConfigError(
            f"{flag(next(iter(unused)))} does not apply here: no logs are read without --data "
            "or --logged-scenarios."
        )
    _pass_on_caveats(found)
    return found, refused


def check_difficulty_applies(config: MarketConfig, played: Sequence[Scenario]) -> None:
    """Refuse a difficulty where only snapshots are played."""
    if config.difficulty and played and all(found.recording for found in played):
        raise ConfigError("--difficulty does not apply here: a snapshot is replayed as it is.")


def _logged(
    config: MarketConfig, logs: LogsConfig, progress: Progress, to_test: bool
) -> tuple[list[Scenario], tuple[str, ...]]:
    from ratoon.workflows.logs.reading import (
        load_cohorts,  # the store's libraries are slow to import
    )

    if "min_agents" not in logs.model_fields_set:
        logs = logs.model_copy(update={"min_agents": 1})
    loaded = load_cohorts(logs, progress, to_test=to_test)
    cohorts = loaded.cohorts + (loaded.evaluation if to_test else ())
    found, faults = [], []
    for trajectory in (t for cohort in cohorts for t in cohort.trajectories):
        for difficulty in _difficulties(config):
            try:
                like = scenario_like(trajectory, difficulty)
                found.append(replace(like, shuffled_news=config.shuffle_news))
            except DataError as error:
                faults.append(error)
    if not found:
        raise DataError(f"No trajectory gives a scenario. The first, {faults[0]}.")
    if faults:
        logger.warning("Trajectories that give no scenario: %d. First, %s.", len(faults), faults[0])
    return found, loaded.refused


def _pass_on_caveats(scenarios: Sequence[Scenario]) -> None:
    caveats = [*dict.fromkeys(caveat for found in scenarios for caveat in found.caveats)]
    for caveat in caveats[:_CAVEATS_SHOWN]:
        logger.warning("%s", caveat)
    if more := caveats[_CAVEATS_SHOWN:]:
        logger.warning("The scenarios have %d more such caveats.", len(more))


def _difficulties(config: MarketConfig) -> list[str]:
    return [name for name in DIFFICULTIES if name in (config.difficulty or ("easy",))]
