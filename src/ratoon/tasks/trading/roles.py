"""The archetypes that a model is trained to play, and how each is rewarded."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ratoon.core.episodes import Outcome
from ratoon.core.errors import ConfigError
from ratoon.core.seeds import derive_seed
from ratoon.core.trajectories import Trajectory
from ratoon.rewards import Archetype, score_trajectories

_SIZE_AVERSION = 4
"""At the built-in risk penalty, the best bet on the best news is then half of the stake limit."""


@dataclass(frozen=True)
class Roles:
    """One archetype, or a weighted mix of them."""

    archetypes: tuple[Archetype, ...]
    weights: tuple[float, ...]
    named: bool
    """Whether the prompt says which to play, as that of a mix must."""

    @classmethod
    def parse(cls, text: str, known: Mapping[str, Archetype]) -> "Roles":
        """Read ``degen``, or a mix such as ``trader:2,degen:1``. A weight is 1 unless given."""
        if text.strip().lower() == "all":
            raise ConfigError("`ratoon sweep` trains all archetypes, with an adapter for each.")
        entries = [entry.partition(":") for entry in text.split(",") if entry.strip()]
        if not entries:
            raise ConfigError("--archetype needs a name, or a mix such as trader:2,degen:1.")
        archetypes = tuple(known[name] for name, _, _ in entries)
        weights = tuple(_weight(weight) if colon else 1.0 for _, colon, weight in entries)
        return cls(archetypes, weights, named=len(entries) > 1 or ":" in text)

    def draw(self, seed: int) -> Archetype:
        """The role of the group with this seed."""
        return random.Random(derive_seed(seed, "role")).choices(self.archetypes, self.weights)[0]


@dataclass(frozen=True, kw_only=True)
class Performance(Outcome):
    """An outcome by profit alone, which awaits its group to be scored in a role."""

    trajectory: Trajectory
    stakes: tuple[float, ...]
    """Of its bets, in units of the stake limit."""


def score_in_role(group: Sequence[Performance], role: Archetype) -> list[Outcome]:
    """The archetype's composite, with the price of risk taken from its P&L part.

    The reward is of the whole episode, so it comes with the last turn. `Outcome.attained` is left
    out, as it measures profit: a curriculum would take a perfect social butterfly for hopeless.
    """
    weight = role.weights["pnl"] / sum(role.weights.values())
    without_pnl = replace(role, weights={**role.weights, "pnl": 0.0})
    manners = score_trajectories([played.trajectory for played in group], without_pnl)
    outcomes = []
    for played, manner in zip(group, manners, strict=True):
        pnl = _worth(played, role)
        reward = weight * pnl + (1 - weight) * (manner.reward or 0.0)
        parts = {**played.parts, **manner.parts, "pnl": pnl}
        by_turn = (*[0.0] * (len(played.turn_rewards) - 1), reward)
        outcomes.append(Outcome(reward, parts, by_turn, valid=played.valid, profit=played.profit))
    return outcomes


def _worth(played: Performance, role: Archetype) -> float:
    """The gain in a turn, less a charge for each bet that grows with the square of its stake.

    The stake limit rules out what the composite calls reckless. Without the charge, every role
    would do best to stake all that it may on the slightest edge.
    """
    gain = sum(played.turn_rewards)
    charge = role.risk_penalty * sum(1 + _SIZE_AVERSION * stake**2 for stake in played.stakes)
    return (max(gain, gain * role.loss_weight) - charge) / len(played.turn_rewards)


def _weight(text: str) -> float:
    try:
        weight = float(text)
    except ValueError:
        weight = math.nan
    if not 0 < weight < 1e9:
        raise ConfigError(f"--archetype: a weight must be a number above 0, not {text!r}.")
    return weight
