"""Any task, with a judge and a rubric in place of its reward."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from ratoon.core.episodes import Chat, Episode, Message, Outcome, Problem, Tool
from ratoon.core.errors import ConfigError, ServiceError, TaskError
from ratoon.core.task import Policy, Reply, Split, Task
from ratoon.rewards.builder import ScoringConfig, build_scorer
from ratoon.rewards.judge_prompt import Exchange, view_episodes
from ratoon.rewards.scorer import Scorer
from ratoon.tasks.builder import BuildContext, TakesRubric, TaskBuilder
from ratoon.tasks.chat import TRIAL_PROMPT, TRIAL_REPLY
from ratoon.tasks.logs.task import LogsTask

_REPLACED = "The judge's score replaces the task's own reward, which is shown as the part `task`."


@dataclass(frozen=True, kw_only=True)
class _Played(Outcome):
    """Carries all of an episode's calls to the judge, since an `Episode` has only the last."""

    own: Outcome
    exchanges: Sequence[Exchange]


class JudgedTask(Task):
    """Plays another task's problems, and has a judge score what the model said and did.

    Attributes:
        played: That task. A reward that it gives is reported as a part, and is not learned from.
    """

    reward_range = (0.0, 1.0)

    def __init__(self, played: Task, scorer: Scorer, *, may_ask: bool = True) -> None:
        self.played, self.scorer, self._may_ask = played, scorer, may_ask
        self.defaults = {n: value for n, value in played.defaults.items() if n != "reward_range"}
        self.refused = played.refused
        self._has_own_reward = False

    @property
    def warnings(self) -> Sequence[str]:
        replaced = [_REPLACED] * self._has_own_reward
        return [*self.played.warnings, *replaced, *filter(None, [self.scorer.warning])]

    def problems(self, split: Split) -> Sequence[Problem]:
        return self.played.problems(split)

    async def play(self, problem: Problem, policy: Policy) -> Outcome:
        from ratoon.rollout.player import as_outcome  # it loads torch, which would slow --help

        exchanges: list[Exchange] = []

        async def recording(
            messages: Sequence[Message], tools: Sequence[Tool] = (), **options: Any
        ) -> Reply:
            given, offered = copy.deepcopy((messages, tools))  # an agent may change them later
            reply = await policy(messages, tools, **options)
            exchanges.append((Chat(tuple(given), tuple(offered)), reply.message))
            return reply

        own = as_outcome(await self.played.play(problem, recording), len(exchanges))
        if not exchanges:
            raise TaskError("the task never asked the model, so there is nothing to judge")
        return _Played(None, own=own, exchanges=exchanges)

    async def score_group(self, problem: Problem, episodes: Sequence[Episode]) -> list[Outcome]:
        from ratoon.rollout.player import as_outcome

        plays = [cast(_Played, episode.outcome) for episode in episodes]
        episodes = [replace(e, outcome=play.own) for e, play in zip(episodes, plays, strict=True)]
        own_scores = await self.played.score_group(problem, episodes)
        prompt, candidates = view_episodes([play.exchanges for play in plays])
        verdicts = await self.scorer.score_answers(prompt, candidates, problem)
        outcomes = []
        for episode, score, verdict in zip(episodes, own_scores, verdicts, strict=True):
            own = as_outcome(score, len(episode.turns))
            parts = {**own.parts, **({} if own.reward is None else {"task": own.reward})}
            self._has_own_reward |= own.reward is not None
            outcomes.append(replace(verdict, parts={**parts, **verdict.parts}, valid=own.valid))
        return outcomes

    async def check(self) -> None:
        await self.played.check()
        if self._may_ask:
            (trial,) = await self.scorer.score_answers(TRIAL_PROMPT, [TRIAL_REPLY])
            if trial.reward is None:
                raise ServiceError("The judge could not score a trial reply. Check --judge-model.")


def with_judge(
    task: Task, builder: TaskBuilder, config: ScoringConfig, context: BuildContext
) -> Task:
    """The task that ``builder`` made, under a judge if its settings name one."""
    if not isinstance(builder, TakesRubric):
        return task
    builder.check_needs()
    if not builder.judge_model:
        return task
    if not builder.rubric:
        raise ConfigError("--judge-model needs --rubric, which says in words what is good.")
    scorer = build_scorer(config, alone=not context.is_training)
    return JudgedTask(task, scorer, may_ask=context.ask_judge)


def judge_of(task: Task) -> str | None:
    """A fingerprint of the judge that has scored the task's episodes, if one has."""
    return task.scorer.judge_fingerprint if isinstance(task, JudgedTask | LogsTask) else None
