"""The task ``agent``: a program in any language, which is run once for each episode."""

import asyncio
import hashlib
import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BaseModel, ConfigDict, FiniteFloat, TypeAdapter, ValidationError

from ratoon.config.settings import Count, Mark, Positive
from ratoon.core.episodes import Outcome, Problem
from ratoon.core.errors import ConfigError, TaskError
from ratoon.core.seeds import fingerprint
from ratoon.core.servers import redact
from ratoon.core.task import Policy, Score, Task
from ratoon.formats.json_text import to_json
from ratoon.services.programs import Program, read_command, started
from ratoon.tasks.builder import BuildContext, RowsBuilder, SavedProblems
from ratoon.tasks.own import FunctionTask

if TYPE_CHECKING:
    from ratoon.rollout.endpoint import PolicyEndpoint

PATIENCE_SECONDS = 2.0
"""How long a batch waits for a program, which needs time to start."""
TICK_SECONDS = 0.1
SHOWN_BYTES = 1000

_SEEDS = 2**31
"""Every language reads a number below this exactly."""
_WITHHELD = (
    *("OPENAI_ADMIN_KEY", "OPENAI_CUSTOM_HEADERS", "OPENAI_PROXY"),
    *("OPENAI_ORG_ID", "OPENAI_ORGANIZATION", "OPENAI_PROJECT_ID"),
)
"""What clients would otherwise send of the user's own account, or where they would send it."""


class AgentBuilder(RowsBuilder):
    """An agent that is a program."""

    agent: str | None = None
    """A command to run for each episode. It reads the problem, asks OPENAI_BASE_URL, and prints
    the reward."""
    agent_timeout: Annotated[Positive, Mark.MAY_CHANGE, Mark.MAY_MOVE] = 120.0
    """Seconds that it has for an episode, besides those in which it waits for the model."""
    agent_max_calls: Annotated[Count, Mark.MAY_CHANGE, Mark.MAY_MOVE] = 100
    """How often it may ask the model in an episode."""
    agent_concurrency: Annotated[Count, Mark.MAY_CHANGE, Mark.MAY_MOVE] = 32
    """How many copies of it run at once. Their calls are sampled together."""

    @property
    def command(self) -> list[str]:
        if self.agent is None:
            raise ConfigError("--task agent needs the command to run, as --agent 'node agent.mjs'.")
        return read_command(self.agent, "--agent", "node agent.mjs")

    def build(self, context: BuildContext) -> Task:
        return FunctionTask(_Agent(self), self.files(context), self.eval_size or 0)

    def reopen(self, saved: SavedProblems, context: BuildContext) -> Task:
        return FunctionTask(_Agent(self))

    def rules(self, saved: SavedProblems) -> str:
        """The files that the command names, such as its script."""
        files = map(Path, filter(os.path.isfile, self.command))
        return fingerprint([hashlib.sha256(file.read_bytes()).hexdigest() for file in files])


class _Agent:
    """Plays an episode by running the program. Whatever goes wrong loses only that episode."""

    def __init__(self, config: AgentBuilder) -> None:
        self._config = config
        self._command = config.command
        self._places = asyncio.Semaphore(config.agent_concurrency)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker process gets places of its own."""
        return _Agent, (self._config,)

    async def __call__(self, problem: Problem, policy: Policy) -> Score:
        from ratoon.rollout.endpoint import open_endpoint  # --help reads this file
        from ratoon.rollout.player import set_patience

        posed = to_json({"id": problem.id, "seed": problem.seed % _SEEDS, "row": {**problem.row}})
        set_patience(0)
        async with self._places:
            set_patience(PATIENCE_SECONDS)
            with open_endpoint(policy) as endpoint:
                variables = _environment(endpoint)
                async with started(self._command, f"{posed}\n".encode(), variables) as program:
                    fault = await self._wait_for(program, endpoint)
        if not fault:
            try:
                return _read_score(program.stdout)
            except ValidationError:
                fault = 'printed no reward, such as 0.5 or {"reward": 0.5}, as its last line'
        said = redact(_last_output(program), endpoint.key)
        raise TaskError(f"{shlex.join(self._command)} {fault}. {said}")

    async def _wait_for(self, program: Program, endpoint: "PolicyEndpoint") -> str:
        """Wait until the program ends or has to be ended. Returns what it did wrong, if anything.

        Time is counted in ticks, so that none passes while sampling blocks the event loop.
        """
        config, seconds = self._config, 0.0
        while not (program.exited.done() or endpoint.failure):
            if seconds >= config.agent_timeout:
                return f"did not end within {config.agent_timeout:g} s (--agent-timeout)"
            await asyncio.wait([program.exited], timeout=TICK_SECONDS)
            seconds += 0 if endpoint.is_answering else TICK_SECONDS
            if endpoint.calls > config.agent_max_calls:
                return f"asked the model over {config.agent_max_calls} times (--agent-max-calls)"
        if endpoint.failure:
            raise endpoint.failure
        if code := program.exited.result():
            return f"ended with code {code}" if code > 0 else f"was killed by signal {-code}"
        # Its reward would be that of another model, or of none.
        return "" if endpoint.calls else "never asked the model at OPENAI_BASE_URL"


def _environment(endpoint: "PolicyEndpoint") -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in _WITHHELD}
    direct = inherited.get("no_proxy") or inherited.get("NO_PROXY") or "localhost"
    return inherited | {
        "OPENAI_API_KEY": endpoint.key,
        "OPENAI_BASE_URL": endpoint.url,
        "OPENAI_API_BASE": endpoint.url,  # which LangChain prefers
        **dict.fromkeys(("no_proxy", "NO_PROXY"), "*" if direct == "*" else f"{direct},127.0.0.1"),
        "PYTHONUNBUFFERED": "1",  # or a program that is killed loses its last output
    }


class _Reward(BaseModel):
    model_config = ConfigDict(extra="forbid")

    reward: FiniteFloat | None
    parts: dict[str, FiniteFloat] = {}


_SCORE: TypeAdapter[Any] = TypeAdapter(FiniteFloat | list[FiniteFloat] | _Reward | None)


def _read_score(stdout: bytearray) -> Score:
    score = _SCORE.validate_json(stdout.rstrip().rpartition(b"\n")[2], strict=True)
    return Outcome(score.reward, score.parts) if isinstance(score, _Reward) else score


def _last_output(program: Program) -> str:
    streams = {"output": program.stdout, "error": program.stderr}
    ends = [
        f"Its standard {name} ends:\n{end}"
        for name, kept in streams.items()
        if (end := kept.strip()[-SHOWN_BYTES:].decode(errors="replace"))
    ]
    return "\n".join(ends) or "It printed nothing."
