"""About how many tokens a run will use, which is what Tinker bills."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NoReturn

from ratoon.core.chats import Message, Tool
from ratoon.core.episodes import Group, Problem
from ratoon.core.event_loop import EventLoop
from ratoon.evaluation.suite import RECORDED_METRICS
from ratoon.workflows.exams.exam import draw_problems
from ratoon.workflows.running.plan import Plan

PROBES = 16
PROBE_SECONDS = 5


@dataclass
class TokenEstimate:
    """A played episode counts as its first turn, with an answer of ``--max-tokens``."""

    prefill: int = 0
    sample: int = 0
    train: int = 0


class _SeenError(Exception):
    """Ends an episode at its first call."""


def estimate_tokens(plan: Plan, loop: EventLoop) -> TokenEstimate:
    """Of all stages and of the tests around them. Validation is left out."""
    config, found = plan.config, TokenEstimate()

    def play(problems: Sequence[Problem], episodes: float) -> int:
        prompt = loop.run(_prompt_length(plan, problems[:PROBES]))
        found.prefill += round(episodes * prompt)
        found.sample += round(episodes * config.max_tokens)
        return round(episodes * (prompt + config.max_tokens))

    for stage in plan.stages:
        groups = plan.setting(stage, "steps") * plan.setting(stage, "batch_size")
        live = 0.0 if stage in plan.recorded else 1.0
        if stage == "grpo" and config.mode == "hybrid" and stage in plan.recorded:
            live = config.hybrid_online_ratio or 0.0
        if live:
            played = play(plan.problems["train"], live * groups * config.group_size)
            found.train += played * (config.updates_per_batch + bool(config.kl_weight))
        if live < 1:
            passes = {"sft": 1, "grpo": 2, "dpo": 4}[stage]  # those that only score count too
            found.train += round((1 - live) * groups * passes * _mean_size(plan.recorded[stage]))

    test, times = draw_problems(plan.problems, "test", config)[0], len(plan.stages) + 1
    if render := RECORDED_METRICS.get(plan.task.metric):
        recorded = render(test, plan.model.renderer, config.max_length, warn=False)
        found.train += round(times * len(recorded) * _mean_size(recorded))
    else:
        play(test, times * len(test))
    return found


def _mean_size(groups: Sequence[Group]) -> float:
    return fmean(
        sum(len(t.prompt) + len(t.tokens) for episode in group.episodes for t in episode.turns)
        for group in groups
    )


async def _prompt_length(plan: Plan, problems: Sequence[Problem]) -> float:
    """The mean of the first prompts, or the limit if the task does not show them."""
    lengths = []

    async def measure(
        messages: Sequence[Message], tools: Sequence[Tool] = (), **_: Any
    ) -> NoReturn:
        lengths.append(len(plan.model.renderer.prompt(messages, tools).tokens))
        raise _SeenError

    config = plan.config
    if not (config.bridge or config.bridge_url):  # playing there would reset a shared world
        task = plan.logs if plan.logs and config.mode == "offline" else plan.task
        plays = (task.play(problem, measure) for problem in problems)
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*plays, return_exceptions=True), PROBE_SECONDS)
    return fmean(lengths or [config.max_length])
