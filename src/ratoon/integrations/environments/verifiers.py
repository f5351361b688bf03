"""The tasksets of verifiers: loading one, and deciding where its agents run."""

import inspect
from functools import partial
from typing import Any

from ratoon.core.errors import ConfigError
from ratoon.core.seeds import fingerprint
from ratoon.integrations.environments.builder import Drawn, EnvironmentBuilder

MAX_TURNS = 50
"""For an agent that has no limit of its own, since a model can call tools for ever."""
_MIN_DISTINCT_PROMPTS = 10
"""With fewer, the prompt is a game's rules, and the rest of a task's data is the problem."""


class VerifiersBuilder(EnvironmentBuilder):
    """Environments of reasoning-gym and verifiers."""

    extra = "verifiers"

    def draw(self, arguments: dict[str, Any], generated: int) -> list[Drawn]:
        from verifiers.v1.configs.agent import agent_config_fields
        from verifiers.v1.utils import loaders

        from ratoon.integrations.environments.verifiers_server import EnvironmentServer

        arguments.setdefault("taskset", {})["id"] = self.name
        for table in arguments.values():
            if isinstance(table, dict) and "base_url" in table.get("client", {}):
                # verifiers would send PRIME_API_KEY to any host.
                table["client"] = {"type": "eval", "api_key_var": ""} | table["client"]
        config = loaders.resolve_env_config(arguments)
        taskset = loaders.load_taskset(config.taskset)
        tasks = list(taskset if taskset.bounded else taskset.take(generated))
        if not tasks:
            return []

        agents = agent_config_fields(config)
        trained = self._trained(agents)
        agents[trained] = agents[trained].model_copy(
            update={"model": None, "max_turns": agents[trained].max_turns or MAX_TURNS}
        )
        placed = {name: self._placed(name, agent, tasks[0]) for name, agent in agents.items()}
        server = EnvironmentServer(
            loaders.load_environment(config.model_copy(update=placed)), trained
        )

        rows = [
            t.data.model_dump(mode="json", exclude={"idx"}, exclude_defaults=True) for t in tasks
        ]
        return [
            Drawn(row, asked, partial(server.play, task))
            for task, row, asked in zip(tasks, rows, _asked(rows), strict=True)
        ]

    def _trained(self, agents: dict[str, Any]) -> str:
        """The one agent that the model plays. An episode has only one reward."""
        ours = [name for name, agent in agents.items() if agent.client is None]
        if len(ours) != 1 or any(agent.client and not agent.model for agent in agents.values()):
            raise ConfigError(
                f"The model can play one of the agents of {self.task}: {', '.join(agents)}. Give "
                "each other one --env-arg AGENT.model=NAME --env-arg AGENT.client.base_url=URL."
            )
        return ours[0]

    def _placed(self, name: str, agent: Any, task: Any) -> Any:
        """Run a plain chat in this process. Anything that runs programs needs the user's choice.

        Left alone, verifiers gives every agent a shell, in a sandbox that Prime Intellect bills.
        """
        from verifiers.v1.runtimes import SubprocessConfig
        from verifiers.v1.utils.loaders import default_harness_id

        from ratoon.integrations.environments.verifiers_harness import CHAT

        harness = agent.harness
        only_chats = harness.id == "null" if harness else default_harness_id(self.name) == "bash"
        if "runtime" not in agent.model_fields_set:
            if not only_chats or _uses_runtime(task):
                raise ConfigError(
                    f"{self.task} runs programs, which the model may write. Say where, with "
                    f"--env-arg {name}.runtime.type=docker, or prime, or subprocess for this "
                    "machine with no sandbox."
                )
        elif not (only_chats and isinstance(agent.runtime, SubprocessConfig)):
            return agent
        chat = harness.model_copy(update={"id": CHAT.id}) if harness else CHAT
        return agent.model_copy(update={"harness": chat, "runtime": SubprocessConfig()})


def _asked(rows: list[dict[str, Any]]) -> list[Any]:
    prompts = [[row.get("system_prompt"), row.get("prompt")] for row in rows]
    if len(set(map(fingerprint, prompts))) >= _MIN_DISTINCT_PROMPTS:
        return prompts
    return [{key: row[key] for key in row.keys() - {"id", "name"}} for row in rows]


def _uses_runtime(task: Any) -> bool:
    from verifiers.v1 import Task

    kind = type(task)
    own = [
        getattr(task, name)
        for name in ("setup", "finalize", "score")
        if getattr(kind, name) is not getattr(Task, name)
    ]
    judges = (judge.score for judge in task.plugged_judges())
    hooks = (*own, *task.hooks("reward"), *task.hooks("metric"), *judges)
    takes_it = any("runtime" in inspect.signature(hook).parameters for hook in hooks)
    return bool(takes_it or kind.NEEDS_CONTAINER or task.data.image)
