"""Keeping a server in step with the registry, and judging a canary by its users' rewards."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ratoon.core.errors import ModelError, describe
from ratoon.core.servers import read_token
from ratoon.evaluation.verdicts import LEVEL, CanaryTest
from ratoon.serve.routing import Contender, Lineup, Router, Service
from ratoon.serve.settings import ServeConfig
from ratoon.serve.upstream import KEY_VARIABLE, Upstream, UpstreamModel
from ratoon.store.captures import Arm, Captures
from ratoon.store.database import ConflictError
from ratoon.store.history import BASE, State, previous_live, with_versions
from ratoon.store.store import Store

if TYPE_CHECKING:
    from ratoon.serve.local import Weights

logger = logging.getLogger(__name__)

OVERLAP = timedelta(minutes=5)
"""How far each poll overlaps the last, to allow for slow commits and clock skew."""

Answerer = tuple[Arm | None, int]
"""Who answered a call: the arm of the A/B test, if one was running, and the version."""

RETRY_SECONDS = 60
"""How long a version that failed to load is left alone, since each attempt holds up the answers."""

LOOK_BACK = timedelta(days=7)
"""How far back the previous version's rewards are read, as the live version's baseline."""

RETRIAL_SHARE = 0.5

_Arms = dict[Answerer, bool]


@dataclass
class CanaryTrial:
    """Counts the rewards of the calls that two versions have answered since a time."""

    captures: Captures
    name: str
    since: datetime
    test: CanaryTest
    is_judged: Mapping[Answerer, bool]
    """True for the side under test, and false for its baseline. Other calls are ignored."""
    _counted: set[str] = field(default_factory=set)
    _read_up_to: datetime | None = None

    async def update(self) -> None:
        await asyncio.to_thread(self.count)

    def in_words(self, judged: str) -> str:
        """The result of a finished trial, where ``judged`` names the side under test."""
        test = self.test
        if test.verdict == "inconclusive":
            return f"{judged} was not measurably better by the end. {test.missing or ''}".strip()
        figure = f"its users' mean reward differs by {test.difference:+.3g}"
        return f"{judged} did {test.verdict}: {figure}. {test.caveat}".strip()

    def status(self, live: Contender, canary: Contender) -> dict[str, Any]:
        """The test so far. The side under test is the canary, or a live version on trial again."""
        is_retrial = any(arm == "live" and judged for (arm, _), judged in self.is_judged.items())
        baseline, judged = (canary, live) if is_retrial else (live, canary)
        return with_versions(self.test.summary(), baseline.version, judged.version)

    def evidence(self, against: int) -> dict[str, Any]:
        summary = self.test.summary()
        users = summary["live"]["users"] + summary["canary"]["users"]
        heading = {"role": "canary", "suite": None, "against": against, "metric": "mean reward"}
        return heading | {"n": users, "comparison": None} | summary

    def count(self) -> None:
        now, drawn = datetime.now(UTC), all(arm for arm, _ in self.is_judged)
        for found in self.captures.rewards(self.name, self.since, self._read_up_to, drawn=drawn):
            # Another server may still be in the trial before this one.
            judged = self.is_judged.get((found.arm, found.version))
            if judged is not None and found.trajectory_id not in self._counted:
                self._counted.add(found.trajectory_id)
                self.test.add(found.user, found.reward, canary=judged)
        self._read_up_to = now - OVERLAP


def evidence_so_far(store: Store, name: str, state: State) -> list[dict[str, Any]]:
    """The figures of a canary's unfinished test, if any of its users has given a reward."""
    if not (state.canary and state.since):
        return []
    arms: _Arms = {("live", state.live): False, ("canary", state.canary): True}
    trial = CanaryTrial(store.captures, name, state.since, CanaryTest(), arms)
    trial.count()
    # The verdict is a server's to give, which knows the rewards' range and the test's level.
    unfinished = {"verdict": "inconclusive", "interval": None, "missing": None}
    return [] if trial.test.difference is None else [trial.evidence(state.live) | unfinished]


@asynccontextmanager
async def upstream_service(config: ServeConfig, store: Store) -> AsyncIterator[Service]:
    """Proxy an upstream server. No registry is used, so a canary's verdict is lost on restart."""
    upstream = Upstream(config.upstream or "", read_token(KEY_VARIABLE), config.remote_timeout)
    async with aclosing(upstream):
        live = Contender(UpstreamModel(upstream, config.model), config.model or "upstream")
        service = partial(Service, embed=partial(upstream.ask, "embeddings"))
        if not config.model:
            yield service(Router(Lineup(live)), None, listing=partial(upstream.ask, "models"))
        elif name := config.canary_model:
            canary, share = Contender(UpstreamModel(upstream, name), name), config.canary_share
            router = Router(Lineup(live, canary, share, f"{config.name} {name}"))
            arms: dict[Answerer, bool] = {("live", BASE): False, ("canary", BASE): True}
            test = CanaryTest(config.reward_range)
            trial = CanaryTrial(store.captures, config.name, datetime.now(UTC), test, arms)
            yield service(router, (config.model,), partial(_judge, trial, router))
        else:
            yield service(Router(Lineup(live)), (config.model,))


async def _judge(trial: CanaryTrial, router: Router) -> None:
    live, canary = router.lineup.live, router.lineup.canary
    if canary is None:
        return
    await trial.update()
    router.evidence = trial.status(live, canary)
    if trial.test.is_over:
        winner = canary if trial.test.verdict == "better" else live
        router.lineup = Lineup(winner)
        result = trial.in_words("The canary")
        logger.info("%s Everyone now gets --model %s.", result, winner.version)


@asynccontextmanager
async def local_service(config: ServeConfig, store: Store) -> AsyncIterator[Service]:
    """Serve local weights, also under the base model's name, so that clients need no change."""
    from ratoon.serve.local import Weights  # it loads torch, which a proxy does not need

    model = config.model or (None if config.adapter else store.registry.base(config.name))
    with closing(Weights(config.model_copy(update={"model": model}))) as weights:
        aliases = (weights.base, model or weights.base)
        if config.adapter:
            yield Service(Router(Lineup(await weights.load("adapter", weights.adapter))), aliases)
        else:
            follower = _Follower(config, store, weights)
            yield Service(await follower.start(), aliases, follower.refresh)


class _Follower:
    """Keeps the router's versions in step with the registry, and records canary verdicts there.

    A version is loaded before its first request, and unloaded after its last. If the live version
    earns less than its predecessor did, the two are A/B tested, and it is rolled back if worse.
    """

    def __init__(self, config: ServeConfig, store: Store, weights: "Weights") -> None:
        self._name, self._reward_range = config.name, config.reward_range
        self._store = store
        self._weights = weights
        self._loaded: dict[int, Contender] = {}
        self._state: State | None = None
        self._trial: CanaryTrial | None = None
        self._previous, self._changed = BASE, datetime.now(UTC)
        """The version before the live one, and when the history last changed."""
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
            if canary := self._router.lineup.canary:
                self._router.evidence = trial.status(self._router.lineup.live, canary)
            if trial.test.is_over:
                with suppress(ConflictError):  # another server, or a rollback, came first
                    await self._conclude(trial, state)

    async def _adopt(self, state: State) -> None:
        self._state = self._trial = None  # so that a failure below is not taken for this state
        live = await self._load(state.live)
        self._router.lineup = Lineup(live)  # whether or not the canary can be loaded
        history = await asyncio.to_thread(self._store.registry.history, self._name)
        self._previous = previous_live(history)
        if state.canary and state.since:
            canary = await self._load(state.canary)
            self._router.lineup = Lineup(live, canary, state.share, state.since.isoformat())
            began = next(change for change in history if change.time == state.since)
            arms: _Arms = {("live", state.live): False, ("canary", state.canary): True}
            trial = self._begin(state.since, arms, began.details.get("level", LEVEL))
            if trial.test.missing:
                logger.info("%s", trial.test.missing)
        elif state.live != BASE:
            self._changed = history[-1].time
            earlier: _Arms = {(None, self._previous): False, ("live", self._previous): False}
            later: _Arms = {(None, state.live): True, ("canary", state.live): True}
            self._begin(self._changed - LOOK_BACK, earlier | later)
        self._state = state
        logger.info("Serving %s.", _in_words(self._name, state))

    def _begin(self, since: datetime, arms: _Arms, level: float = LEVEL) -> CanaryTrial:
        test = CanaryTest(self._reward_range, level)
        self._trial = CanaryTrial(self._store.captures, self._name, since, test, arms)
        return self._trial

    async def _conclude(self, trial: CanaryTrial, state: State) -> None:
        lineup, is_worse = self._router.lineup, trial.test.verdict == "worse"
        if state.canary:
            await asyncio.to_thread(self._end_canary, trial, state, state.canary)
        elif not is_worse:
            self._router.lineup, self._trial = Lineup(lineup.live), None
        elif lineup.canary:
            reason = trial.in_words(f"Version {state.live}")
            details = {"reasons": [reason], "evidence": [trial.evidence(self._previous)]}
            await asyncio.to_thread(self._store.registry.rollback, self._name, details, ends=state)
            logger.warning("%s It is rolled back.", reason)
        else:  # the traffic may have changed meanwhile, so only an A/B test can tell
            rival = await self._load(self._previous)
            self._router.lineup = Lineup(lineup.live, rival, RETRIAL_SHARE, f"again {state.live}")
            arms: _Arms = {("canary", self._previous): False, ("live", state.live): True}
            self._begin(self._changed, arms)
            logger.warning(
                "The rewards have fallen since version %d went live, so version %d answers half "
                "of the users again until it is clear whether that was the cause.",
                *(state.live, self._previous),
            )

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

    def _end_canary(self, trial: CanaryTrial, state: State, number: int) -> None:
        registry, result = self._store.registry, trial.in_words("The canary")
        version, evidence = registry.version(self._name, number), [trial.evidence(state.live)]
        if trial.test.verdict == "better":
            details = {"reasons": [], "evidence": evidence}
            registry.promote(version, against=state.live, ends=state, details=details)
        else:
            registry.decline(version, {"reasons": [result], "evidence": evidence}, ends=state)
        logger.info("%s", result)


def _in_words(name: str, state: State) -> str:
    live = "the base model" if state.live == BASE else f"version {state.live}"
    canary = f", and version {state.canary} to {100 * state.share:g}% of the users"
    return f"{live} of {name!r}{canary if state.canary else ''}"
