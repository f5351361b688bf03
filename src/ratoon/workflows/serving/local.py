"""Serving weights: an adapter's, or the versions that the registry names as they change."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

from ratoon.core.errors import ModelError, describe
from ratoon.evaluation.sequential import CanaryTest
from ratoon.serve.routing import Contender, Lineup, Router, Service
from ratoon.store import BASE, ConflictError, State, Store
from ratoon.workflows.serving.canary import Trial
from ratoon.workflows.serving.weights import Weights
from ratoon.workflows.settings.serve import ServeConfig

logger = logging.getLogger(__name__)

RETRY_SECONDS = 60
"""How long a version that failed to load is left alone, since each attempt holds up the answers."""


@asynccontextmanager
async def local_service(config: ServeConfig, store: Store) -> AsyncIterator[Service]:
    """A client may also ask for the base model's name, and so needs no change."""
    model = config.model or (None if config.adapter else store.registry.base(config.name))
    with closing(Weights(config.model_copy(update={"model": model}))) as weights:
        aliases = (weights.base, model or weights.base)
        if config.adapter:
            yield Service(Router(Lineup(await weights.load("adapter", weights.adapter))), aliases)
        else:
            follower = _Follower(config.name, store, weights)
            yield Service(await follower.start(), aliases, follower.refresh)


class _Follower:
    """Keeps a router's lineup as the registry has it, and ends the canary's trial there.

    A version is loaded before it gets a request, and unloaded after its last.
    """

    def __init__(self, name: str, store: Store, weights: Weights) -> None:
        self._name = name
        self._store = store
        self._weights = weights
        self._loaded: dict[int, Contender] = {}
        self._state: State | None = None
        self._trial: Trial | None = None
        self._failures: dict[int, tuple[float, str]] = {}
        """Of each version that failed to load, when to try again and what went wrong."""

    async def start(self) -> Router:
        """Load the live version, or raise."""
        live = await self._load(self._store.registry.state(self._name).live)
        self._router = Router(Lineup(live))
        return self._router

    async def refresh(self) -> None:
        for number in [n for n, loaded in self._loaded.items() if not self._router.needs(loaded)]:
            del self._loaded[number]
            await self._weights.unload(number)
        state = await asyncio.to_thread(self._store.registry.state, self._name)
        if state != self._state:
            await self._adopt(state)
        if trial := self._trial:
            await trial.update()
            self._router.evidence = trial.test.summary()
            if trial.test.verdict != "inconclusive":
                with suppress(ConflictError):  # another server, or a rollback, came first
                    await asyncio.to_thread(self._conclude, trial, state)

    async def _adopt(self, state: State) -> None:
        self._state = self._trial = None  # so that a failure below is not taken for this state
        live = await self._load(state.live)
        self._router.lineup = Lineup(live)  # whether or not the canary can be loaded
        if state.canary and state.since:
            canary = await self._load(state.canary)
            self._router.lineup = Lineup(live, canary, state.share, state.since.isoformat())
            captures, test = self._store.captures, CanaryTest(state.share)
            self._trial = Trial(captures, self._name, state.since, test, state.live, state.canary)
        self._state = state
        logger.info("Serving %s.", _in_words(self._name, state))

    async def _load(self, number: int) -> Contender:
        if number not in self._loaded:
            retry_at, problem = self._failures.get(number, (0.0, ""))
            if problem and time.monotonic() < retry_at:
                raise ModelError(problem)
            adapter = await asyncio.to_thread(self._adapter, number)
            try:
                self._loaded[number] = await self._weights.load(number, adapter)
            except Exception as error:
                problem = f"Version {number} of {self._name!r} cannot be loaded: {describe(error)}"
                self._failures[number] = time.monotonic() + RETRY_SECONDS, problem
                raise ModelError(problem) from error
        return self._loaded[number]

    def _adapter(self, number: int) -> Path | None:
        registry, base = self._store.registry, self._weights.base
        if number != BASE and (other := registry.version(self._name, number).base) != base:
            raise ModelError(
                f"Version {number} of {self._name!r} adapts {other}, and this server has {base}. "
                "Start it without --model, or with another --name."
            )
        return registry.adapter(self._name, number)

    def _conclude(self, trial: Trial, state: State) -> None:
        registry, summary = self._store.registry, trial.test.summary()
        version = registry.version(self._name, trial.canary)
        users = summary["live"]["users"] + summary["canary"]["users"]
        heading = {"role": "canary", "suite": None, "against": state.live, "metric": "mean reward"}
        evidence = [heading | {"interval": None, "n": users, "comparison": None} | summary]
        if trial.test.verdict == "better":
            details = {"reasons": [], "evidence": evidence}
            registry.promote(version, against=state.live, ends=state, details=details)
        else:
            registry.decline(
                version, {"reasons": [trial.in_words], "evidence": evidence}, ends=state
            )
        logger.info("%s", trial.in_words)


def _in_words(name: str, state: State) -> str:
    live = "the base model" if state.live == BASE else f"version {state.live}"
    canary = f", and version {state.canary} to {100 * state.share:g}% of the users"
    return f"{live} of {name!r}{canary if state.canary else ''}"
