"""The settings of the models that a watcher trains, and the locks and leases on their rounds."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ratoon.config.plugins import registered_task
from ratoon.config.settings import Mark
from ratoon.continual.settings import WatchConfig
from ratoon.core.errors import ConfigError
from ratoon.core.files import check_place
from ratoon.core.seeds import derive_seed
from ratoon.evaluation.verdicts import level_of, problems_needed
from ratoon.store.database import ConflictError, StoreError
from ratoon.store.ledger import Ledger, Round
from ratoon.store.registry import Registry
from ratoon.tasks.user_code import UserCode
from ratoon.training.defaults import with_mode_defaults
from ratoon.training.settings import TrainConfig

_LEAST_TEST = 400
"""The minimum test size for rewards of unknown range. Later rounds may need more."""


HEARTBEAT_SECONDS = 30.0

LEASE_SECONDS = 600.0
"""How long a watcher on another machine may be silent before its round is taken over."""


def watched_models(given: WatchConfig) -> list[WatchConfig]:
    """One model, or one for each archetype. Their settings are checked, but not their data."""
    config = _checked(given)
    if config.archetype is None:
        return [config]
    roles, models = dict.fromkeys(config.named_archetypes()), []
    for role in roles:
        name = role
        if "name" in config.stated():
            name = config.name if len(roles) == 1 else f"{config.name}-{role}"
        named = config.part(WatchConfig, without={"name", "archetype"})
        models.append(named.with_defaults({"name": name, "archetype": role}))
    return models


def round_config(config: WatchConfig, registry: Registry, parent: int, number: int) -> TrainConfig:
    """The settings of round ``number``, which trains on from version ``parent``."""
    adapter = registry.adapter(config.name, parent)
    run = config.part(TrainConfig, without=config.marked(Mark.NEW_ADAPTER) if adapter else ())
    plays = config.task != "logs" or config.reward
    is_unbounded = plays and not (config.reward_range or config.suite)
    size = max(_LEAST_TEST, problems_needed(level_of(max(number, 1))))
    defaults = {"model": registry.base(config.name), "eval_size": size if is_unbounded else None}
    seed = derive_seed(config.seed, "round", number)
    return run.with_defaults(defaults).model_copy(update={"adapter": adapter, "seed": seed})


def resumed_config(config: WatchConfig) -> TrainConfig:
    """What a resume must be given again: the Python objects and passwords that are not saved."""
    given_again = {"task", "reward", *config.marked(Mark.SECRET)}
    return config.part(TrainConfig, without=TrainConfig.model_fields.keys() - given_again)


def _checked(given: WatchConfig) -> WatchConfig:
    mode = None if given.task == "logs" else "offline"
    config = given.with_defaults({"task": "logs", "mode": mode}).with_task()
    if config.builder.on_rows:
        raise ConfigError(
            f"--task {config.task} has no world to test logs in. To judge by it, save it with "
            "`ratoon suites` and give its name as --suite."
        )
    code = UserCode()  # a mistake in the user's files should not wait for the first round
    code.rewards(config.reward)
    if not registered_task(config.task):
        code.task(str(config.task))
    if config.mode == "online":
        raise ConfigError("--mode online reads no logs, so there is nothing to watch.")
    if config.min_trajectories > config.max_trajectories:
        raise ConfigError("--min-trajectories is above --max-trajectories.")
    config.check_consistent()
    output = (config.output or Path("runs")).resolve()
    check_place(output / "round")
    return with_mode_defaults(config).model_copy(update={"output": output})


def heartbeat() -> dict[str, Any]:
    """For the details of a round that this process works on."""
    return {"host": socket.gethostname(), "heartbeat": time.time()}


def check_abandoned(current: Round) -> None:
    """Raise `ConflictError` if another machine holds the round and its lease has not expired.

    This has been tested only with two host names on one machine.
    """
    host, last = current.details["host"], current.details["heartbeat"]
    if host != socket.gethostname() and time.time() - last < LEASE_SECONDS:
        raise ConflictError(f"A watcher on {host} is at work on round {current.number}.")


@contextmanager
def locked(run: Path) -> Iterator[None]:
    """Exclude other watchers on this machine, by a file lock that dies with its process."""
    try:
        lock = FileLock(run.parent / ".watch" / f"{run.name}.lock").acquire(blocking=False)
    except Timeout:
        raise ConflictError(f"Another watcher is at work on {run}.") from None
    with lock:
        yield


@contextmanager
def heartbeats(ledger: Ledger, current: Round) -> Iterator[None]:
    """Tell other machines that the round is being worked on. The block must not advance it."""
    done = threading.Event()

    def beat() -> None:
        while not done.wait(HEARTBEAT_SECONDS):
            with suppress(StoreError):  # the work goes on, and meets the outage itself if it lasts
                ledger.advance(current, current.state, heartbeat())

    thread = threading.Thread(target=beat, name="ratoon-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
