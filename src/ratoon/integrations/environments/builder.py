"""What the libraries' tasks share: arguments, and splits that have no prompt in common."""

import json
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator

from ratoon.config.plugins import extra_version, require_extra
from ratoon.config.settings import Count, Repeatable
from ratoon.core.episodes import Problem
from ratoon.core.errors import ConfigError, RatoonError, TaskError, describe
from ratoon.core.seeds import fingerprint
from ratoon.core.task import Policy, Score, Split, Task
from ratoon.tasks.builder import BuildContext, SavedProblems, TaskBuilder
from ratoon.tasks.dataset import TEST, divided

GENERATED_PROBLEMS = 2500
_CHANGED = "The environment has changed, or does not make the same problems every time."


def read_arguments(texts: Iterable[str]) -> dict[str, Any]:
    """Turn ``a.b=1`` into ``{"a": {"b": 1}}``. A value is JSON, or else text."""
    arguments: dict[str, Any] = {}
    for text in texts:
        key, equals, value = text.partition("=")
        *parents, last = path = key.strip().replace("-", "_").split(".")
        if not (equals and all(path)):
            raise ValueError("write each as name=value")
        table = arguments
        for parent in parents:
            if not isinstance(table := table.setdefault(parent, {}), dict):
                raise ValueError(f"{parent} has a value, so it cannot have parts too")
        table[last] = value
        with suppress(ValueError):
            table[last] = json.loads(value)
    return arguments


def _readable(texts: tuple[str, ...]) -> tuple[str, ...]:
    read_arguments(texts)
    return texts


Arguments = Annotated[tuple[str, ...], AfterValidator(_readable), Repeatable]


@dataclass(frozen=True)
class Drawn:
    """One of an environment's problems."""

    row: Mapping[str, Any]
    """All that tells it from the others, as JSON values."""
    asked: object
    """Problems that ask the same stay in one split."""
    play: Callable[[Policy], Awaitable[Score]]

    def problem(self) -> Problem:
        return Problem(fingerprint(self.row), self.row, family=fingerprint(self.asked))


class EnvironmentTask(Task):
    """Divides the drawn problems like a file's rows, and has the environment play them."""

    def __init__(self, drawn: Sequence[Drawn], test: Sequence[Drawn], split_seed: int) -> None:
        self.plays: dict[str, Callable[[Policy], Awaitable[Score]]] = {}
        rest, held_out = self._distinct(drawn), self._distinct(test)
        families = {problem.family for problem in held_out}
        self._splits = divided([p for p in rest if p.family not in families], held_out, split_seed)

    def _distinct(self, drawn: Sequence[Drawn]) -> list[Problem]:
        problems = {}
        for each in drawn:
            problem = each.problem()
            problems[problem.id], self.plays[problem.id] = problem, each.play
        return list(problems.values())

    def problems(self, split: Split) -> Sequence[Problem]:
        return self._splits[split]

    async def play(self, problem: Problem, policy: Policy) -> Score:
        if problem.id not in self.plays:
            raise TaskError(f"There is no problem {problem.id}. {_CHANGED}")
        return await self.plays[problem.id](policy)


class EnvironmentBuilder(TaskBuilder):
    """Environments of reasoning-gym and verifiers."""

    extra: ClassVar[str]
    score_range: ClassVar[tuple[float, float] | None] = None

    env_arg: Arguments = ()
    """An argument of the environment, as NAME=VALUE. May be repeated."""
    test_env_arg: Arguments = ()
    """An argument that differs for the test, such as taskset.split=test. May be repeated."""
    env_problems: Count | None = None
    """How many problems to take. By default 2,500 of a generator, and all of a fixed set."""

    @property
    def name(self) -> str:
        return str(self.task).partition(":")[2]

    @abstractmethod
    def draw(self, arguments: dict[str, Any], generated: int) -> list[Drawn]:
        """The environment's problems, or the first ``generated`` if they have no end."""

    def build(self, context: BuildContext) -> EnvironmentTask:
        require_extra(self.extra, f"--task {self.task}")
        count = self.env_problems or GENERATED_PROBLEMS
        drawn = self._draw(self.env_arg, count)[: self.env_problems]
        test = []
        if self.test_env_arg:
            test = self._draw((*self.env_arg, *self.test_env_arg), min(count, TEST.most))
        task = EnvironmentTask(drawn, test, self.split_seed)
        task.reward_range = self.score_range
        if context.is_training and not task.problems("train"):
            raise ConfigError(
                f"All of the {len(task.plays)} different problems of {self.task} ask what a test "
                "problem asks, so none is left to train on."
            )
        return task

    def _draw(self, arguments: Sequence[str], generated: int) -> list[Drawn]:
        try:
            drawn = self.draw(read_arguments(arguments), generated)
        except RatoonError:
            raise
        except Exception as error:
            raise ConfigError(f"Cannot load {self.task}: {describe(error)}") from error
        if not drawn:
            raise ConfigError(
                f"{self.task} has no problems with {', '.join(arguments) or 'its defaults'}."
            )
        return drawn

    def reopen(self, saved: SavedProblems, context: BuildContext) -> Task:
        task = self.build(context)
        if any(problem.id not in task.plays for problem in saved.problems):
            raise TaskError(f"{self.task} lacks some of the suite's problems. {_CHANGED}")
        return task

    def rules(self, saved: SavedProblems) -> str:
        require_extra(self.extra, f"--task {self.task}")
        return extra_version(self.extra)
