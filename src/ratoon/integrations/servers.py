"""Starting the servers that a run needs, unless the user runs them."""

import logging
import shutil
from collections.abc import Callable, Coroutine, Mapping
from typing import TYPE_CHECKING, Annotated, Any

from ratoon.config.settings import Mark, Unused
from ratoon.core.errors import ConfigError, ServiceError
from ratoon.services.processes import Service, running
from ratoon.training.extension import Extension

if TYPE_CHECKING:
    from ratoon.training.session import Session

logger = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
HOW_TO_GET = {"run-api": "uv tool install atroposlib", "vllm": "uv tool install vllm"}

_NO_SERVER = Unused(
    "without --sampler vllm or --task atropos",
    lambda config: not config.sampler and config.task != "atropos",
)


class ServerExtension(Extension):
    """Servers that a run starts."""

    skip_services: Annotated[bool, Mark.MAY_CHANGE, _NO_SERVER] = False
    """Use the vLLM or Atropos API that is already running, in place of starting one."""


def require_program(program: str) -> None:
    if not shutil.which(program):
        raise ConfigError(
            f"This run starts {program}, which is not on the PATH. Run `{HOW_TO_GET[program]}`, "
            "or start it yourself and add --skip-services."
        )


def start(
    session: "Session",
    name: str,
    file: str,
    command: list[str],
    variables: Mapping[str, str | None] | None = None,
) -> Service:
    """Run a program for as long as the session lasts, with its output in the run's folder."""
    log = session.folder / "logs" / f"{file}.log"
    logger.info("%s starts, and logs to %s.", name, log)
    session.services.append(session.stack.enter_context(running(name, command, log, variables)))
    return session.services[-1]


def wait_until_ready(
    session: "Session",
    service: Service,
    port: int,
    probe: Callable[[], Coroutine[Any, Any, object]],
) -> None:
    """Wait until ``probe`` gets its answer from a server that was just started."""

    def answers() -> bool:
        try:
            session.loop.run(probe())
        except ServiceError:
            return False
        return True

    service.wait_for(port, answers, session.plan.config.remote_timeout)
