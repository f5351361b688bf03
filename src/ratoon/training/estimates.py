"""How long a run should take, and about what a hosted backend and a judge will bill for it."""

import asyncio
import logging
import random
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NoReturn

from ratoon.core.backend import Backend, Continuation, Request, Sampling
from ratoon.core.episodes import Group, Message, Problem, Tool, Turn
from ratoon.core.progress import in_time
from ratoon.core.task import EventLoop
from ratoon.evaluation.eval_sets import draw_problems
from ratoon.evaluation.evaluator import BATCH, RECORDED_METRICS
from ratoon.rewards.judge import requests_for
from ratoon.rollout.replay import demonstrate
from ratoon.rollout.sources import RecordedSource
from ratoon.tasks.judged import JudgedTask
from ratoon.tasks.logs.task import LogsTask
from ratoon.training.algorithms.grpo import Grpo
from ratoon.training.fitting import tokens_per_group
from ratoon.training.loop import RunState
from ratoon.training.plan import Plan

logger = logging.getLogger(__name__)

_SAMPLED_BATCHES = 8
_PROBE_ROWS, _PROBE_PROMPT, _PROBE_ANSWER = 16, 24, 4
_PROBED_PROBLEMS = 16
PROBE_SECONDS = 5


def announce_duration(plan: Plan, backend: Backend, state: RunState) -> None:
    """Log the estimated duration. Stages that sample are estimated after their first step."""
    config = plan.config
    if not (plan.recorded and plan.can_be_timed):
        return
    reading, writing = _seconds_per_token(backend)

    def testing(problems: Sequence[Problem]) -> float | None:
        sample = random.Random(0).sample(list(problems), min(len(problems), BATCH))
        render = RECORDED_METRICS.get(plan.task.metric)
        if not (sample and (render or all(problem.demonstration for problem in sample))):
            return None if sample else 0.0
        groups = (render or demonstrate)(sample, plan.model.renderer, config.max_length, warn=False)
        written = 0.0 if render else _answer_tokens(groups)
        return len(problems) * (tokens_per_group(groups, BATCH) * reading + written * writing)

    test, validation = (
        testing(draw_problems(plan.problems, split, config)[0]) for split in ("test", "validation")
    )
    seconds, unknown = 0.0 if state.stage else test or 0.0, ["the tests"] * (test is None)
    for stage in plan.stages[plan.stages.index(state.stage) if state.stage else 0 :]:
        steps, batch = config.of_stage(stage, "steps"), config.of_stage(stage, "batch_size")
        left = steps - state.stage_step * (stage == state.stage)
        every = config.validation_interval(stage)
        seconds += (test or 0.0) + (validation or 0.0) * (every and -(-left // every))
        if groups := plan.recorded.get(stage):
            source = RecordedSource(groups, 0)  # whose batches share tokens as the run's will
            batches = [source.next_groups(batch) for _ in range(_SAMPLED_BATCHES)]
            size = fmean(len(drawn) * tokens_per_group(drawn, batch) for drawn in batches)
            backward = (config.algorithm(stage).cost - 1) * plan.model.share_trained(config)
            seconds += left * size * reading * (1 + backward)
        else:
            unknown.append(f"the steps of {stage}")
    besides = f", besides {' and '.join(unknown)}" if unknown else ""
    logger.info("This should take %s%s.", in_time(seconds), besides)


def _seconds_per_token(backend: Backend) -> tuple[float, float]:
    """Measure the seconds per token of a forward pass, and of generation."""
    prompts = [(row,) * _PROBE_PROMPT for row in range(1, _PROBE_ROWS + 1)]
    scored = [Continuation(prompt, prompt[:_PROBE_ANSWER]) for prompt in prompts]
    backend.logprobs(scored[:1])  # the first pass also lays out the weights
    began = time.perf_counter()
    backend.logprobs(scored)
    read = time.perf_counter()
    backend.sample([Request(prompt[:1], 0) for prompt in prompts], Sampling(_PROBE_ANSWER, 0.0))
    reading = (read - began) / (_PROBE_ROWS * (_PROBE_PROMPT + _PROBE_ANSWER))
    return reading, (time.perf_counter() - read) / (_PROBE_ROWS * _PROBE_ANSWER)


def _answer_tokens(groups: Sequence[Group]) -> float:
    turns: list[Turn] = [t for group in groups for e in group.episodes for t in e.turns]
    return sum(len(turn.tokens) for turn in turns) / len(groups)


def most_judge_calls(plan: Plan) -> int | None:
    """The requests of a whole run, without retries, if no verdict is found in the cache."""
    config, logs = plan.config, plan.logs or plan.task
    if not config.judge_model:
        return None
    on_task, on_prompts = isinstance(plan.task, JudgedTask), config.offline == "resample"
    calls = on_task + on_prompts + (logs.judge_calls if isinstance(logs, LogsTask) else 0)
    test, validation = (
        len(draw_problems(plan.problems, split, config)[0]) for split in ("test", "validation")
    )
    tested = test * (len(plan.stages) + 1)
    for stage in plan.stages:
        steps, algorithm = config.of_stage(stage, "steps"), config.algorithm(stage)
        every = config.validation_interval(stage)
        tested += validation * (every and -(-steps // every))
        is_grpo = isinstance(algorithm, Grpo)
        plays = stage not in plan.recorded or (is_grpo and config.mode == "hybrid")
        if plays and (on_task or on_prompts):
            draws = steps * (1 + config.part(Grpo).refill_tied * is_grpo)
            calls += draws * config.of_stage(stage, "batch_size") * requests_for(config.group_size)
    return calls + tested * (on_task or (on_prompts and not plan.logs))


@dataclass
class TokenEstimate:
    """A played episode counts as its first turn, with an answer of ``--max-tokens``."""

    prefill: int = 0
    sample: int = 0
    train: int = 0


class _PromptMeasuredError(Exception):
    """Ends an episode at its first call."""


def estimate_tokens(plan: Plan, loop: EventLoop) -> TokenEstimate:
    """The tokens billed for all stages and tests. Validation is left out."""
    config, found = plan.config, TokenEstimate()

    def play(problems: Sequence[Problem], episodes: float) -> int:
        prompt = loop.run(_prompt_length(plan, problems[:_PROBED_PROBLEMS]))
        found.prefill += round(episodes * prompt)
        found.sample += round(episodes * config.max_tokens)
        return round(episodes * (prompt + config.max_tokens))

    for stage in plan.stages:
        groups = plan.config.of_stage(stage, "steps") * plan.config.of_stage(stage, "batch_size")
        live = 0.0 if stage in plan.recorded else 1.0
        algorithm = config.algorithm(stage)
        if (
            algorithm.learns_from == "rewards"
            and config.mode == "hybrid"
            and stage in plan.recorded
        ):
            live = config.hybrid_online_ratio or 0.0
        if live:
            played = play(plan.problems["train"], live * groups * config.group_size)
            found.train += played * algorithm.billed_passes(played=True)
        if live < 1:
            passes = algorithm.billed_passes(played=False)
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
    """The mean length of the episodes' first prompts, or ``max_length`` if none can be seen."""
    lengths = []

    async def measure(
        messages: Sequence[Message], tools: Sequence[Tool] = (), **_: Any
    ) -> NoReturn:
        lengths.append(len(plan.model.renderer.prompt(messages, tools).tokens))
        raise _PromptMeasuredError

    config = plan.config
    if not config.builder.shares_world:  # which playing would reset
        task = plan.logs if plan.logs and config.mode == "offline" else plan.task
        plays = (task.play(problem, measure) for problem in problems)
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*plays, return_exceptions=True), PROBE_SECONDS)
    return fmean(lengths or [config.max_length])
