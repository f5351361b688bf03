"""Continuous training: wait for new windows, train on them, and promote what is better."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ratoon.backends.torch.hardware import keep_few_kernels, release_memory
from ratoon.continual.corrections import CorrectionRounds
from ratoon.continual.inbox import Inbox
from ratoon.continual.rounds import BaseRounds, Rounds, check_suites
from ratoon.continual.settings import WatchConfig
from ratoon.continual.takeover.learning import Kinds
from ratoon.continual.watched import watched_models
from ratoon.core.errors import ConfigError, RatoonError, RunInterruptedError
from ratoon.core.progress import Progress, no_progress
from ratoon.store.ledger import Round
from ratoon.store.records import KIND_INFIX
from ratoon.store.selection import open_logs
from ratoon.store.store import Store, open_store

logger = logging.getLogger(__name__)

_SHOWN = (
    *("parent", "version", "trajectories", "windows", "output"),
    *("metric", "difference", "interval", "verdict", "n", "reasons", "carried_over", "result"),
)

_ROUNDS_REPORTED = 100


@dataclass(frozen=True)
class WatchResult:
    """What a watcher did before it stopped."""

    rounds: tuple[Round, ...]
    """The last hundred that it finished. A ``state`` is promoted, canary, declined or failed."""
    waiting: Mapping[str, str]
    """For each model that started no round at the last poll, the reason."""
    refused: tuple[str, ...]
    """A message for each record of the logs that could not be used."""

    @property
    def failed(self) -> bool:
        """Whether a round ended in an error. A declined candidate is not an error."""
        return any(done.state == "failed" for done in self.rounds)

    def summary(self) -> dict[str, Any]:
        rounds = [
            {"name": done.name, "round": done.number, "state": done.state}
            | {name: done.details.get(name) for name in _SHOWN}
            for done in self.rounds
        ]
        return {"rounds": rounds, "waiting": dict(self.waiting), "refused": self.refused}


def round_in_words(done: Round) -> str:
    """A finished round in a line."""
    details = done.details
    head = f"{done.name}: round {done.number}"
    reasons = " ".join(details["reasons"])
    if done.state == "failed":
        return f"{head} failed. {reasons} --retry-failed frees its data."
    version = f"version {details['version']}"
    if done.state == "declined":
        fate = " Its data is carried over." if details.get("carried_over") else ""
        return f"{head} declined {version}. {reasons}{fate}"
    did = f"promoted {version}" if done.state == "promoted" else f"made {version} a canary"
    if "result" in details:
        return f"{head} {did}. {details['result']}"
    if details["verdict"] != "better":
        return f"{head} {did}, which goes live if its users' rewards show that it is better."
    ends = " to ".join(f"{end:+.3g}" for end in details["interval"])
    gain = f"{details['difference']:+.3g} ({ends})"
    return f"{head} {did}: {details['metric']} gained {gain} on {details['n']} unseen problems."


def watch(
    config: str | Path | None = None,
    *,
    once: bool = False,
    retry_failed: bool = False,
    until: threading.Event | None = None,
    progress: Progress = no_progress,
    **settings: Any,
) -> WatchResult:
    """Train on each batch of new windows, and promote the result if it beats the live version.

    Corrections from the dashboard get a round at once. Beside a server with ``take_over``, also
    learn each kind of call that it has captured.

    Args:
        config: A TOML file of settings.
        once: Look once, make at most one round of each model, and return.
        retry_failed: First free the data of the rounds that failed.
        until: Return once this is set and the round in hand is over. Ctrl-C also ends the wait.
        progress: Is told how far the work has come.
        **settings: Those of `WatchConfig`, which override the file's. ``task`` and ``reward`` may
            be objects, as in `train`.

    Example:
        >>> ratoon.watch(once=True, suite="nightly", canary=0.1).rounds
    """
    given = WatchConfig.read(settings, config)
    models = watched_models(given)
    shared = models[0]
    check_suites(shared)
    keep_few_kernels()  # each round brings new shapes, so memory would grow for hours
    # A watcher may start before the server that will make the store.
    with open_store(shared) as store, closing(open_logs(shared, must_exist=once)) as source:
        watched = [
            Rounds(model, store, Inbox(source, model, polled=not once), progress)
            for model in models
        ]
        for rounds in watched:
            setup = rounds.model_setup(store.registry.state(rounds.name).live)
            if not (shared.model or store.registry.base(rounds.name)):
                logger.warning(
                    "%s has no promoted version, so its rounds train %s, which suits this "
                    "hardware. If another model is served, give that as --model.",
                    *(rounds.name, setup.config.model),
                )
        kinds = Kinds(shared.model_copy(update={"name": given.name}), store, progress, once)
        if retry_failed:
            _free_failed(store, {model.name for model in models}, given.name + KIND_INFIX)
        both = [
            CorrectionRounds(*pair, store, progress) for pair in zip(watched, models, strict=True)
        ]
        watcher = _Watcher(lambda: [*both, *kinds.rounds()], once)
        if once:
            watcher.look()
        else:
            logger.info("Watching %s. Ctrl-C stops.", source.name)
            watcher.keep_looking(until or threading.Event(), shared.poll_seconds)
    refused = {text for rounds in watched for text in rounds.inbox.refused}
    refused |= {text for rounds in both for text in rounds.refused}
    return WatchResult(tuple(watcher.finished), watcher.waiting, tuple(sorted(refused)))


class _Watcher:
    """Polls the models in turn, and logs each change of status once."""

    def __init__(self, models: Callable[[], Sequence[BaseRounds]], once: bool) -> None:
        self._models, self._once = models, once
        self.finished: deque[Round] = deque(maxlen=_ROUNDS_REPORTED)
        self.waiting: dict[str, str] = {}

    def keep_looking(self, until: threading.Event, seconds: float) -> None:
        with suppress(KeyboardInterrupt):
            while not until.is_set():
                if not self.look(until):
                    until.wait(seconds)

    def look(self, until: threading.Event | None = None) -> bool:
        """Whether any round was finished."""
        models: Sequence[BaseRounds] = ()
        with self._retrying("The store"):
            models = self._models()
            self.waiting = {m.name: self.waiting[m.name] for m in models if m.name in self.waiting}
        for model in models:
            if until and until.is_set():
                break
            with self._retrying(model.name):
                self._note(model.name, model.advance())
        return any(model.name not in self.waiting for model in models)

    @contextmanager
    def _retrying(self, name: str) -> Iterator[None]:
        try:
            yield
        except (RatoonError, OSError) as error:
            if self._once or isinstance(error, ConfigError | RunInterruptedError):
                raise
            self._note(name, f"It will be tried again. {error}", logging.WARNING)

    def _note(self, name: str, news: Round | str, level: int = logging.INFO) -> None:
        if isinstance(news, Round):
            self.finished.append(news)
            self.waiting.pop(name, None)
            release_memory()
            level, text = logging.WARNING if news.state == "failed" else level, round_in_words(news)
        elif self.waiting.get(name) != news:
            self.waiting[name], text = news, f"{name}: {news}"
        else:
            return
        if not self._once:  # where the result says it
            logger.log(level, "%s", text)


def _free_failed(store: Store, names: Collection[str], of_kinds: str) -> None:
    for done in store.ledger.rounds():
        is_watched = done.name in names or done.name.startswith(of_kinds)
        if is_watched and done.state == "failed" and not done.details.get("freed"):
            store.ledger.advance(done, done.state, {"freed": True}, release=True)
            logger.info("%s: the data of round %d is free again.", done.name, done.number)
