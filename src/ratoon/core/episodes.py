"""Conversations, problems, and what happened when a problem was played."""

import math
import reprlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Protocol, SupportsFloat

from ratoon.core.backend import Continuation, Example, Logprobs
from ratoon.core.errors import TaskError

Message = dict[str, Any]
"""A ``role`` and a ``content`` text, with ``tool_calls`` and the like where they apply."""

Tool = dict[str, Any]
"""A function that the model may call: ``{"type": "function", "function": {...}}``."""

RELATIVE_NOISE = 1e-6
ABSOLUTE_NOISE = 1e-12


@dataclass(frozen=True)
class Chat:
    """A conversation and the tools on offer in it."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()


def is_imitated(message: Message) -> bool:
    """Whether a turn is the assistant's, and is not marked by a ``weight`` of 0 as context only."""
    return message["role"] == "assistant" and message.get("weight") != 0


def unmarked(messages: Iterable[Message]) -> tuple[Message, ...]:
    """The messages without their ``weight`` keys, which only training uses."""
    return tuple({k: v for k, v in message.items() if k != "weight"} for message in messages)


@dataclass(frozen=True)
class ToolCall:
    """A function that the model asked to have run."""

    name: str
    arguments: dict[str, Any]
    id: str = field(default="", compare=False)
    """The id that an endpoint gave it, if any."""

    @property
    def function(self) -> dict[str, Any]:
        """The call as it stands under ``function`` in a message."""
        return {"name": self.name, "arguments": self.arguments}


def as_reward(value: object) -> float:
    """A number of any numeric type as a float. Anything else is refused."""
    if isinstance(value, SupportsFloat) and math.isfinite(number := float(value)):
        return number
    raise TaskError(f"a reward must be a finite number or None, not {reprlib.repr(value)}")


def is_tie(rewards: Sequence[float]) -> bool:
    """Whether rewards differ by no more than float32 rounding."""
    noise = ABSOLUTE_NOISE + RELATIVE_NOISE * max(map(abs, rewards))
    return max(rewards) - min(rewards) <= noise


@dataclass(frozen=True)
class RecordedCall:
    """A conversation that ends in a recorded reply."""

    chat: Chat
    praise: float = 1.0
    """Its weight, relative to the episode's other calls, when the advantage is positive."""
    blame: float = 1.0
    """The same weight for a negative advantage."""


@dataclass(frozen=True)
class Recording:
    """A logged attempt at a problem, made before this run by any model."""

    calls: tuple[RecordedCall, ...]
    outcome: "Outcome"
    imitate: bool = True
    """Whether supervised training imitates this attempt if the problem has no demonstration."""


@dataclass(frozen=True)
class Problem:
    """One thing to attempt."""

    id: str
    row: Mapping[str, Any] = field(default_factory=dict)
    """Whatever the task needs to play it."""
    demonstration: Chat | None = None
    """A conversation to imitate in supervised training."""
    label: str | None = None
    """The right answer, where the task is a choice among a few."""
    family: str | None = None
    """Problems of one family are alike: they are batched, held out and counted together."""
    seed: int = 0
    """Set each time the problem is played. All members of the group get the same one."""
    recordings: tuple[Recording, ...] = ()
    """Earlier attempts, for offline training to compare."""
    level: str | None = None
    """Problems of one level are about as hard, so a curriculum judges one by the others."""
    archetype: str | None = None
    """The role that the agent plays. Evaluations report scores by archetype and by level."""

    def __post_init__(self) -> None:
        for name in ("id", "label", "family", "level", "archetype"):
            if not isinstance(value := getattr(self, name), str | None):
                raise TypeError(f"a problem's {name} must be text, not {value!r}")


@dataclass(frozen=True)
class Turn(Continuation):
    """One reply, with exactly the tokens that the model saw before it."""

    logprobs: Logprobs | None = None
    """The log-probabilities at sampling time, or ``None`` for a demonstration."""
    cut_off: bool = False
    praise: float = 1.0
    blame: float = 1.0
    """``praise`` and ``blame`` are copied from the `RecordedCall`, for a logged turn."""
    malformed_calls: int = 0
    written: str = ""
    """Both are copied from the `Reply`, for a sampled turn."""

    def example(self, weight: float, advantage: float) -> Example:
        """The turn to learn from, with the log-probabilities and constraint it was drawn with."""
        return Example(
            self.prompt, self.tokens, weight, advantage, self.logprobs, allowed=self.allowed
        )


@dataclass(frozen=True)
class Outcome:
    """A task's score for an episode."""

    reward: float | None
    """``None`` is no score, which is not the same as zero."""
    parts: Mapping[str, float] = field(default_factory=dict)
    """Named parts of the reward, for the metrics."""
    turn_rewards: tuple[float, ...] = ()
    """Each turn's reward, for per-turn credit. Any remainder of ``reward`` goes to the last
    turn."""
    prediction: str | None = None
    """The predicted label, which is compared with `Problem.label`."""
    valid: bool | None = None
    """Whether the reply had the required format, where there is one."""
    profit: float | None = None
    """The money that was really made, whatever the reward is."""
    attained: float | None = None
    """How near the episode came to the best possible, from 0 to 1, for a curriculum."""
    probability: float | None = None
    """The probability that the model gave to its prediction."""
    weights: Mapping[str, float] = field(default_factory=dict, compare=False)
    """If the reward is a weighted sum of parts, the weight of each. It is only shown."""


@dataclass(frozen=True)
class Episode:
    """One attempt at a problem."""

    turns: tuple[Turn, ...]
    messages: tuple[Message, ...]
    """The conversation as of the last reply, for people and judges to read."""
    outcome: Outcome = field(default_factory=lambda: Outcome(None))
    error: str | None = None
    """Why the episode failed, if it did."""
    tools: tuple[Tool, ...] = ()
    """The tools that were available for the last reply."""
    earlier: tuple[tuple[Message, ...], ...] = ()
    """The episode's other conversations, which ``messages`` does not go on from."""

    @property
    def cut_off(self) -> bool:
        """Whether any reply ran into the limit on its length."""
        return any(turn.cut_off for turn in self.turns)

    @property
    def malformed_calls(self) -> int:
        """How many tool calls were malformed or cut off, and so stayed text."""
        return sum(turn.malformed_calls for turn in self.turns)

    @property
    def reward(self) -> float | None:
        return self.outcome.reward


@dataclass(frozen=True)
class Group:
    """Attempts at one problem, which are compared with each other."""

    problem: Problem
    episodes: tuple[Episode, ...]
    staleness: int | None = None
    """For a group that was sampled ahead of training, the number of weight updates since."""

    def pairs(self) -> list[tuple[Episode, Episode]]:
        """Pair the best episode with the worst, the next best with the next worst, and so on.

        Episodes with identical tokens count as one, with their mean reward. Ties are left out.
        """
        alike = defaultdict(list)
        for episode in self.episodes:
            if episode.reward is not None:
                said = tuple((turn.prompt, turn.tokens) for turn in episode.turns)
                alike[said].append((episode.reward, episode))
        ranked = [(fmean(reward for reward, _ in same), same[0][1]) for same in alike.values()]
        ranked.sort(key=lambda pair: -pair[0])
        return [
            (better, worse)
            for (high, better), (low, worse) in zip(ranked, reversed(ranked), strict=True)
            if high > low and not is_tie([high, low])
        ]


Draw = Callable[[int], list[Group]]
"""Takes a count, and returns about that many groups."""


class GroupSource(Protocol):
    """An endless supply of groups, whose position is saved in checkpoints."""

    def next_groups(self, count: int) -> list[Group]:
        """Up to ``count`` groups: fewer at the end of an epoch, never none."""

    def state(self) -> dict[str, Any]:
        """What `restore` needs, as JSON values."""

    def restore(self, state: Mapping[str, Any]) -> None:
        """Go on exactly as the source that gave this state would have."""
