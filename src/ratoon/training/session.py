"""Assembling a run's sampler, players, learner and stages once the model is loaded."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ratoon.core.backend import Backend, Completion, Request, Sampler, Sampling, Update
from ratoon.core.episodes import GroupSource
from ratoon.core.seeds import derive_seed
from ratoon.core.task import DIVERGENCE, EventLoop, Split
from ratoon.evaluation.eval_sets import draw_problems
from ratoon.evaluation.evaluator import Evaluator
from ratoon.rollout.player import Player, Plays
from ratoon.rollout.sources import LiveSource, ProblemSampler, RecordedSource
from ratoon.services.processes import Service
from ratoon.training.algorithms.base import Algorithm, Method
from ratoon.training.algorithms.distill import Distill
from ratoon.training.algorithms.grpo import Grpo
from ratoon.training.journal import Listener
from ratoon.training.loop import RunState, Schedule, Stage
from ratoon.training.offline import Hybrid, Outcomes
from ratoon.training.plan import Plan
from ratoon.training.settings import PER_STAGE

LAGGING = "sampler"
"""The version of the weights that a `LaggingSampler` draws from."""


class Session:
    """The parts of a run whose model is loaded. An `Extension` may replace any of them.

    Attributes:
        backend: The model in this process, or at a hosted backend.
        learner: What makes the updates.
        sampler: What draws answers from the latest weights.
        make_player: Builds the training player from a sampler.
        make_tester: The same for tests and validation.
        make_source: Builds a live stage's source of groups from its name and problem sampler.
        make_method: Builds a live stage's method from its algorithm.
        listeners: Each is called with every line of metrics.
        services: The programs that were started for the run.
        stack: Whatever is entered on it ends with the run.
    """

    def __init__(
        self,
        plan: Plan,
        backend: Backend,
        state: RunState,
        folder: Path,
        loop: EventLoop,
        stack: ExitStack,
    ) -> None:
        self.plan, self.state, self.folder, self.loop, self.stack = plan, state, folder, loop, stack
        self.backend = self.learner = backend
        self.sampler: Sampler = backend
        config, player = plan.config, partial(Player.of, plan.model, plan.task, loop=loop)
        self.make_player: Callable[[Sampler], Plays] = partial(
            player, temperature=config.temperature
        )
        self.make_tester: Callable[[Sampler], Plays] = partial(
            player, temperature=config.eval_temperature
        )
        self.make_source: Callable[[str, ProblemSampler], GroupSource] = self._live_source
        self.make_method: Callable[[Algorithm], Method] = lambda algorithm: algorithm
        self.listeners: list[Listener] = []
        self.services: list[Service] = []
        for extension in config.extensions:
            extension.join(self)

    def evaluator(self, split: Split) -> Evaluator:
        """Scores the latest weights on a held-out split."""
        config = self.plan.config
        problems, seed = draw_problems(self.plan.problems, split, config)
        tester, teacher = self.make_tester(self.sampler), None
        if self.plan.teacher and self.plan.task.metric == DIVERGENCE:
            sampler = self.plan.teacher.sampler
            teacher = partial(sampler.logprobs, temperature=config.eval_temperature)
        return Evaluator(tester, problems, seed, reward_range=config.reward_range, teacher=teacher)

    def stage(self, name: str) -> Stage:
        """One of the plan's stages."""
        plan, config = self.plan, self.plan.config
        steps, batch_size, lr = (config.of_stage(name, setting) for setting in PER_STAGE)
        warmup_steps = min(steps // 10, 10) if config.warmup_steps is None else config.warmup_steps
        method, source = self._method_and_source(name)
        has_levels = config.curriculum and config.algorithm(name).learns_from == "rewards"
        levels = dict.fromkeys(p.level for p in plan.problems["train"] if p.level and has_levels)
        return Stage(
            name=name,
            method=method,
            source=source,
            schedule=Schedule(steps, lr, warmup_steps, config.lr_scheduler, config.min_lr),
            batch_size=batch_size,
            update=Update(lr, config.max_grad_norm, config.weight_decay),
            validate_every=config.validation_interval(name),
            levels=tuple(levels),
            estimates_pace=name not in plan.recorded or not plan.can_be_timed,
        )

    def _method_and_source(self, stage: str) -> tuple[Method, GroupSource]:
        plan, config = self.plan, self.plan.config
        algorithm, seed = config.algorithm(stage), derive_seed(config.seed, stage)
        is_hybrid = isinstance(algorithm, Grpo) and config.mode == "hybrid"
        if stage in plan.recorded and not is_hybrid:
            method = Outcomes(algorithm.advantages) if isinstance(algorithm, Grpo) else algorithm
            return method, RecordedSource(plan.recorded[stage], seed)
        if isinstance(algorithm, Distill) and plan.teacher:
            algorithm = algorithm.taught_by(plan.teacher.sampler)
        order = ProblemSampler(
            plan.problems["train"],
            seed,
            curriculum=config.curriculum,
            needs_rewards=algorithm.learns_from == "rewards",
        )
        live = self._hybrid(stage) if is_hybrid else self.make_method(algorithm)
        return live, self.make_source(stage, order)

    def _live_source(self, stage: str, order: ProblemSampler) -> GroupSource:
        config = self.plan.config
        return LiveSource(self._player(on_logs=config.mode == "offline"), order, config.group_size)

    def _hybrid(self, stage: str) -> Hybrid:
        """The logs' rewards are always scaled, and only live answers get the entropy bonus."""
        plan, config = self.plan, self.plan.config
        online, seed = config.algorithm(stage), derive_seed(config.seed, "logs")
        assert plan.logs
        assert isinstance(online, Grpo)
        scaled = online.model_copy(update={"scale_rewards": True, "entropy_bonus": 0.0})
        hybrid = partial(
            Hybrid, online=online, hybrid_online_ratio=config.hybrid_online_ratio or 0.0
        )
        if stage in plan.recorded:
            outcomes = Outcomes(scaled.advantages, config.temperature)
            return hybrid(offline=outcomes, logs=RecordedSource(plan.recorded[stage], seed))
        prompts = ProblemSampler(plan.logs.problems("train"), seed)
        return hybrid(
            offline=scaled, logs=LiveSource(self._player(on_logs=True), prompts, config.group_size)
        )

    def _player(self, *, on_logs: bool) -> Plays:
        sampler, interval = self.sampler, self.plan.config.weight_sync_interval
        if interval > 1:
            sampler = LaggingSampler(self.backend, interval, self.state)
        player = self.make_player(sampler)
        if not (on_logs and self.plan.logs):
            return player
        assert isinstance(player, Player)
        return replace(player, task=self.plan.logs)


class LaggingSampler:
    """A `Sampler` whose weights are synced at the first sample in each interval of steps.

    Not every step samples: its groups may come from logs or a server's queue. The weights are a
    frozen version, so checkpoints hold them and a resume is exact. The clipped ratio corrects for
    the lag. Tests and validation always use the latest weights.
    """

    def __init__(self, backend: Backend, weight_sync_interval: int, state: RunState) -> None:
        self.context_length, self.logprobs = backend.context_length, backend.logprobs
        self._backend = backend
        self._interval = weight_sync_interval
        self._state = state

    def sample(
        self, requests: Sequence[Request], sampling: Sampling, **options: Any
    ) -> list[Completion]:
        step, synced_at = self._state.stage_step, self._state.synced_at
        if synced_at is None or step // self._interval != synced_at // self._interval:
            self._backend.freeze(LAGGING)
            self._state.synced_at = step
        return self._backend.sample(requests, sampling, version=LAGGING, **options)
