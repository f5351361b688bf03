"""The task ``atropos``, its settings, and the servers that a run starts for it."""

import logging
import os
from collections.abc import Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Annotated

from ratoon.config.settings import Limits, Mark, Port, Settings, Unused
from ratoon.core.episodes import Problem
from ratoon.core.errors import ConfigError, TaskError
from ratoon.core.servers import read_address
from ratoon.core.task import Policy, Score, Split, Task
from ratoon.integrations.servers import (
    LOOPBACK,
    ServerExtension,
    require_program,
    start,
    wait_until_ready,
)
from ratoon.integrations.vllm.extension import VllmExtension
from ratoon.services.processes import check_free
from ratoon.services.programs import read_command
from ratoon.tasks.builder import BuildContext, TaskBuilder

if TYPE_CHECKING:
    from ratoon.training.plan import Plan
    from ratoon.training.session import Session

logger = logging.getLogger(__name__)

_NO_ATROPOS = Unused("without --task atropos", lambda config: config.task != "atropos")
_SLOTS: dict[Split, int] = {"train": 10_000, "validation": 0, "test": 1000}


class AtroposTask(Task):
    """Its problems are numbered slots, which the environments' groups fill as they arrive."""

    defaults = MappingProxyType({"method": "grpo", "eval_size": 32})

    def __init__(self) -> None:
        self.refused: list[str] = []

    @property
    def warnings(self) -> Sequence[str]:
        return (
            "The environment chose the groups of both tests. It may have repeated problems that "
            "were trained on, and left out groups whose scores tied.",
        )

    def problems(self, split: Split) -> Sequence[Problem]:
        return [Problem(f"{split}-{index}") for index in range(_SLOTS[split])]

    async def play(self, problem: Problem, policy: Policy) -> Score:
        raise TaskError("An Atropos environment plays its own episodes, and only in training.")


class AtroposBuilder(TaskBuilder):
    """An environment has its own problems and reward, so the task has no settings for them."""

    limits = Limits(
        "--task atropos",
        {"method": "grpo", "mode": "online", "curriculum": False, "credit": "episode"},
    )

    def build(self, context: BuildContext) -> Task:
        if not context.is_training:
            raise ConfigError("--task atropos is only for train, which tests before and after.")
        return AtroposTask()


class AtroposApiConfig(Settings):
    """Atropos."""

    api_port: Annotated[Port, Mark.MAY_CHANGE, _NO_ATROPOS] = 8000
    """The port of the Atropos API on this machine."""
    atropos_url: Annotated[str | None, Mark.SECRET, Mark.MAY_CHANGE, _NO_ATROPOS] = None
    """An Atropos API that is already running. By default ATROPOS_API_URL."""

    @property
    def running_api(self) -> str:
        return self.atropos_url or os.environ.get("ATROPOS_API_URL", "").strip()

    def api_url(self) -> str:
        """The address of the API, whoever starts it."""
        url = self.running_api or f"http://{LOOPBACK}:{self.api_port}"
        source = "--atropos-url or ATROPOS_API_URL"
        return read_address(url, source, "http://localhost:8000", "ATROPOS_API_KEY").url


class AtroposExtension(ServerExtension, AtroposApiConfig):
    """Atropos."""

    atropos_env: Annotated[str | None, Mark.MAY_CHANGE, _NO_ATROPOS] = None
    """For --task atropos: a command that runs an environment for as long as the run lasts."""
    generate_port: Annotated[Port, Mark.MAY_CHANGE, _NO_ATROPOS] = 9001
    """For --task atropos: the port on which environments sample from the current weights."""

    def check(self, plan: "Plan") -> None:
        if not isinstance(plan.task, AtroposTask):
            return
        self.api_url()
        if not (self.skip_services or self.running_api):
            require_program("run-api")
        vllm = plan.config.part(VllmExtension)
        if vllm.sampler and vllm.port == self.generate_port:
            raise ConfigError("--vllm-port and --generate-port must differ.")
        if self.atropos_env is not None:
            _environment_command(self.atropos_env)

    def join(self, session: "Session") -> None:
        """The environments' groups take the place of playing, in training and in the tests."""
        if not isinstance(task := session.plan.task, AtroposTask):
            return
        from ratoon.integrations.atropos.api import AtroposApi
        from ratoon.integrations.atropos.feed import AtroposPlayer, AtroposTester, open_feed

        config, url, port = session.plan.config, self.api_url(), self.api_port
        api = AtroposApi(url, config.remote_timeout)
        if not (self.skip_services or self.running_api):
            check_free("The Atropos API", LOOPBACK, port)
            command = ["run-api", "--host", LOOPBACK, "--port", str(port)]
            wait_until_ready(
                session, start(session, "The Atropos API", "atropos-api", command), port, api.info
            )
        session.loop.run(api.info())
        feed = open_feed(session, api, task.refused, self.generate_port)
        generate = f"http://{LOOPBACK}:{self.generate_port}"
        logger.info("Environments deliver to %s, and sample from %s.", url, generate)
        if self.atropos_env:
            variables = {"ATROPOS_API_URL": url, "RATOON_GENERATE_URL": generate}
            start(
                session,
                "The environment",
                "atropos-env",
                _environment_command(self.atropos_env),
                variables,
            )
        session.make_player = lambda sampler: AtroposPlayer(task, feed, sampler, config.temperature)
        session.make_tester = lambda sampler: AtroposTester(task, feed, sampler)


def _environment_command(text: str) -> list[str]:
    return read_command(text, "--atropos-env", "python env.py serve")
