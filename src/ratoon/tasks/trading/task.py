"""The market as a task, played for profit or in a role."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from types import MappingProxyType
from typing import Any

from ratoon.core.episodes import Chat, Episode, Outcome, Problem
from ratoon.core.errors import ConfigError
from ratoon.core.messages import with_reasoning
from ratoon.core.seeds import derive_seed
from ratoon.core.task import Policy, Split, Task
from ratoon.core.trajectories import Trajectory
from ratoon.market import AGENTS, Scenario, World
from ratoon.rewards import Archetype, score_trajectories
from ratoon.tasks.trading.prompt import reply_schema
from ratoon.tasks.trading.seat import Measure, Seat, record, turn_rewards

_SIZE_AVERSION = 4
"""At the built-in risk penalty, the best bet on the best news is then half of the stake limit."""

DEFAULTS: Mapping[str, Any] = MappingProxyType(
    {
        "method": "sft+grpo",
        "max_tokens": 100,
        "optimizer": "muon",
        "lora_layers": 20,
        "lr_scheduler": "linear",
        "sft_steps": 12,
        "sft_batch_size": 16,
        "sft_lr": 2e-3,
        "grpo_steps": 64,
        "grpo_batch_size": 16,
        "grpo_lr": 1.2e-3,
        "group_size": 16,  # cheap, since equal replies are computed once
        "scale_rewards": False,  # or a group that only paid fees would count as much as any
        "kl_weight": 0.0,
        "entropy_bonus": 0.15,  # keeps both sides in play until the news is understood
    }
)

_AGENT = "agent"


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
    """An outcome by profit alone, with what `score_in_role` needs to rescore it in its group."""

    trajectory: Trajectory
    stakes: tuple[float, ...]
    """The size of each bet, in units of the stake limit."""


def score_in_role(group: Sequence[Performance], role: Archetype) -> list[Outcome]:
    """Score by the archetype's composite reward, with a charge for risk taken from its P&L part.

    The reward is for the whole episode, so it goes to the last turn. `Outcome.attained` is omitted:
    it measures profit, so a curriculum would skip roles that do not aim for profit.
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
        weights = {name: (1 - weight) * own for name, own in manner.weights.items()}
        outcome = Outcome(reward, parts, by_turn, valid=played.valid, profit=played.profit)
        outcomes.append(replace(outcome, weights={"pnl": weight, **weights}))
    return outcomes


def _worth(played: Performance, role: Archetype) -> float:
    """The mean gain per turn, less a charge for each bet that grows with its stake squared.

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


class TradingTask(Task):
    """Each member of a group plays a world of its own, and all meet the same news and outcomes.

    Args:
        scenarios: The scenarios of each split.
        profit: The profit that is the reward. The headline score is always realised profit.
        roles: Reward playing these archetypes, in place of profit alone.
        constrain: Hold replies to the actions that are open.
    """

    metric = "mean profit"
    defaults = DEFAULTS

    def __init__(
        self,
        scenarios: Mapping[Split, Sequence[Scenario]],
        *,
        profit: Measure = "realised",
        roles: Roles | None = None,
        constrain: bool = True,
    ) -> None:
        self._splits = scenarios
        self._by_id = {found.id: found for listed in scenarios.values() for found in listed}
        self._profit: Measure = profit
        self._roles = roles
        self._constrain = constrain
        if not roles and any(found.ticks > 1 for found in scenarios.get("train", ())):
            self.defaults = {**DEFAULTS, "credit": "return"}

    def problems(self, split: Split) -> Sequence[Problem]:
        problems = [
            Problem(scenario.id, {"scenario": scenario.id}, level=scenario.difficulty)
            for scenario in self._splits.get(split, ())
        ]
        return [*map(self._with_demonstration, problems)] if split == "train" else problems

    async def play(self, problem: Problem, policy: Policy) -> Outcome:
        seat, foreseen = self._seat(problem), [0.0]
        while not seat.world.finished:
            seat.look()
            schema = reply_schema(seat.seen) if self._constrain else None
            reply = await policy(seat.prompt, schema=schema)
            seat.answer(with_reasoning(reply.reasoning, reply.text))
            seat.world.tick()
            seat.settle()
            foreseen.append(seat.profit_if_held(self._profit) / seat.seen.stake_limit)

        rewards = turn_rewards(seat.moves, [after - before for before, after in pairwise(foreseen)])
        best = seat.world.best_expected_profit if self._profit == "expected" else None
        outcome = Outcome(
            sum(rewards),
            seat.figures(),
            turn_rewards=rewards,
            valid=all(move.decision for move in seat.moves),
            profit=seat.profits["realised"][-1],
            attained=min(1.0, max(0.0, seat.profits["expected"][-1] / best)) if best else None,
        )
        if not self._roles:
            return outcome
        stakes = tuple(move.stake / seat.seen.stake_limit for move in seat.moves if move.stake)
        return Performance(**vars(outcome), trajectory=record(seat, self._profit), stakes=stakes)

    async def score_group(self, problem: Problem, episodes: Sequence[Episode]) -> list[Outcome]:
        outcomes = [episode.outcome for episode in episodes]
        if not self._roles:
            return outcomes
        played = [outcome for outcome in outcomes if isinstance(outcome, Performance)]
        return score_in_role(played, self._roles.draw(problem.seed))

    def baselines(self, problem: Problem) -> dict[str, float]:
        """Each scripted agent's `baseline`."""
        return {name: self.baseline(problem, name) for name in AGENTS}

    def baseline(self, problem: Problem, agent: str) -> float:
        """A scripted agent's realised profit, in the world that the problem's seed decides."""
        return self._script(problem, agent).profits["realised"][-1]

    def draw_archetype(self, problem: Problem) -> str | None:
        """The role that the problem's seed decides, if roles are played."""
        return self._roles.draw(problem.seed).name if self._roles else None

    def scenario(self, problem: Problem) -> Scenario:
        """The world that a problem begins with."""
        return self._by_id[problem.id]

    def _with_demonstration(self, problem: Problem) -> Problem:
        """Add the random agent's play, which ignores the news and so teaches only the format."""
        seat = self._script(replace(problem, seed=derive_seed(problem.id, "shown")), "random")
        return replace(problem, demonstration=Chat(seat.moves[-1].messages))

    def _script(self, problem: Problem, agent: str) -> Seat:
        seat = self._seat(problem)
        while not seat.world.finished:
            seat.look()
            seat.answer(seat.scripted(agent))
            seat.world.tick()
            seat.settle()
        return seat

    def _seat(self, problem: Problem) -> Seat:
        role = self.draw_archetype(problem) if self._roles and self._roles.named else None
        return Seat(World(self.scenario(problem), problem.seed, [_AGENT]), _AGENT, role)
