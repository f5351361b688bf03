"""The market as a task."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from ratoon.core.chats import Chat
from ratoon.core.episodes import Episode, Outcome, Problem
from ratoon.core.seeds import derive_seed
from ratoon.core.task import Policy, Split, Task
from ratoon.market import AGENTS, Scenario, World
from ratoon.tasks.trading.dialogue import turn_rewards
from ratoon.tasks.trading.record import record
from ratoon.tasks.trading.roles import Performance, Roles, score_in_role
from ratoon.tasks.trading.schema import reply_schema
from ratoon.tasks.trading.seat import Measure, Seat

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


class TradingTask(Task):
    """Each member of a group plays a world of its own, and all meet the same news and outcomes.

    Args:
        scenarios: Those of each split.
        measure: The profit that is the reward. The headline score is always realised profit.
        roles: Reward playing these archetypes, in place of profit alone.
        constrain: Hold replies to the actions that are open.
    """

    metric = "mean profit"
    defaults = DEFAULTS

    def __init__(
        self,
        scenarios: Mapping[Split, Sequence[Scenario]],
        *,
        measure: Measure = "expected",
        roles: Roles | None = None,
        constrain: bool = True,
    ) -> None:
        self._splits = scenarios
        self._by_id = {found.id: found for listed in scenarios.values() for found in listed}
        self._measure: Measure = measure
        self._roles = roles
        self._constrain = constrain

    def problems(self, split: Split) -> Sequence[Problem]:
        problems = [
            Problem(scenario.id, {"scenario": scenario.id}, level=scenario.difficulty)
            for scenario in self._splits.get(split, ())
        ]
        return [*map(self._with_demonstration, problems)] if split == "train" else problems

    async def play(self, problem: Problem, policy: Policy) -> Outcome:
        seat = self._seat(problem)
        while not seat.world.finished:
            seat.look()
            schema = reply_schema(seat.seen) if self._constrain else None
            seat.answer((await policy(seat.prompt, schema=schema)).text)
            seat.world.tick()
            seat.settle()

        rewards = turn_rewards(seat.moves, seat.gains(self._measure))
        best = seat.world.best_expected_profit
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
        return Performance(**vars(outcome), trajectory=record(seat, self._measure), stakes=stakes)

    async def score_group(self, problem: Problem, episodes: Sequence[Episode]) -> list[Outcome]:
        outcomes = [episode.outcome for episode in episodes]
        if not self._roles:
            return outcomes
        played = [outcome for outcome in outcomes if isinstance(outcome, Performance)]
        return score_in_role(played, self._roles.draw(problem.seed))

    def baselines(self, problem: Problem) -> dict[str, float]:
        """Each scripted agent's realised profit, in the world that the problem's seed decides."""
        return {name: self._script(problem, name).profits["realised"][-1] for name in AGENTS}

    def draw_archetype(self, problem: Problem) -> str | None:
        """The role that the problem's seed decides, if roles are played."""
        return self._roles.draw(problem.seed).name if self._roles else None

    def scenario(self, problem: Problem) -> Scenario:
        """The world that a problem begins with."""
        return self._by_id[problem.id]

    def _with_demonstration(self, problem: Problem) -> Problem:
        """By the agent that ignores the news, so that it teaches the format and nothing else."""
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
