"""One model's rounds: claim new data, train on it, and put the result up for promotion."""

import logging
import re
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from ratoon.backends.model import ModelSetup
from ratoon.backends.settings import ModelConfig
from ratoon.backends.torch.hardware import release_memory
from ratoon.continual.inbox import Batch, Inbox
from ratoon.continual.promotion import promote_on, read_candidate
from ratoon.continual.settings import WatchConfig
from ratoon.continual.watched import (
    check_abandoned,
    heartbeat,
    heartbeats,
    locked,
    resumed_config,
    round_config,
)
from ratoon.core.errors import (
    ConfigError,
    DataError,
    ModelError,
    RunInterruptedError,
    ServiceError,
    describe,
)
from ratoon.core.progress import Progress, no_progress
from ratoon.core.task import EventLoop
from ratoon.evaluation.eval_sets import EvalSet, draw_problems, load_suite
from ratoon.evaluation.settings import EvalSetConfig
from ratoon.store.database import ConflictError, StoreError
from ratoon.store.history import PromoteResult
from ratoon.store.ledger import Round
from ratoon.store.runs import RunFolder
from ratoon.store.store import Store
from ratoon.tasks.builder import BuildContext
from ratoon.training.plan import Plan
from ratoon.training.run import Run

logger = logging.getLogger(__name__)

_STATES = {"promote": "promoted", "canary": "canary", "decline": "declined", "none": "declined"}
_FIGURES = ("suite", "metric", "difference", "interval", "verdict", "n")

MAX_RESTARTS = 5
"""A round fails after this many restarts without a new checkpoint."""


class Decision(NamedTuple):
    """The last state of a round, and what is added to its details."""

    state: str
    details: dict[str, Any]


def is_of_corrections(done: Round) -> bool:
    return "corrections" in done.details


def check_suites(config: WatchConfig) -> None:
    """Fail now on a suite that could not be scored after training."""
    with closing(EventLoop()) as loop:
        for suite in filter(None, (config.suite, *config.guard)):
            load_suite(suite, config, BuildContext(loop, no_progress))


def decide(config: WatchConfig, plan: Plan, number: int, context: BuildContext) -> Decision:
    """Compare a finished run with the live version, on the suite or else on its own test.

    All rounds share one false-positive budget, so a higher ``number`` gets a stricter test.
    """
    eval_set = load_suite(config.suite, config, context) if config.suite else _own_eval_set(plan)
    candidate = read_candidate(Path(plan.config.output or ""))
    return _decision(promote_on(candidate, config, eval_set, context, attempt=number))


def _own_eval_set(plan: Plan) -> EvalSet[EvalSetConfig]:
    tested = {"temperature": plan.config.eval_temperature, "split": "test"}
    config = plan.config.part(EvalSetConfig, without={"adapter"}).model_copy(update=tested)
    return EvalSet(config, plan.task, *draw_problems(plan.problems, "test", config))


def _decision(result: PromoteResult) -> Decision:
    main: dict[str, Any] = next((one for one in result.evidence if one["role"] == "main"), {})
    reasons = ["Training left it as it was."] if result.action == "none" else list(result.reasons)
    figures = {name: main.get(name) for name in _FIGURES}
    return Decision(
        _STATES[result.action], {"version": result.version, "reasons": reasons} | figures
    )


class BaseRounds(ABC):
    """Runs one name's rounds. State is in the ledger and the run folders, to survive a crash."""

    def __init__(self, name: str, config: WatchConfig, store: Store, progress: Progress) -> None:
        self.name = name
        self._config, self._store, self._progress = config, store, progress
        self._working_on = 0

    def advance(self) -> Round | str:
        """Finish the open round, or a new one if it is due. Otherwise, say why not."""
        last = self._last()
        try:
            with closing(EventLoop()) as loop:
                if last and not last.finished:
                    return self._resume(last, loop)
                return self._begin(last, loop)
        except ConflictError as conflict:
            return str(conflict)

    @abstractmethod
    def _begin(self, last: Round | None, loop: EventLoop) -> Round | str:
        """Open a round and `_work` on it, or say why none is due."""

    @abstractmethod
    def _decide(self, current: Round, loop: EventLoop) -> Decision:
        """Train, or go on training, and record in the registry what becomes of the result."""

    @abstractmethod
    def _recorded(self, current: Round) -> Decision | None:
        """The registry's decision, if a watcher died before writing it to the ledger."""

    def _last(self) -> Round | None:
        return next(reversed(self._store.ledger.rounds(self.name)), None)

    def _new_folder(self, number: int) -> Path:
        label = re.sub(r"[^\w-]", "_", self.name)[:40]
        return Path(self._config.output or "") / f"{label}-round-{number}-{uuid.uuid4().hex[:6]}"

    def _resume(self, current: Round, loop: EventLoop) -> Round | str:
        check_abandoned(current)
        folder = RunFolder(Path(current.details["output"]))
        with locked(folder.path):
            if self._last() != current:
                return f"Another watcher has moved round {current.number} on."
            if decision := self._recorded(current):
                return self._finish(current, *decision)
            reached = last.name if (last := folder.last_checkpoint) else ""
            restarts = current.details.get("restarts", 0)
            restarts = restarts if reached == current.details.get("checkpoint") else 0
            if restarts >= MAX_RESTARTS:
                reason = f"It was restarted {restarts} times, and came no further."
                return self._fail(current, reason)
            restarts += self._working_on != current.number  # a retry after an outage is free
            details = {"restarts": restarts, "checkpoint": reached} | heartbeat()
            logger.info("%s: round %d goes on.", self.name, current.number)
            return self._work(self._store.ledger.advance(current, current.state, details), loop)

    def _work(self, current: Round, loop: EventLoop) -> Round:
        """Train and decide. A signal or an outage leaves the round open; other errors fail it."""
        self._working_on = current.number
        try:
            with heartbeats(self._store.ledger, current):
                decision = self._decide(current, loop)
        except RunInterruptedError:
            stopped = f"Round {current.number} of {self.name} was stopped, with a checkpoint."
            raise RunInterruptedError(f"{stopped} The same command goes on with it.") from None
        except (StoreError, ServiceError, OSError):
            raise
        except ModelError:  # may be an outage or the round's fault, so it counts as a restart
            self._working_on = 0
            raise
        except Exception as error:
            return self._fail(current, describe(error))
        return self._finish(current, *decision)

    def _finish(self, current: Round, state: str, details: dict[str, Any]) -> Round:
        return self._store.ledger.advance(current, state, details, finish=True)

    def _fail(self, current: Round, reason: str) -> Round:
        return self._finish(current, "failed", {"reasons": [reason]})


class Rounds(BaseRounds):
    """The rounds of a model that learns from rewards. Checkpoints are removed once it is judged."""

    def __init__(self, config: WatchConfig, store: Store, inbox: Inbox, progress: Progress) -> None:
        super().__init__(config.name, config, store, progress)
        self.inbox = inbox
        self._unusable: tuple[list[str], str] = [], ""
        self._prepared: Run | None = None

    def model_setup(self, parent: int) -> ModelSetup[ModelConfig]:
        """The checked model that a round would start from."""
        config = round_config(self._config, self._store.registry, parent, 0)
        setup = ModelSetup(config.part(ModelConfig))
        if (base := self._store.registry.base(self.name)) not in (None, setup.config.model):
            raise ConfigError(
                f"The versions of {self.name} adapt {base}, and not {setup.config.model}. "
                "Leave out --model, or choose another --name."
            )
        return setup

    def _begin(self, last: Round | None, loop: EventLoop) -> Round | str:
        config, ledger = self._config, self._store.ledger
        state = self._store.registry.state(self.name)
        if state.canary:
            return (
                f"Version {state.canary} is a canary. `ratoon serve` must judge it by its users' "
                "rewards first, or `ratoon rollback` end it."
            )
        batch = self.inbox.batch(ledger.claimed(self.name))
        earlier = self._of_rewards()
        before = earlier[-1].details if earlier else {}
        carried = before["trajectories"] if before.get("carried_over") else 0
        if batch.ready < (needed := config.min_trajectories + carried):
            return batch.shortfall(needed)
        if batch.ids == self._unusable[0]:
            return self._unusable[1]

        number = last.number + 1 if last else 1
        folder = self._new_folder(number)
        try:  # before the claim, so that wrong settings or an absent judge cost no data
            run = self._new_run(folder, state.live, number, batch.ids, loop)
        except DataError as error:
            if batch.is_full:
                return self._fail(self._claim(batch, folder, state.live), describe(error))
            self._unusable = batch.ids, f"More data is needed. {error}"
            return self._unusable[1]
        with locked(folder):
            current = self._claim(batch, folder, state.live)
            self._prepared = run
            return self._work(current, loop)

    def _decide(self, current: Round, loop: EventLoop) -> Decision:
        run, self._prepared = self._prepared or self._reopen(current, loop), None
        run.execute()
        release_memory()  # the trained model, before the comparison loads its own
        attempt = self._attempt(current.number)
        return decide(self._config, run.plan, attempt, BuildContext(loop, self._progress))

    def _of_rewards(self) -> list[Round]:
        return [
            done for done in self._store.ledger.rounds(self.name) if not is_of_corrections(done)
        ]

    def _attempt(self, number: int) -> int:
        """A round of corrections claims no gain, so it makes no later test stricter."""
        return 1 + sum(done.number < number for done in self._of_rewards())

    def _recorded(self, current: Round) -> Decision | None:
        registry, folder = self._store.registry, RunFolder(Path(current.details["output"]))
        source = str(folder.weights(lora=True))
        own = {v.number for v in registry.versions(self.name) if v.details.get("source") == source}
        changes = (change for change in registry.history(self.name) if change.version in own)
        return next((_decision(PromoteResult.of(change)) for change in changes), None)

    def _claim(self, batch: Batch, folder: Path, parent: int) -> Round:
        size, windows = len(batch.ids), batch.windows
        details = {
            "output": str(folder),
            "parent": parent,
            "windows": windows,
            "trajectories": size,
        }
        new = self._store.ledger.begin(self.name, batch.ids, "training", details | heartbeat())
        logger.info(
            "%s: round %d trains version %d on %d trajectories. Windows: %d.",
            *(self.name, new.number, parent, size, len(windows)),
        )
        return new

    def _new_run(
        self, folder: Path, parent: int, number: int, ids: Collection[str], loop: EventLoop
    ) -> Run:
        if not (sound := self.inbox.sound(ids, self.model_setup(parent).renderer)):
            raise DataError(f"None of {len(ids)} trajectories can be read and rendered.")
        config = round_config(self._config, self._store.registry, parent, self._attempt(number))
        settings = {"output": folder, "min_trajectories": 1, "max_trajectories": len(sound)}
        if self.inbox.are_captured(sound):  # so that `promote` reads no other model's calls later
            settings["served_by"] = self._config.served_by or self.name
        return Run(
            config.model_copy(update=settings), BuildContext(loop, self._progress, only=sound)
        )

    def _reopen(self, current: Round, loop: EventLoop) -> Run:
        folder, parent = Path(current.details["output"]), current.details["parent"]
        if not RunFolder(folder).holds_run:
            ids = self._store.ledger.claimed(self.name, current.number)
            return self._new_run(folder, parent, current.number, ids, loop)
        adapter = self._store.registry.adapter(self.name, parent)
        config = resumed_config(self._config).model_copy(
            update={"output": folder, "adapter": adapter}
        )
        return Run(config, BuildContext(loop, self._progress), resume=True)

    def _finish(self, current: Round, state: str, details: dict[str, Any]) -> Round:
        if state == "failed":
            return super()._finish(current, state, details)
        config = self._config
        fits = current.details["trajectories"] + config.min_trajectories <= config.max_trajectories
        is_open = state == "declined" and details["verdict"] == "inconclusive"
        carry = config.carry_over and fits and is_open
        details = details | {"carried_over": carry}
        done = self._store.ledger.advance(current, state, details, finish=True, release=carry)
        shutil.rmtree(RunFolder(Path(done.details["output"])).checkpoints, ignore_errors=True)
        return done
