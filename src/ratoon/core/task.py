"""Problems, how to play them, and the event loop that their episodes run on."""

import asyncio
import copy
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Literal, Protocol, TypeVar

from ratoon.core.episodes import Episode, Message, Outcome, Problem, Tool, ToolCall

Split = Literal["train", "validation", "test"]
Metric = Literal[
    "mean reward",
    "mean profit",
    "accuracy",
    "balanced accuracy",
    "loss per token",
    "preference",
    "divergence from the teacher",
]
DIVERGENCE: Metric = "divergence from the teacher"
"""KL in nats per episode. A run that distils is tested by it, if the task has no reward."""

Score = Outcome | float | Sequence[float] | None
"""An `Outcome`, or only a reward, or a reward for each turn, or ``None`` for no score."""

T = TypeVar("T")


@dataclass(frozen=True)
class Reply:
    """What a policy said."""

    text: str
    """Its answer, without reasoning or well-formed tool calls."""
    tool_calls: tuple[ToolCall, ...] = ()
    cut_off: bool = False
    prompt_tokens: int = field(default=0, compare=False)
    completion_tokens: int = field(default=0, compare=False)
    """Both counts are 0 where they are not known."""
    probability: float | None = field(default=None, compare=False)
    """The model's probability of this reply among those allowed, or ``None`` if unknown."""
    reasoning: str = ""
    malformed_calls: int = 0
    """How many calls were malformed or cut off. They stay in the text."""
    written: str = field(default="", compare=False)
    """All of it as the model wrote it. It may be empty if that is just the text."""

    @property
    def message(self) -> Message:
        """The reply, ready to append to the conversation."""
        calls = [
            {"type": "function", "function": copy.deepcopy(call.function)}
            | ({"id": call.id} if call.id else {})
            for call in self.tool_calls
        ]
        more = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {k: v for k, v in more.items() if v}


class Policy(Protocol):
    """The model, as a task sees it."""

    async def __call__(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        *,
        schema: Mapping[str, Any] | None = None,
        labels: Sequence[str] = (),
        stop: Sequence[str] = (),
        max_tokens: int | None = None,
    ) -> Reply:
        """Reply to a conversation.

        Given a JSON ``schema``, the reply is compact JSON that fits it, unless it is cut off.
        Given ``labels``, it is one of them, or one of the labels that a classifier was trained on.
        ``stop`` and ``max_tokens`` can end it sooner than the run's settings do, but not later.
        """


class Task(ABC):
    """Subclass this to train on problems of your own."""

    metric: Metric = "mean reward"
    """The headline score. The accuracies need labelled problems and predictions, loss per
    token needs demonstrations, and preference needs recordings."""

    reward_range: tuple[float, float] | None = None
    """The minimum and maximum of an episode's headline score. With known bounds, comparing two
    models needs far fewer problems."""

    defaults: Mapping[str, Any] = MappingProxyType({})
    """Settings that suit this task. A config file and flags override them."""

    refused: Sequence[str] = ()
    """A message for each record of the task's files that could not be read."""

    @property
    def warnings(self) -> Sequence[str]:
        """What went wrong so far in ways that a run's result should mention."""
        return ()

    @abstractmethod
    def problems(self, split: Split) -> Sequence[Problem]:
        """The problems of a split, in the same order every time. Validation may be empty."""

    @abstractmethod
    async def play(self, problem: Problem, policy: Policy) -> Score:
        """Play one episode. Any randomness should come from ``problem.seed``."""

    async def score_group(self, problem: Problem, episodes: Sequence[Episode]) -> Sequence[Score]:
        """Score a group's finished episodes together. By default each keeps its own outcome."""
        return [episode.outcome for episode in episodes]

    async def check(self) -> None:  # noqa: B027 - optional for subclasses
        """Raise, before a model is loaded, if the task cannot work."""


class EventLoop:
    """One loop for a whole run, so that a task's clients and locks outlive a batch."""

    def __init__(self) -> None:
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Wait for a coroutine's result, even in a notebook, where a loop already runs."""
        if not _in_a_loop():
            return self._runner.run(coroutine, context=copy_context())
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self._runner.run, coroutine, context=copy_context()).result()

    def close(self) -> None:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self._runner.close).result()


def _in_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
