"""What an agent's logs say that it did, whichever logger wrote them.

A value that the log lacks is ``None``, never zero. ``extra`` keeps the fields that Ratoon does not
know, under their recorded names.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from ratoon.core.actions import as_number
from ratoon.core.episodes import Message, Tool

OutcomeName = Literal["resolved_reward", "profit", "total_reward", "judge_reward", "final_pnl"]

FAILED_ENDINGS = ("error", "timeout", "terminated")
"""The values of ``finalStatus`` that ElizaOS counts as errors."""


def archetype_name(spelled: str) -> str:
    """The one spelling under which an archetype is stored and looked up."""
    return spelled.strip().lower().replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Call:
    """One request to a model, and its answer."""

    messages: tuple[Message, ...]
    """The prompt as the model saw it."""
    response: str
    purpose: str = "action"
    """Usually action, reasoning, response, evaluation or other."""
    tools: tuple[Tool, ...] = ()
    tool_calls: tuple[dict[str, Any], ...] = ()
    """In the layout of a `Message`'s ``tool_calls``."""
    reasoning: str | None = None
    model: str | None = None
    temperature: float | None = None
    action_type: str | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Action:
    """What the agent did in a step."""

    type: str
    parameters: Mapping[str, Any] = field(default_factory=dict)
    success: bool | None = None
    result: Mapping[str, Any] = field(default_factory=dict)
    error: str | None = None
    reasoning: str | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Step:
    """One tick: what the agent knew, asked and did."""

    number: int
    time: datetime | None = None
    state: Mapping[str, Any] = field(default_factory=dict)
    """From before the action, under Babylon's names: ``agentBalance``, ``agentPnL`` and so on."""
    calls: tuple[Call, ...] = ()
    action: Action | None = None
    reward: float | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Trajectory:
    """One recorded episode. Its times are in UTC."""

    id: str
    agent_id: str
    window_id: str
    """The recorded one, or else the hour in which the episode began."""
    steps: tuple[Step, ...]
    scenario_id: str | None = None
    archetype: str | None = None
    start: datetime | None = None
    end: datetime | None = None
    total_reward: float | None = None
    final_pnl: float | None = None
    """As logged. Babylon puts the agent's lifetime profit here; `profit` is the episode's own."""
    final_balance: float | None = None
    judge_reward: float | None = None
    """A score that came with the log."""
    is_training_data: bool = True
    is_evaluation: bool = False
    metrics: Mapping[str, Any] = field(default_factory=dict)
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """May hold hindsight, so it never reaches a prompt."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    outcome: OutcomeName | None = None
    """The quantity to use as its reward, if the user chose one. Logs never set this."""

    @property
    def profit(self) -> float | None:
        """What the episode itself earned."""
        return self.earned(self.final_pnl)

    @property
    def failed(self) -> bool:
        """Whether the log says that it ended in an error, or failed its scenario's checks."""
        is_rejected = self.metadata.get("scenarioStatus") in ("failed", "skipped")
        return is_rejected or self.metrics.get("finalStatus") in FAILED_ENDINGS

    @property
    def has_default_reward(self) -> bool:
        """Whether its only outcome is the reward of 0 with which ElizaOS begins every log."""
        is_untouched = self.extra.get("rewardComponents") == {"environmentReward": 0}
        others = (self.final_pnl, self.judge_reward)
        return is_untouched and self.total_reward == 0 and others == (None, None)

    @property
    def opening_pnl(self) -> float | None:
        """The first ``agentPnL`` of its steps."""
        levels = (as_number(step.state.get("agentPnL")) for step in self.steps)
        return next((level for level in levels if level is not None), None)

    def earned(self, pnl: object) -> float | None:
        """A logged P&L minus the episode's opening P&L, unless scoring by ``final_pnl``."""
        level = as_number(pnl)
        if level is None or self.outcome == "final_pnl" or not (start := self.opening_pnl):
            return level
        return round(level - start, 6)  # so that rounding errors do not break ties


@dataclass(frozen=True)
class Cohort:
    """The trajectories of one window and scenario, comparable as they faced the same conditions."""

    window_id: str
    scenario_id: str | None
    trajectories: tuple[Trajectory, ...]
