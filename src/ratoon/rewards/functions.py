"""Users' reward functions, weighted and added up."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ratoon.core.episodes import Episode, Message, Outcome, as_reward
from ratoon.core.errors import TaskError, describe
from ratoon.core.messages import answer_of
from ratoon.core.task import Reply
from ratoon.rewards import trl

RewardFunction = Callable[..., Any]
"""``(messages, reply, row)`` to a score or ``None``, or one of TRL's. It may be async.

``reply`` has no reasoning. A function that wants it takes a parameter named ``reasoning``.
"""


@dataclass(frozen=True)
class Reward:
    """A reward function, with its name in the metrics and its weight in the sum."""

    name: str
    function: RewardFunction
    weight: float = 1.0


async def score_reply(
    rewards: Sequence[Reward], messages: Sequence[Message], reply: Reply, row: Mapping[str, Any]
) -> Outcome:
    """The weighted sum of the rewards, each of which gets its own copy of the arguments.

    If any gives no score, neither does the sum: leaving a part out would count it as zero.

    Raises:
        TaskError: A function raised, or returned something other than a number or ``None``.
    """
    parts, answer = {}, answer_of(reply.message)
    for reward in rewards:
        with _blaming(reward):
            wants = wants_reasoning(reward.function)
            value = reward.function(
                copy.deepcopy([*messages]),
                answer,
                copy.deepcopy({**row}),
                **({"reasoning": reply.reasoning} if wants else {}),
            )
            if inspect.isawaitable(value):
                value = await value
            if value is not None:
                parts[reward.name] = as_reward(value)
    total = _total(rewards, parts) if len(parts) == len(rewards) else None
    return Outcome(total, parts, weights=_weights(rewards))


def wants_reasoning(function: RewardFunction) -> bool:
    """Whether a parameter after ``(messages, reply, row)`` is named ``reasoning``."""
    return "reasoning" in [*inspect.signature(function).parameters][3:]


class Rewards:
    """Reward functions in Ratoon's style, which score a reply, and TRL's, which score a group.

    ``None`` from one of TRL's means that it does not apply, so the others still count.

    Attributes:
        all: In the order given.
        own: The functions that take ``(messages, reply, row)``.
        of_trl: The functions with TRL's signature.
    """

    def __init__(self, rewards: Sequence[Reward]) -> None:
        self.all = rewards
        self.own = [reward for reward in rewards if not trl.is_trl(reward.function)]
        self.of_trl = [reward for reward in rewards if trl.is_trl(reward.function)]

    async def score_group(
        self, row: Mapping[str, Any], episodes: Sequence[Episode], size: int
    ) -> list[Outcome]:
        """Add the TRL functions' scores to those that `score_reply` gave each episode."""
        parts = [dict(episode.outcome.parts) for episode in episodes]
        logged: dict[str, float] = {}
        for reward in self.of_trl:
            with _blaming(reward):
                scores = await trl.call(reward.function, trl.arguments(row, episodes, size), logged)
            for part, score in zip(parts, scores, strict=True):
                if score is not None:
                    part[reward.name] = score
        return [
            Outcome(
                _total(self.all, part) if all(own.name in part for own in self.own) else None,
                logged | part,
                weights=_weights(self.all),
            )
            for part in parts
        ]


def _weights(rewards: Sequence[Reward]) -> dict[str, float]:
    return {reward.name: reward.weight for reward in rewards}


def _total(rewards: Sequence[Reward], parts: Mapping[str, float]) -> float | None:
    terms = [reward.weight * parts[reward.name] for reward in rewards if reward.name in parts]
    return sum(terms) if terms else None


@contextmanager
def _blaming(reward: Reward) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise TaskError(f"the reward {reward.name} failed: {describe(error)}") from error
