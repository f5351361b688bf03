"""The settings of a run on Ray: checking them, and starting its workers and learners."""

import gc
import logging
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator

from ratoon.config.plugins import BACKENDS, require_extra
from ratoon.config.settings import Count, CountOrZero, Mark, Unused, as_typed, flag
from ratoon.core.episodes import Problem
from ratoon.core.errors import ConfigError
from ratoon.integrations.ray.cluster import LOCAL, PackedTask, check_reachable, connected
from ratoon.training.algorithms.base import Algorithm
from ratoon.training.algorithms.grpo import Grpo
from ratoon.training.extension import Extension

if TYPE_CHECKING:
    from ratoon.training.plan import Plan
    from ratoon.training.session import Session

logger = logging.getLogger(__name__)

# A setting, the values that are refused (if none are listed, all but its default), and why.
_Refusals = tuple[tuple[str, tuple[str, ...], str], ...]
_NOT_ON_RAY: _Refusals = (
    ("backend", tuple(BACKENDS.keys() - {"cpu", "cuda"}), "they are for cpu and cuda"),
    ("lora", (), "only an adapter is small enough to send at each step"),
)
_NOT_IN_WORKERS: _Refusals = (
    ("sampler", (), "they draw the answers themselves"),
    ("weight_sync_interval", (), "their lag is set by --max-staleness"),
    ("task", ("atropos",), "its environments do the playing"),
    ("task", ("logs",), "they play only live tasks, but --learners can share the updates"),
    ("mode", ("offline", "hybrid"), "they only play live, but --learners can share the updates"),
    ("judge_model", (), "a judge works in this process, but --learners can share the updates"),
    ("bridge", (), "a bridge has one world"),
    ("bridge_url", (), "a bridge has one world"),
)
_NO_WORKERS = Unused("without --workers", lambda config: not config.workers)


def _address(text: str) -> str:
    host, _, port = text.rpartition(":")
    if text != "local" and not (host and "/" not in host and port.isdecimal()):
        raise ValueError("give the head's host:port, or local")
    return text


class RayExtension(Extension):
    """Several processes or machines, on Ray."""

    workers: Annotated[Count | None, Mark.MAY_CHANGE] = None
    """Have this many Ray processes play the task, while the updates go on."""
    learners: Annotated[Count, Mark.MAY_CHANGE] = 1
    """Processes that share each update. All but this one run on Ray."""
    ray_address: Annotated[str, AfterValidator(_address), Mark.MAY_CHANGE] = "local"
    """The HOST:PORT of a Ray cluster's head, or local to start Ray on this machine."""
    max_staleness: Annotated[CountOrZero, _NO_WORKERS] = 1
    """With --workers: the most steps that the weights which play may lag. 0 for no overlap."""

    @property
    def shares_work(self) -> bool:
        return self._processes > 0

    def limits(self, config: Any) -> None:
        """It fixes nothing, but refuses what workers or further learners cannot do."""
        if self.ray_address != LOCAL and not self._processes:
            raise ConfigError("--ray-address needs --workers, or --learners above 1.")
        asked = {"--workers": _NOT_ON_RAY + _NOT_IN_WORKERS} if self.workers else {}
        asked |= {"--learners": _NOT_ON_RAY} if self.learners > 1 else {}
        changed, secret = config.changed(), config.marked(Mark.SECRET)
        for who, refusals in asked.items():
            for name, values, reason in refusals:
                if name in changed and (changed[name] in values or not values):
                    shown = flag(name) if name in secret else as_typed(name, changed[name])
                    raise ConfigError(f"{who} cannot run with {shown}: {reason}.")

    def check(self, plan: "Plan") -> None:
        config = plan.config
        self.limits(config)  # again, now that the task's defaults are in
        if not self._processes:
            return
        import torch

        require_extra("ray", "--workers and --learners")
        if self.workers:
            if "teacher" in config.signals:
                raise ConfigError(f"--method {config.method} cannot run with --workers.")
            if "rewards" not in config.signals:
                raise ConfigError(
                    f"--workers play the task, which --method {config.method} does not. "
                    "To share its updates, use --learners."
                )
            kind = type(_playing(plan))
            if not issubclass(kind, Grpo) or (kind.step, kind.examples) != (
                Grpo.step,
                Grpo.examples,
            ):
                raise ConfigError(
                    f"--workers make GRPO's step, and --method {config.method} has its own."
                )
            self._packed(plan, plan.problems["train"])
        if self.ray_address != LOCAL:
            check_reachable(self.ray_address)
        elif config.backend == "cuda" and (gpus := torch.cuda.device_count()) <= self._processes:
            raise ConfigError(
                f"Each worker and learner takes a GPU, which makes {self._processes + 1}, and this "
                f"machine has {gpus}. Ask for fewer, or give the --ray-address of a cluster."
            )

    def connect(self, plan: "Plan", stack: ExitStack) -> None:
        """Processes on one machine share out its cores."""
        if not self._processes:
            return
        import torch

        logger.info("Connecting to Ray (%s).", self.ray_address)
        needs = {name: count * self._processes for name, count in _needs(plan).items()}
        stack.enter_context(connected(self.ray_address, needs))
        if self.ray_address == LOCAL:
            stack.callback(torch.set_num_threads, threads := torch.get_num_threads())
            torch.set_num_threads(max(threads // (self._processes + 1), 1))

    def join(self, session: "Session") -> None:
        if not self._processes:
            return
        import torch

        from ratoon.backends.torch.backend import TorchBackend
        from ratoon.integrations.ray.learners import ParallelBackend
        from ratoon.integrations.ray.pool import ActorPool
        from ratoon.integrations.ray.spread import SpreadGrpo
        from ratoon.integrations.ray.workers import AheadSource, Blueprint, Workers

        plan, config, backend = session.plan, session.plan.config, session.backend
        assert isinstance(backend, TorchBackend)
        threads = torch.get_num_threads() if self.ray_address == LOCAL else None
        blueprint = Blueprint(
            config, threads, _adapter_files(session) if session.state.step else {}
        )
        pools: list[ActorPool[Any]] = []

        def start(role: str, size: int, build: Callable[[], object]) -> ActorPool[Any]:
            if size:
                logger.info("Starting %d %s%s on Ray.", size, role, "s" * (size > 1))
            pools.append(ActorPool(role, size, build, _needs(plan), config.remote_timeout))
            return session.stack.enter_context(closing(pools[-1]))

        learners = ParallelBackend(backend, start("learner", self.learners - 1, blueprint.learner))
        session.learner = session.stack.enter_context(closing(learners))
        if self.workers:
            grpo, worker = _playing(plan), partial(blueprint.worker, self._packed(plan, ()))
            assert isinstance(grpo, Grpo)
            pool = start("rollout worker", self.workers, worker)
            workers = Workers(backend, pool, grpo, self.max_staleness + 1)
            session.make_method = lambda _: SpreadGrpo(grpo)
            session.make_source = lambda stage, order: AheadSource(
                player=workers,
                order=order,
                clock=session.state,
                batch_size=config.of_stage(stage, "batch_size"),
                steps=config.of_stage(stage, "steps"),
                max_staleness=self.max_staleness,
            )
        for pool in pools:
            pool.wait_until_loaded()
        gc.freeze()  # as in the pools' processes
        session.stack.callback(gc.unfreeze)

    @property
    def _processes(self) -> int:
        """Those besides this one."""
        return (self.workers or 0) + self.learners - 1

    def _packed(self, plan: "Plan", problems: Sequence[Problem]) -> PackedTask:
        code = (str(plan.config.task), *plan.config.reward)
        return PackedTask.of(plan.task, problems, code, self.ray_address)


def _playing(plan: "Plan") -> Algorithm:
    """The algorithm of the stage that workers play."""
    return next(a for a in map(plan.config.algorithm, plan.stages) if a.learns_from == "rewards")


def _adapter_files(session: "Session") -> dict[str, bytes]:
    """They travel by Ray, since the run's folder is on this machine only."""
    with tempfile.TemporaryDirectory() as folder:
        session.backend.export(Path(folder))
        session.plan.model.renderer.save(Path(folder))
        return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def _needs(plan: "Plan") -> dict[str, int]:
    return {"CPU": 1, "GPU": int(plan.config.backend == "cuda")}
