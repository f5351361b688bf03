"""Scripted agents and models playing the market together."""

import difflib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, cycle, islice
from pathlib import Path
from typing import Annotated

from ratoon.backends.settings import ModelConfig
from ratoon.config.settings import Count, Repeatable
from ratoon.core.episodes import Problem
from ratoon.core.errors import ConfigError, TaskError
from ratoon.core.messages import with_reasoning
from ratoon.core.progress import Progress
from ratoon.core.seeds import derive_seed
from ratoon.core.task import EventLoop, Policy, Split
from ratoon.market import AGENTS, Scenario, World
from ratoon.store.runs import is_adapter, names_version, weights_in
from ratoon.store.settings import LogsConfig
from ratoon.tasks.own import FunctionTask
from ratoon.tasks.trading.builder import MarketConfig, check_difficulty_applies, own_scenarios, pool
from ratoon.tasks.trading.prompt import reply_schema
from ratoon.tasks.trading.seat import Seat

MODEL = "model"
"""The agent that ``--model`` and ``--adapter`` make."""

_MODEL_SETTINGS = {*ModelConfig.model_fields, "constrain"} - {"seed"}


class _Simulation(MarketConfig):
    """Who plays, and for how long."""

    agent: Annotated[tuple[str, ...], Repeatable] = ()
    """wait, random, momentum, last-news, informed, a model or an adapter. May be repeated."""
    episodes: Count = 100
    """How many worlds are played."""
    output: Path | None = None
    """A new folder for the trajectories. Without it, none are written."""
    split: Split = "train"
    """Whose scenarios are played. Held-out ones are marked, so that they are never trained on."""


class SimulateConfig(ModelConfig, LogsConfig, _Simulation):
    """The settings of `simulate`."""


@dataclass(frozen=True)
class Agent:
    """Replies for many seats at once."""

    model: str
    reply: Callable[[Sequence[Seat]], list[str]]


def agent_names(config: SimulateConfig) -> list[str]:
    """The checked name of the agent in each seat. No model is loaded yet."""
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
    if AGENTS.keys() >= {*names}:
        config.refuse("no agent is a model", *sorted(_MODEL_SETTINGS))
    return names


def load_agent(name: str, config: SimulateConfig, loop: EventLoop) -> Agent:
    """A scripted agent, or a model that is loaded now."""
    if name in AGENTS:
        return Agent(f"scripted/{name}", lambda seats: [seat.scripted(name) for seat in seats])

    from ratoon.backends.model import ModelSetup  # scripted agents need no torch
    from ratoon.rollout.player import Player

    if _is_adapter(name):
        config = config.model_copy(update={"adapter": Path(name)})
    elif name != MODEL:
        config = config.model_copy(update={"model": name, "adapter": None})
    setup = ModelSetup(config)
    player = Player.of(setup, FunctionTask(_ask, None), setup.load(), config.temperature, loop)
    seeds = (derive_seed(config.seed, name, batch) for batch in count())

    def reply(seats: Sequence[Seat]) -> list[str]:
        groups = player.play([_pose(seat, config.constrain) for seat in seats], 1, next(seeds))
        for group in groups:
            if error := group.episodes[0].error:
                raise TaskError(f"{name} cannot play {group.problem.id}: {error}")
        said = [group.episodes[0].messages[-1] for group in groups]
        return [with_reasoning(m.get("reasoning_content", ""), m["content"]) for m in said]

    return Agent(str(setup.config.adapter or setup.config.model), reply)


def _names_weights(name: str) -> bool:
    return "/" in name or names_version(name) or bool(name and Path(name).is_dir())


def _is_adapter(name: str) -> bool:
    return name not in (*AGENTS, MODEL) and (names_version(name) or is_adapter(weights_in(name)))


def _pose(seat: Seat, constrain: bool) -> Problem:
    schema = reply_schema(seat.seen) if constrain else None
    return Problem(seat.world.scenario.id, {"messages": seat.prompt, "schema": schema})


async def _ask(problem: Problem, policy: Policy) -> None:
    await policy(problem.row["messages"], schema=problem.row["schema"])


def chosen_scenarios(
    config: SimulateConfig, progress: Progress
) -> tuple[list[Scenario], tuple[str, ...]]:
    names = (config.adapter, *config.agent)
    if not (config.logged_scenarios or config.data or any(map(names_version, names))):
        config.refuse("no logs or versions are read", "database_url")
    own, refused = own_scenarios(config, config, progress, to_test=config.split != "train")
    check_difficulty_applies(config, own)
    chosen = own or pool(config, config.split, config.episodes)
    return list(islice(cycle(chosen), config.episodes)), refused


def seat_agents(scenario: Scenario, seed: int, size: int) -> list[Seat]:
    """Create a world's seats. Agents see each other's names, so the names are anonymous."""
    world = World(scenario, seed, [f"agent{number + 1}" for number in range(size)])
    return [Seat(world, name) for name in world.agents]


def play_worlds(
    tables: Sequence[Sequence[Seat]], names: Sequence[str], players: Mapping[str, Agent]
) -> None:
    """Play to the end. All see the same prices, and as acting first pays, the order rotates."""
    while tables := [seats for seats in tables if not seats[0].world.finished]:
        waiting = defaultdict(list)
        for name, seat in (pair for seats in tables for pair in zip(names, seats, strict=True)):
            seat.look()
            waiting[name].append(seat)
        replies: dict[Seat, str] = {}
        for name, seats in waiting.items():
            replies.update(zip(seats, players[name].reply(seats), strict=True))
        for number, table in enumerate(tables):
            first = (number + table[0].seen.tick) % len(table)
            for seat in (*table[first:], *table[:first]):
                seat.answer(replies[seat])
            table[0].world.tick()
            for seat in table:
                seat.settle()
