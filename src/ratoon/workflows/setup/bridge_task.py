"""From settings to the task that trades through a bridge."""

from ratoon.core.errors import ConfigError
from ratoon.core.task import Task
from ratoon.services import BridgeClient
from ratoon.tasks.trading.bridged import BridgedTradingTask
from ratoon.workflows.settings.bridge import BridgeConfig
from ratoon.workflows.settings.layers import flag
from ratoon.workflows.settings.logs import LogsConfig
from ratoon.workflows.settings.task import TaskConfig

_OF_WORLDS = (
    "difficulty",
    "snapshot",
    "logged_scenarios",
    "shuffle_news",
    *LogsConfig.model_fields,
)
_IDLE = {
    **dict.fromkeys(_OF_WORLDS, "its server makes the worlds"),
    **dict.fromkeys(("archetype", "rubrics", "profit"), "the reward is realised profit"),
    "curriculum": "its worlds have no known difficulty",
}


def bridged_task(config: TaskConfig) -> Task | None:
    """``None`` unless the settings ask for a bridge."""
    given = config.model_dump(exclude_defaults=True)
    if not config.bridge and config.bridge_url is None:
        if idle := [name for name in BridgeConfig.model_fields if name in given]:
            raise ConfigError(f"{flag(idle[0])} needs --bridge-url or --bridge.")
        return None
    given["profit"] = "profit" in config.model_fields_set and config.profit != "realised"
    for name, reason in _IDLE.items():
        if given.get(name):
            raise ConfigError(f"{flag(name)} does not apply with a bridge: {reason}.")
    if "sft" in str(config.method) and given.get("mode") != "offline":
        raise ConfigError(
            "A bridge has no demonstrations for supervised training. Train with --method sft and "
            "no bridge first, and give the result as --adapter."
        )
    client = BridgeClient(config.bridge_url, config.bridge_timeout)
    return BridgedTradingTask(client, config.bridge_ticks, constrain=config.constrain)
