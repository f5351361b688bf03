"""Letting agents play the market together."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ratoon.core.progress import Progress, no_progress
from ratoon.core.seeds import derive_seed
from ratoon.core.task import EventLoop
from ratoon.evaluation.results import Evaluation, Trial
from ratoon.integrations.babylon.recorder import Recorder
from ratoon.tasks.trading.seat import Seat
from ratoon.tasks.trading.simulation import (
    SimulateConfig,
    agent_names,
    chosen_scenarios,
    load_agent,
    play_worlds,
    seat_agents,
)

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
        progress: Is told how far the work has come.
        **settings: Those of `SimulateConfig`.

    Example:
        >>> ratoon.simulate(agent=["informed", "random"], output="logs").agents["informed"].score
    """
    config = SimulateConfig.read(settings)
    names = agent_names(config)
    recorder = Recorder(config.output, config) if config.output else None
    scenarios, refused = chosen_scenarios(config, progress)
    trials: dict[str, list[Trial]] = defaultdict(list)
    with closing(EventLoop()) as loop:
        players = {name: load_agent(name, config, loop) for name in dict.fromkeys(names)}
        for first in range(0, config.episodes, WORLDS_AT_ONCE):
            progress("Simulating", first, config.episodes)
            start, batch = datetime.now(UTC), scenarios[first : first + WORLDS_AT_ONCE]
            seeds = (derive_seed(config.seed, "simulate", first + i) for i in range(len(batch)))
            tables = [seat_agents(*world, len(names)) for world in zip(batch, seeds, strict=True)]
            play_worlds(tables, names, players)
            for name, seat in (pair for seats in tables for pair in zip(names, seats, strict=True)):
                trials[name].append(_trial(seat))
                if recorder:
                    recorder.write(seat, name, players[name].model, start)
        progress("Simulating", config.episodes, config.episodes)
    agents = {name: Evaluation("mean profit", tuple(own)) for name, own in trials.items()}
    written = recorder.written if recorder else 0
    return SimulateResult(agents, config.episodes, config.output, written, refused)


def _trial(seat: Seat) -> Trial:
    """Replays of one snapshot share its price history, so they form one cluster in an interval."""
    scenario, figures = seat.world.scenario, seat.figures()
    history = scenario.id if scenario.recording else str(seat.world.seed)
    return Trial(scenario.id, figures["profit"], family=history, parts=figures)
