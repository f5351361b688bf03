"""Letting agents play the market together."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from ratoon.core.event_loop import EventLoop
from ratoon.core.progress import Progress, no_progress
from ratoon.core.seeds import derive_seed
from ratoon.evaluation.results import Evaluation, Trial
from ratoon.market import Scenario, World
from ratoon.tasks.trading.seat import Seat
from ratoon.workflows.registry.names import names_version
from ratoon.workflows.settings.layers import overlay, validate
from ratoon.workflows.settings.simulate import SimulateConfig
from ratoon.workflows.setup.trading_scenarios import check_difficulty_applies, own_scenarios, pool
from ratoon.workflows.simulation.agents import Speaker, agent_names, speaker
from ratoon.workflows.simulation.files import Recorder

WORLDS_AT_ONCE = 100


@dataclass(frozen=True)
class SimulateResult:
    """What the agents earned."""

    agents: Mapping[str, Evaluation]
    """By name. The seats that one agent has in a world count as one in its interval."""
    episodes: int
    output: Path | None
    written: int
    """Trajectory files: one for each seat of each world."""
    refused: tuple[str, ...]
    """A message for each record of the logs that could not be used."""

    @property
    def overall(self) -> Evaluation:
        return Evaluation("mean profit", tuple(t for e in self.agents.values() for t in e.trials))

    @property
    def mean_pnl(self) -> float:
        """The realised profit of an episode, over all agents."""
        return self.overall.score

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95 % interval of `mean_pnl`."""
        return self.overall.interval

    def summary(self) -> dict[str, Any]:
        return {
            "mean_pnl": self.mean_pnl,
            "interval": self.interval,
            "episodes": self.episodes,
            "agents": {
                name: {
                    "mean_pnl": result.score,
                    "interval": result.interval,
                    "parts": {part: asdict(mean) for part, mean in result.parts.items()},
                }
                for name, result in self.agents.items()
            },
            "output": self.output and str(self.output),
            "written": self.written,
            "refused": self.refused,
        }


def simulate(*, progress: Progress = no_progress, **settings: Any) -> SimulateResult:
    """Play worlds in which all the agents have a seat, and write what each did as a trajectory.

    Args:
        progress: Hears how far the work has come.
        **settings: Those of `SimulateConfig`.

    Example:
        >>> ratoon.simulate(agent=["informed", "random"], output="logs").agents["informed"].score
    """
    config = validate(SimulateConfig, overlay(settings))
    names = agent_names(config)
    recorder = Recorder(config.output, config) if config.output else None
    scenarios, refused = _scenarios(config, progress)
    trials: dict[str, list[Trial]] = defaultdict(list)
    with closing(EventLoop()) as loop:
        speakers = {name: speaker(name, config, loop) for name in dict.fromkeys(names)}
        for first in range(0, config.episodes, WORLDS_AT_ONCE):
            progress("Simulating", first, config.episodes)
            start, batch = datetime.now(UTC), scenarios[first : first + WORLDS_AT_ONCE]
            seeds = (derive_seed(config.seed, "simulate", first + i) for i in range(len(batch)))
            tables = [_seat(*world, len(names)) for world in zip(batch, seeds, strict=True)]
            _play(tables, names, speakers)
            for name, seat in (pair for seats in tables for pair in zip(names, seats, strict=True)):
                trials[name].append(_trial(seat))
                if recorder:
                    recorder.write(seat, name, speakers[name].model, start)
        progress("Simulating", config.episodes, config.episodes)
    agents = {name: Evaluation("mean profit", tuple(own)) for name, own in trials.items()}
    written = recorder.written if recorder else 0
    return SimulateResult(agents, config.episodes, config.output, written, refused)


def _scenarios(
    config: SimulateConfig, progress: Progress
) -> tuple[list[Scenario], tuple[str, ...]]:
    logs = config
    if not config.logged_scenarios and any(map(names_version, (config.adapter, *config.agent))):
        logs = config.model_copy(update={"database_url": None})
    own, refused = own_scenarios(config, logs, progress, to_test=config.split != "train")
    check_difficulty_applies(config, own)
    chosen = own or pool(config, config.split, config.episodes)
    return list(islice(cycle(chosen), config.episodes)), refused


def _seat(scenario: Scenario, seed: int, size: int) -> list[Seat]:
    """Agents may read each other's names, so these say nothing of who is behind them."""
    world = World(scenario, seed, [f"agent{number + 1}" for number in range(size)])
    return [Seat(world, name) for name in world.agents]


def _play(
    tables: Sequence[Sequence[Seat]], names: Sequence[str], speakers: Mapping[str, Speaker]
) -> None:
    """All decide on the same prices. The first to act gets the best, so the order rotates."""
    while tables := [seats for seats in tables if not seats[0].world.finished]:
        waiting = defaultdict(list)
        for name, seat in (pair for seats in tables for pair in zip(names, seats, strict=True)):
            seat.look()
            waiting[name].append(seat)
        replies: dict[Seat, str] = {}
        for name, seats in waiting.items():
            replies.update(zip(seats, speakers[name].reply(seats), strict=True))
        for number, table in enumerate(tables):
            first = (number + table[0].seen.tick) % len(table)
            for seat in (*table[first:], *table[:first]):
                seat.answer(replies[seat])
            table[0].world.tick()
            for seat in table:
                seat.settle()


def _trial(seat: Seat) -> Trial:
    """All replays of a snapshot have one history, and so count as one in an interval."""
    scenario, figures = seat.world.scenario, seat.figures()
    history = scenario.id if scenario.recording else str(seat.world.seed)
    return Trial(scenario.id, figures["profit"], family=history, parts=figures)
