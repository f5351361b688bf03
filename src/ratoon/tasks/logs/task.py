"""The task that trains on logged answers, or on fresh answers to logged prompts."""

import logging
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, Literal

from ratoon.core.episodes import Episode, Outcome, Problem
from ratoon.core.errors import DataError
from ratoon.core.messages import answer_of
from ratoon.core.task import Metric, Policy, Score, Split, Task
from ratoon.rewards.functions import Reward, Rewards, score_reply
from ratoon.rewards.scorer import Scorer
from ratoon.tasks.chat import try_rewards
from ratoon.tasks.logs.problems import ProblemMaker, ScoredCohort, prompt_key

logger = logging.getLogger(__name__)

Use = Literal["outcomes", "resample", "dpo", "sft"]
"""How the last stage of a run learns from the logs."""

_METRICS: dict[Use, Metric] = {
    "outcomes": "preference",
    "resample": "mean reward",
    "dpo": "preference",
    "sft": "loss per token",
}
_OUTCOMES_DEFAULTS = {"epochs": 2, "batch_size": 4, "lr": 5e-4}
_TESTED_COHORTS, _TESTED_PROMPTS = 40, 200


class LogsTask(Task):
    """Scored cohorts as problems: whole for ``outcomes``, and otherwise prompt by prompt.

    Args:
        splits: The cohorts of each split.
        use: What the problems are for.
        maker: Picks the calls of a cohort.
        scorer: Scores fresh answers, unless there are ``rewards``.
        rewards: The user's own functions. Given, they also score the held-out prompts.

    Attributes:
        rewards_by_id: The reward of each trajectory of all splits.
        judge_calls: The most requests that it takes a judge to rank the cohorts.
    """

    judge_calls = 0

    def __init__(
        self,
        splits: Mapping[Split, Sequence[ScoredCohort]],
        use: Use,
        maker: ProblemMaker,
        scorer: Scorer,
        rewards: Sequence[Reward] = (),
    ) -> None:
        self.scorer, self._rewards = scorer, Rewards(rewards)
        self.metric = "mean reward" if rewards else _METRICS[use]
        if use == "resample" and not rewards:
            self.reward_range = (0.0, 1.0)  # of the judge, and of the archetypes' rules
        self.rewards_by_id = {
            trajectory.id: reward
            for scored in chain.from_iterable(splits.values())
            for trajectory, reward in zip(scored.cohort.trajectories, scored.rewards, strict=True)
        }
        self._splits: dict[Split, list[Problem]] = {}
        for split, cohorts in splits.items():
            whole = use == "outcomes" and (split == "train" or not rewards)
            pose = maker.by_cohort if whole else maker.by_prompt
            self._splits[split] = [problem for cohort in cohorts for problem in pose(cohort)]
        _check_for_missing_calls(maker)
        _note_repeated_prompts(self._splits)

        tests_cohorts = use == "outcomes" and not rewards
        defaults: dict[str, Any] = _OUTCOMES_DEFAULTS if use == "outcomes" else {}
        self.defaults = defaults | {
            "eval_size": _TESTED_COHORTS if tests_cohorts else _TESTED_PROMPTS
        }

    @property
    def warnings(self) -> Sequence[str]:
        return [self.scorer.warning] if self.scorer.warning else []

    def problems(self, split: Split) -> Sequence[Problem]:
        return self._splits[split]

    async def play(self, problem: Problem, policy: Policy) -> Outcome:
        row = problem.row
        reply = await policy(row["messages"], row["tools"])
        return await score_reply(self._rewards.own, row["messages"], reply, row["fields"])

    async def score_group(self, problem: Problem, episodes: Sequence[Episode]) -> Sequence[Score]:
        if self._rewards.all:
            size = len(self._splits["train"])
            return await self._rewards.score_group(problem.row, episodes, size)
        if self.metric != "mean reward":
            return await super().score_group(problem, episodes)
        answers = [answer_of(episode.messages[-1]) for episode in episodes]
        return await self.scorer.score_answers(problem.row["messages"], answers, problem)

    async def check(self) -> None:
        for problem in self._splits["test"][:1]:
            await try_rewards(self._rewards.all, problem)


def _check_for_missing_calls(maker: ProblemMaker) -> None:
    silent, total = maker.counts["silent"], maker.counts["trajectories"]
    advice = (
        "Calls with an empty prompt or answer do not count. Check --purpose and --max-steps; "
        "--render-steps makes calls of steps without any."
    )
    if total and silent == total:
        raise DataError(f"None of {total} trajectories has a model call to learn from. {advice}")
    if silent:
        logger.warning("%d of %d trajectories have no model call. %s", silent, total, advice)


def _note_repeated_prompts(splits: Mapping[Split, Sequence[Problem]]) -> None:
    trained, tested = (
        {prompt_key(call.chat) for p in splits[split] for r in p.recordings for call in r.calls}
        for split in ("train", "test")
    )
    if repeated := len(trained & tested):
        logger.warning(
            "The test's windows are unseen, but %d of their %d prompts came up in training too.",
            repeated,
            len(tested),
        )
