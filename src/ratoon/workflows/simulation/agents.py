"""From the names of agents to what replies for them."""

import difflib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from ratoon.core.episodes import Problem
from ratoon.core.errors import ConfigError, TaskError
from ratoon.core.event_loop import EventLoop
from ratoon.core.seeds import derive_seed
from ratoon.core.task import Policy
from ratoon.market import AGENTS
from ratoon.tasks.function import FunctionTask
from ratoon.tasks.trading.schema import reply_schema
from ratoon.tasks.trading.seat import Seat
from ratoon.workflows.registry.names import names_version
from ratoon.workflows.running.folder import weights_in
from ratoon.workflows.settings.layers import flag
from ratoon.workflows.settings.model import ModelConfig
from ratoon.workflows.settings.simulate import SimulateConfig
from ratoon.workflows.setup.weights import is_adapter

MODEL = "model"
"""The agent that ``--model`` and ``--adapter`` make."""

_OF_MODELS = {*ModelConfig.model_fields, "constrain"} - {"seed"}


@dataclass(frozen=True)
class Speaker:
    """Replies for many seats at once."""

    model: str
    reply: Callable[[Sequence[Seat]], list[str]]


def agent_names(config: SimulateConfig) -> list[str]:
    """One for each seat of a world. They are checked, and no model is loaded yet."""
    names = [name.lower() if name.lower() in (*AGENTS, MODEL) else name for name in config.agent]
    has_base = any(map(_is_adapter, names))
    if MODEL not in names and (config.adapter or (config.model and not has_base)):
        names.append(MODEL)
    if not names:
        raise ConfigError(f"Say who plays: --agent {', '.join(AGENTS)}, a model or an adapter.")
    for name in names:
        if not (name in (*AGENTS, MODEL) or _names_weights(name)):
            near = difflib.get_close_matches(name, AGENTS, n=1)
            choices = f"Use {', '.join(AGENTS)}, or the folder or hub name of a model or adapter."
            hint = f"Did you mean {near[0]}?" if near else choices
            raise ConfigError(f"There is no agent {name!r}. {hint}")
    unused = config.model_dump(include=_OF_MODELS, exclude_defaults=True)
    if unused and AGENTS.keys() >= {*names}:
        raise ConfigError(f"{flag(next(iter(unused)))} does not apply here: no agent is a model.")
    return names


def speaker(name: str, config: SimulateConfig, loop: EventLoop) -> Speaker:
    """A scripted agent, or a model that is loaded now."""
    if name in AGENTS:
        return Speaker(f"scripted/{name}", lambda seats: [seat.scripted(name) for seat in seats])

    from ratoon.workflows.setup.model import ModelSetup  # scripted agents need no torch

    if _is_adapter(name):
        config = config.model_copy(update={"adapter": Path(name)})
    elif name != MODEL:
        config = config.model_copy(update={"model": name, "adapter": None})
    setup = ModelSetup(config)
    player = setup.player(FunctionTask(_ask, None), setup.load(), config.temperature, loop)
    seeds = (derive_seed(config.seed, name, batch) for batch in count())

    def reply(seats: Sequence[Seat]) -> list[str]:
        groups = player.play([_pose(seat, config.constrain) for seat in seats], 1, next(seeds))
        for group in groups:
            if error := group.episodes[0].error:
                raise TaskError(f"{name} cannot play {group.problem.id}: {error}")
        return [group.episodes[0].messages[-1]["content"] for group in groups]

    return Speaker(str(setup.config.adapter or setup.config.model), reply)


def _names_weights(name: str) -> bool:
    return "/" in name or names_version(name) or bool(name and Path(name).is_dir())


def _is_adapter(name: str) -> bool:
    return name not in (*AGENTS, MODEL) and (names_version(name) or is_adapter(weights_in(name)))


def _pose(seat: Seat, constrain: bool) -> Problem:
    schema = reply_schema(seat.seen) if constrain else None
    return Problem(seat.world.scenario.id, {"messages": seat.prompt, "schema": schema})


async def _ask(problem: Problem, policy: Policy) -> None:
    await policy(problem.row["messages"], schema=problem.row["schema"])
