"""Users' reward functions, weighted and added up."""

import copy
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ratoon.core.chats import Message
from ratoon.core.episodes import Outcome
from ratoon.core.errors import TaskError, describe
from ratoon.core.rewards import as_reward

RewardFunction = Callable[
    [list[Message], str, dict[str, Any]], float | Awaitable[float | None] | None
]
"""``(messages, reply, row)`` to a score, or to ``None`` for no score. It may be async."""


@dataclass(frozen=True)
class Reward:
    """A reward function, with its name in the metrics and its weight in the sum."""

    name: str
    function: RewardFunction
    weight: float = 1.0


async def score_reply(
    rewards: Sequence[Reward], messages: Sequence[Message], reply: str, row: Mapping[str, Any]
) -> Outcome:
    """The weighted sum of the rewards, each of which gets its own copy of the arguments.

    If any gives no score, neither does the sum: leaving a part out would count it as zero.

    Raises:
        TaskError: A function raised, or returned something other than a number or ``None``.
    """
    parts = {}
    for reward in rewards:
        try:
            value = reward.function(copy.deepcopy([*messages]), reply, copy.deepcopy({**row}))
            if inspect.isawaitable(value):
                value = await value
            if value is not None:
                parts[reward.name] = as_reward(value)
        except Exception as error:
            raise TaskError(f"the reward {reward.name} failed: {describe(error)}") from error
    if not parts or len(parts) < len(rewards):
        return Outcome(None, parts)
    return Outcome(sum(reward.weight * parts[reward.name] for reward in rewards), parts)
