"""Playing a task's problems against a sampler."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from ratoon.core.backend import Sampler, Sampling
from ratoon.core.episodes import Episode, Group, Outcome, Problem
from ratoon.core.errors import ModelError, ServiceError, TaskError, describe
from ratoon.core.event_loop import EventLoop
from ratoon.core.rewards import as_reward
from ratoon.core.seeds import derive_seed
from ratoon.core.task import Score, Task
from ratoon.rollout.batcher import Batcher
from ratoon.rollout.policy import EpisodePolicy, RecordingPolicy
from ratoon.tokens import Renderer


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
        """The same for problems that have their seeds, which may be any part of a batch."""
        return self.loop.run(self._play(problems, group_size))

    @abstractmethod
    async def _attempt_all(self, attempts: Sequence[tuple[Problem, int]]) -> list[Episode]:
        """An episode of each problem, whose policy draws from the seed beside it."""

    async def _play(self, problems: Sequence[Problem], size: int) -> list[Group]:
        episodes = await self._attempt_all(
            [(p, derive_seed(p.seed, member)) for p in problems for member in range(size)]
        )
        return await asyncio.gather(
            *(self._judge(p, episodes[i * size : (i + 1) * size]) for i, p in enumerate(problems))
        )

    async def _attempt(self, problem: Problem, policy: EpisodePolicy) -> Episode:
        try:
            outcome = _as_outcome(await self.task.play(problem, policy), len(policy.turns))
        except ServiceError:
            raise
        except Exception as error:
            return Episode(tuple(policy.turns), policy.messages, error=describe(error))
        return Episode(tuple(policy.turns), policy.messages, outcome, tools=policy.tools)

    async def _judge(self, problem: Problem, episodes: list[Episode]) -> Group:
        failed = [episode for episode in episodes if episode.error]
        finished = [episode for episode in episodes if not episode.error]
        try:
            scores = await self.task.score_group(problem, finished) if finished else []
            if len(scores) != len(finished):
                raise TaskError(f"got {len(scores)} scores for {len(finished)} episodes")
            finished = [
                replace(episode, outcome=_as_outcome(score, len(episode.turns)))
                for episode, score in zip(finished, scores, strict=True)
            ]
        except (ModelError, ServiceError):
            raise  # a judge that cannot work at all would fail every other group too
        except Exception as error:
            finished = [Episode(e.turns, e.messages, error=describe(error)) for e in finished]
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


def seeded(problems: Sequence[Problem], seed: int) -> list[Problem]:
    """A batch's problems, each with a seed of its own."""
    return [replace(problem, seed=derive_seed(seed, i)) for i, problem in enumerate(problems)]


def _as_outcome(score: Score, turns: int) -> Outcome:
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
        return replace(score, reward=reward, parts=parts, valid=valid)
    return Outcome(None if score is None else as_reward(score))
