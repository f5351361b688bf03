"""The problems of Atropos environments, which only they know."""

from collections.abc import Sequence
from types import MappingProxyType

from ratoon.core.episodes import Problem
from ratoon.core.errors import TaskError
from ratoon.core.task import Policy, Score, Split, Task

_SLOTS: dict[Split, int] = {"train": 10_000, "validation": 0, "test": 1000}


class AtroposTask(Task):
    """Its problems are numbered slots, which the environments' groups fill as they arrive."""

    defaults = MappingProxyType({"method": "grpo", "eval_size": 32})

    def __init__(self) -> None:
        self.refused: list[str] = []

    @property
    def warnings(self) -> Sequence[str]:
        return (
            "The environment chose the groups of both tests. It may have repeated problems that "
            "were trained on, and left out groups whose scores tied.",
        )

    def problems(self, split: Split) -> Sequence[Problem]:
        return [Problem(f"{split}-{index}") for index in range(_SLOTS[split])]

    async def play(self, problem: Problem, policy: Policy) -> Score:
        raise TaskError("An Atropos environment plays its own episodes, and only in training.")
