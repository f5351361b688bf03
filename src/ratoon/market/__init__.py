"""A seeded market in which skill pays. It knows nothing of models or prompts."""

from ratoon.market.agents import AGENTS
from ratoon.market.scenarios import Scenario, scenario, scenario_ids
from ratoon.market.snapshots import read_snapshot, scenario_like
from ratoon.market.world import World

__all__ = [
    "AGENTS",
    "Scenario",
    "World",
    "read_snapshot",
    "scenario",
    "scenario_ids",
    "scenario_like",
]
