"""Playing a task's problems against a sampler."""

import asyncio
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ratoon.core.backend import Sampler, Sampling
from ratoon.core.episodes import Episode, Group, Outcome, Problem
from ratoon.core.errors import TaskError, describe
from ratoon.core.rewards import as_reward
from ratoon.core.seeds import derive_seed
from ratoon.core.task import Task, Verdict
from ratoon.rollout.batcher import Batcher
from ratoon.rollout.event_loop import EventLoop
from ratoon.rollout.policy import RecordingPolicy
from ratoon.tokens import Renderer


@dataclass(frozen=True)
class Player:
    """Plays many episodes at once. One that fails is kept, with its error and no reward."""

    task: Task
    sampler: Sampler
    renderer: Renderer
    sampling: Sampling
    max_length: int
    loop: EventLoop

    def play(self, problems: Sequence[Problem], group_size: int, seed: int) -> list[Group]:
        """A group for each problem. The seed decides all their randomness."""
        seeded = [replace(problem, seed=derive_seed(seed, i)) for i, problem in enumerate(problems)]
        return self.loop.run(self._play(seeded, group_size))

    async def _play(self, problems: list[Problem], size: int) -> list[Group]:
        batcher = Batcher(partial(self.sampler.sample, sampling=self.sampling))
        attempts: list[Coroutine[None, None, Episode]] = []
        for problem in problems:
            for member in range(size):
                policy = RecordingPolicy(
                    partial(batcher.complete, len(attempts)),
                    self.renderer,
                    stop=self.sampling.stop,
                    max_length=self.max_length,
                    seed=derive_seed(problem.seed, member),
                )
                attempts.append(self._attempt(problem, policy))
        episodes = await batcher.run(attempts)
        return await asyncio.gather(
            *(self._judge(p, episodes[i * size : (i + 1) * size]) for i, p in enumerate(problems))
        )

    async def _attempt(self, problem: Problem, policy: RecordingPolicy) -> Episode:
        try:
            outcome = _as_outcome(await self.task.play(problem, policy), len(policy.turns))
        except Exception as error:
            return Episode(tuple(policy.turns), policy.messages, error=describe(error))
        return Episode(tuple(policy.turns), policy.messages, outcome)

    async def _judge(self, problem: Problem, episodes: list[Episode]) -> Group:
        failed = [episode for episode in episodes if episode.error]
        finished = [episode for episode in episodes if not episode.error]
        try:
            verdicts = await self.task.score_group(problem, finished) if finished else []
            if len(verdicts) != len(finished):
                raise TaskError(f"got {len(verdicts)} scores for {len(finished)} episodes")
            finished = [
                replace(episode, outcome=_as_outcome(verdict, len(episode.turns)))
                for episode, verdict in zip(finished, verdicts, strict=True)
            ]
        except Exception as error:
            finished = [Episode(e.turns, e.messages, error=describe(error)) for e in finished]
        return Group(problem, (*finished, *failed))


def _as_outcome(verdict: Verdict, turns: int) -> Outcome:
    if isinstance(verdict, list | tuple):
        rewards = tuple(as_reward(reward) for reward in verdict)
        if len(rewards) != turns:
            raise TaskError(f"the task returned {len(rewards)} rewards for {turns} turns")
        return Outcome(sum(rewards), turn_rewards=rewards)
    if isinstance(verdict, Outcome):
        parts = {name: as_reward(part) for name, part in verdict.parts.items()}
        return replace(verdict, reward=_as_outcome(verdict.reward, turns).reward, parts=parts)
    return Outcome(None if verdict is None else as_reward(verdict))
