"""The settings of trading, and the scenarios and the task that follow from them."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any, Literal

from ratoon.config.settings import Repeatable, SavedDefault, Settings, Unused
from ratoon.core.episodes import Problem
from ratoon.core.errors import ConfigError, DataError
from ratoon.core.progress import Progress
from ratoon.core.seeds import fingerprint
from ratoon.core.task import Split, Task
from ratoon.market import Scenario, read_snapshot, scenario, scenario_ids, scenario_like
from ratoon.market.scenarios import DIFFICULTIES
from ratoon.rewards import load_archetypes
from ratoon.rewards.builder import RoleConfig
from ratoon.store.settings import LogsConfig, StoreConfig
from ratoon.tasks.builder import BuildContext, ConstrainConfig, SavedProblems, TaskBuilder
from ratoon.tasks.trading.task import Roles, TradingTask

logger = logging.getLogger(__name__)

_CAVEATS_SHOWN = 4

_NOT_OFFLINE = Unused("with --mode offline", lambda config: config.mode == "offline")
_WORLDS_CHECKED = 20
_PROBES = ("wait", "random", "momentum", "informed")
"""Saved suites hold a hash of these agents' profits, so the list is part of their format."""
SIZES: dict[Split, int] = {"train": 1200, "validation": 100, "test": 400}
"""How many of the pool's scenarios are used, unless ``eval_size`` asks for a larger test."""


class MarketConfig(ConstrainConfig):
    """Which worlds are played, and how a model replies in them."""

    difficulty: Annotated[tuple[Literal["easy", "medium", "hard"], ...], Repeatable] = ()
    """For trading: how much goes on in a world. By default easy. May be repeated."""
    snapshot: Annotated[tuple[Path, ...], Repeatable, _NOT_OFFLINE] = ()
    """For trading: a recorded market to replay. May be repeated."""
    logged_scenarios: bool = False
    """For trading: take markets and balances from the store's logs, as --data does from files."""
    shuffle_news: bool = False
    """For trading: a control, in which the news has nothing to do with the outcomes."""


class ProfitConfig(Settings):
    """Which worlds are played, and how a model replies in them."""

    profit: Annotated[Literal["expected", "realised"], _NOT_OFFLINE, SavedDefault("expected")] = (
        "realised"
    )
    """For trading: the profit that training rewards. The score is always the realised one."""


def pool(config: MarketConfig, split: Split, count: int) -> list[Scenario]:
    """The first ``count`` scenarios of a split, alternating between the difficulties."""
    listed = [scenario_ids(difficulty, split) for difficulty in _difficulties(config)]
    ids = chain.from_iterable(zip(*listed, strict=True))
    return [scenario(id, shuffled_news=config.shuffle_news) for id in islice(ids, count)]


def own_scenarios(
    config: MarketConfig, logs: LogsConfig, progress: Progress, *, to_test: bool
) -> tuple[list[Scenario], tuple[str, ...]]:
    """The scenarios from the user's snapshots and logs, and an error for each broken record.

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
    else:
        selecting = LogsConfig.model_fields.keys() - StoreConfig.model_fields
        logs.refuse("no logs are read without --data or --logged-scenarios", *sorted(selecting))
    _pass_on_caveats(found)
    return found, refused


def check_difficulty_applies(config: MarketConfig, played: Sequence[Scenario]) -> None:
    """Refuse a difficulty where only snapshots are played."""
    if config.difficulty and played and all(found.recording for found in played):
        raise ConfigError("--difficulty does not apply here: a snapshot is replayed as it is.")


def _logged(
    config: MarketConfig, logs: LogsConfig, progress: Progress, to_test: bool
) -> tuple[list[Scenario], tuple[str, ...]]:
    from ratoon.store.selection import load_cohorts  # the store's libraries are slow to import

    loaded = load_cohorts(logs.with_defaults({"min_agents": 1}), progress, to_test=to_test)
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


class TradingBuilder(TaskBuilder, MarketConfig, ProfitConfig, RoleConfig, LogsConfig):
    """The simulator's scenarios, or those of the user's snapshots and logs."""

    @property
    def has_data(self) -> bool:
        return self.reads_store or bool(self.snapshot)

    @property
    def reads_store(self) -> bool:
        return self.logged_scenarios or self.data is not None

    def build(self, context: BuildContext) -> Task:
        """The user's scenarios take the place of the training pool, or of the whole test."""
        if self.archetype is None:
            self.refuse("there is no --archetype to take from it", "rubrics")
        roles = self._roles()
        sizes: dict[Split, int] = {**SIZES, "test": max(SIZES["test"], self.eval_size or 0)}
        scenarios = {split: pool(self, split, size) for split, size in sizes.items()}
        if len(scenarios["test"]) < sizes["test"]:
            raise ConfigError(
                f"--eval-size: there are only {len(scenarios['test'])} test scenarios."
            )
        own, refused = own_scenarios(self, self, context.progress, to_test=context.only_test)
        if own:
            scenarios = {"test": own} if context.only_test else scenarios | {"train": own}
        check_difficulty_applies(self, scenarios["test"])
        task = TradingTask(scenarios, profit=self.profit, roles=roles, constrain=self.constrain)
        task.refused = refused
        return task

    def check_run(self, config: Any) -> None:
        if self.logged_scenarios and config.mode in ("offline", "hybrid"):
            raise ConfigError(
                "--logged-scenarios needs --mode online, where logs are not trained on."
            )

    def reopen(self, saved: SavedProblems, context: BuildContext) -> Task:
        worlds, roles = saved.scenarios, self._roles()
        return TradingTask(
            {"test": worlds}, profit=self.profit, roles=roles, constrain=self.constrain
        )

    def scenarios(self, task: Task, problems: Sequence[Problem]) -> tuple[Scenario, ...]:
        assert isinstance(task, TradingTask)
        return tuple(map(task.scenario, problems))

    def rules(self, saved: SavedProblems) -> str:
        """Scripted agents play the first worlds, which shows any change in the simulator."""
        roles, probe = self._roles(), TradingTask({"train": saved.scenarios[:_WORLDS_CHECKED]})
        played = [
            (problem.demonstration, [f"{probe.baseline(problem, name):z.2f}" for name in _PROBES])
            for problem in probe.problems("train")
        ]
        return fingerprint([played, [role.hash for role in roles.archetypes] if roles else []])

    def _roles(self) -> Roles | None:
        if self.archetype is None:
            return None
        return Roles.parse(self.archetype, load_archetypes(self.rubrics))
