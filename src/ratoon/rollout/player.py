"""Playing a task's problems against a sampler, with the model calls gathered into batches."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Sequence
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, Self, TypeVar

from ratoon.backends.model import ModelSetup
from ratoon.core.backend import Completion, Request, Sampler, Sampling
from ratoon.core.episodes import Episode, Group, Outcome, Problem, as_reward
from ratoon.core.errors import ModelError, ServiceError, TaskError, describe
from ratoon.core.seeds import derive_seed
from ratoon.core.servers import hide_secrets
from ratoon.core.task import EventLoop, Score, Task
from ratoon.rollout.policy import EpisodePolicy, RecordingPolicy
from ratoon.tokens import Renderer

T = TypeVar("T")

PATIENCE_SECONDS = 0.25
"""How long a batch waits for an episode that is busy elsewhere, or blocked by another."""

_PATIENCE_SETTER: ContextVar[Callable[[float], None]] = ContextVar("patience setter")


def set_patience(seconds: float) -> None:
    """Have batches wait this long for the calling episode from now on, if it is in a `Batcher`."""
    if setter := _PATIENCE_SETTER.get(None):
        setter(seconds)


class Batcher:
    """Samples once every unfinished episode is waiting for the model.

    Batches therefore do not depend on scheduling, and a run is reproducible bit for bit. Once an
    episode exceeds its patience, batches stop waiting for it until its next request.
    """

    def __init__(self, sample: Callable[[list[Request]], list[Completion]]) -> None:
        self._sample = sample
        self._waiting: list[tuple[int, Request, asyncio.Future[Completion]]] = []
        self._changed = asyncio.Event()
        self._patience: dict[int, float] = {}
        self._away: set[int] = set()

    async def complete(self, episode: int, request: Request) -> Completion:
        """Queue a request on behalf of the episode at this index of `run`."""
        future: asyncio.Future[Completion] = asyncio.get_running_loop().create_future()
        self._waiting.append((episode, request, future))
        self._changed.set()
        return await future

    async def run(self, episodes: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
        """Run the episodes to their ends. A failure of one, or of the sampler, ends them all."""
        tasks = [self._start(index, episode) for index, episode in enumerate(episodes)]
        try:
            while live := {index for index, task in enumerate(tasks) if not task.done()}:
                for task in filter(asyncio.Task.done, tasks):
                    task.result()
                asking = {index for index, _, future in self._waiting if not future.cancelled()}
                awaited = live - asking - self._away
                patience = max([0, *(self._patience.get(i, PATIENCE_SECONDS) for i in awaited)])
                if (asking and not patience) or await self._stalled(patience if asking else None):
                    self._away = live - asking
                    self._flush()
            return [task.result() for task in tasks]
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _start(self, index: int, episode: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        def setter(seconds: float) -> None:
            self._patience[index] = seconds
            self._away.discard(index)
            self._changed.set()

        context = copy_context()
        context.run(_PATIENCE_SETTER.set, setter)
        task = asyncio.create_task(episode, context=context)
        task.add_done_callback(lambda _: self._changed.set())
        return task

    async def _stalled(self, seconds: float | None) -> bool:
        self._changed.clear()
        try:
            async with asyncio.timeout(seconds):
                await self._changed.wait()
        except TimeoutError:
            return not self._changed.is_set()
        return False

    def _flush(self) -> None:
        batch = sorted((c for c in self._waiting if not c[2].cancelled()), key=lambda c: c[0])
        self._waiting = []
        completions = self._sample([request for _, request, _ in batch]) if batch else []
        for (_, _, future), completion in zip(batch, completions, strict=True):
            future.set_result(completion)


class Plays(Protocol):
    """Whatever turns a task's problems into groups."""

    @property
    def task(self) -> Task: ...

    def play(self, problems: Sequence[Problem], group_size: int, seed: int) -> list[Group]: ...


class BasePlayer(ABC):
    """Plays many episodes at once. One that fails is kept, with its error and no reward.

    A `ServiceError` is not the episode's failure, and ends the play.
    """

    task: Task
    loop: EventLoop

    def play(self, problems: Sequence[Problem], group_size: int, seed: int) -> list[Group]:
        """A group for each problem. The seed decides all their randomness."""
        return self.play_seeded(seeded(problems, seed), group_size)

    def play_seeded(self, problems: Sequence[Problem], group_size: int) -> list[Group]:
        """Like `play`, for problems that are already seeded, such as a worker's part of a batch."""
        return self.loop.run(self._play(problems, group_size))

    @abstractmethod
    async def _attempt_all(self, attempts: Sequence[tuple[Problem, int]]) -> list[Episode]:
        """Play an episode for each (problem, sampling seed) pair."""

    async def _play(self, problems: Sequence[Problem], size: int) -> list[Group]:
        episodes = await self._attempt_all(
            [(p, derive_seed(p.seed, member)) for p in problems for member in range(size)]
        )
        return await asyncio.gather(
            *(self._judge(p, episodes[i * size : (i + 1) * size]) for i, p in enumerate(problems))
        )

    async def _attempt(self, problem: Problem, policy: EpisodePolicy) -> Episode:
        try:
            outcome = as_outcome(await self.task.play(problem, policy), len(policy.turns))
        except ServiceError:
            raise
        except Exception as error:
            return _failed(_played(policy, Outcome(None)), error)
        return _played(policy, outcome)

    async def _judge(self, problem: Problem, episodes: list[Episode]) -> Group:
        failed = [episode for episode in episodes if episode.error]
        finished = [episode for episode in episodes if not episode.error]
        try:
            scores = await self.task.score_group(problem, finished) if finished else []
            if len(scores) != len(finished):
                raise TaskError(f"got {len(scores)} scores for {len(finished)} episodes")
            finished = [
                replace(episode, outcome=as_outcome(score, len(episode.turns)))
                for episode, score in zip(finished, scores, strict=True)
            ]
        except (ModelError, ServiceError):
            raise  # a judge that cannot work at all would fail every other group too
        except Exception as error:
            finished = [_failed(episode, error) for episode in finished]
        return Group(problem, (*finished, *failed))


@dataclass(frozen=True)
class Player(BasePlayer):
    """Plays against a sampler, in batches, and keeps the tokens."""

    task: Task
    sampler: Sampler
    renderer: Renderer
    sampling: Sampling
    max_length: int
    loop: EventLoop

    @classmethod
    def of(
        cls,
        model: ModelSetup[Any],
        task: Task,
        sampler: Sampler,
        temperature: float,
        loop: EventLoop,
    ) -> Self:
        """A player with the model's chat template and sampling settings."""
        sampling = model.sampling(temperature)
        return cls(task, sampler, model.renderer, sampling, model.config.max_length, loop)

    async def _attempt_all(self, attempts: Sequence[tuple[Problem, int]]) -> list[Episode]:
        batcher = Batcher(partial(self.sampler.sample, sampling=self.sampling))
        episodes = []
        for index, (problem, seed) in enumerate(attempts):
            policy = RecordingPolicy(
                partial(batcher.complete, index),
                self.renderer,
                stop=self.sampling.stop,
                max_length=self.max_length,
                seed=seed,
            )
            episodes.append(self._attempt(problem, policy))
        return await batcher.run(episodes)


def _played(policy: EpisodePolicy, outcome: Outcome) -> Episode:
    turns = tuple(policy.turns)
    return Episode(turns, policy.messages, outcome, tools=policy.tools, earlier=policy.earlier)


def _failed(episode: Episode, error: Exception) -> Episode:
    return replace(episode, outcome=Outcome(None), error=hide_secrets(describe(error)))


def seeded(problems: Sequence[Problem], seed: int, start: int = 0) -> list[Problem]:
    """A batch's problems from the one at ``start``, each with a seed of its own."""
    return [replace(each, seed=derive_seed(seed, i)) for i, each in enumerate(problems, start)]


def as_outcome(score: Score, turns: int) -> Outcome:
    """Check what a task returned for an episode of so many turns."""
    if isinstance(score, list | tuple):
        rewards = tuple(as_reward(reward) for reward in score)
        if len(rewards) != turns:
            raise TaskError(f"the task returned {len(rewards)} rewards for {turns} turns")
        return Outcome(sum(rewards), turn_rewards=rewards)
    if isinstance(score, Outcome):
        parts = {name: as_reward(part) for name, part in score.parts.items()}
        if not isinstance(score.prediction, str | None):
            raise TaskError(f"a prediction must be text, not {score.prediction!r}")
        reward = None if score.reward is None else as_reward(score.reward)
        valid = None if score.valid is None else bool(score.valid)
        weights = {name: as_reward(weight) for name, weight in score.weights.items()}
        return replace(score, reward=reward, parts=parts, valid=valid, weights=weights)
    return Outcome(None if score is None else as_reward(score))
