"""From settings to the task ``trading``."""

from ratoon.core.errors import ConfigError
from ratoon.core.progress import Progress
from ratoon.core.task import Split, Task
from ratoon.rewards import load_archetypes
from ratoon.tasks.trading import Roles, TradingTask
from ratoon.workflows.settings.task import TaskConfig
from ratoon.workflows.setup.trading_scenarios import check_difficulty_applies, own_scenarios, pool

SIZES: dict[Split, int] = {"train": 1200, "validation": 100, "test": 400}
"""How many of the pool's scenarios are used, unless ``eval_size`` asks for a larger test."""


def build_trading_task(config: TaskConfig, progress: Progress, only_test: bool) -> Task:
    """Snapshots and logs take the place of the training pool, or with ``only_test`` of the test."""
    if config.logged_scenarios and dict(config).get("mode") in ("offline", "hybrid"):
        raise ConfigError("--logged-scenarios needs --mode online, where logs are not trained on.")
    if config.rubrics and config.archetype is None:
        raise ConfigError("--rubrics does not apply here without an --archetype to take from it.")
    roles = None
    if config.archetype is not None:
        roles = Roles.parse(config.archetype, load_archetypes(config.rubrics))

    sizes: dict[Split, int] = {**SIZES, "test": max(SIZES["test"], config.eval_size or 0)}
    scenarios = {split: pool(config, split, size) for split, size in sizes.items()}
    if len(scenarios["test"]) < sizes["test"]:
        raise ConfigError(f"--eval-size: there are only {len(scenarios['test'])} test scenarios.")
    own, refused = own_scenarios(config, config, progress, to_test=only_test)
    if own:
        scenarios = {"test": own} if only_test else scenarios | {"train": own}
    check_difficulty_applies(config, scenarios["test"])
    task = TradingTask(scenarios, measure=config.profit, roles=roles, constrain=config.constrain)
    task.refused = refused
    return task
