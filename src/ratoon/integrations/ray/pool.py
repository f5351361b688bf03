"""A pool of stateless Ray actors, any of which can redo the job of one that died."""

import gc
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

import ray
from ray.exceptions import (
    GetTimeoutError,
    ObjectLostError,
    OutOfMemoryError,
    RayActorError,
    RayError,
    RayTaskError,
)

from ratoon.core.errors import RatoonError, ServiceError
from ratoon.integrations.ray.cluster import LOOPBACK

logger = logging.getLogger(__name__)

Held = TypeVar("Held")

T = TypeVar("T")

MAX_ATTEMPTS = 3
"""Ends the run if a job keeps killing the actors that it is sent to."""


class DiedError(ServiceError):
    """An actor died before it answered."""


class LostError(ServiceError):
    """The machine that stored a result has gone."""


class _Host:
    def __init__(self, build: Callable[[], object]) -> None:
        self._build = build

    @cached_property
    def _held(self) -> object:
        """Built lazily, because Ray reports a constructor's error only as a dead actor."""
        held = self._build()
        gc.freeze()  # or all would wait while one collector walks through torch and the model
        return held

    def do(self, work: Callable[..., T], *arguments: Any) -> T:
        return work(self._held, *arguments)


def _address(_held: object = None) -> str:
    return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]


@dataclass(eq=False)
class Actor:
    """A process of a pool."""

    handle: Any
    loaded: Any
    """Resolves to its machine's address once it is ready for work."""


class ActorPool(Generic[Held]):
    """Processes that each hold what ``build`` gives, and take jobs in turn.

    One that dies is replaced, and the others do its jobs while the new one loads. A job's argument
    may be a reference, and the job then gets what it refers to.

    Args:
        role: What one of them is called in messages.
        needs: The ``CPU`` and ``GPU`` of each.
        remote_timeout: Seconds to wait for a job, or for all to load.
    """

    def __init__(
        self,
        role: str,
        size: int,
        build: Callable[[], Held],
        needs: Mapping[str, int],
        remote_timeout: float,
    ) -> None:
        self.size = size
        self._role = role
        self.remote_timeout = remote_timeout
        self._build = ray.put(build)
        self._kind: Any = ray.remote(num_cpus=needs["CPU"], num_gpus=needs.get("GPU", 0))(_Host)
        self._actors = [self._start_actor() for _ in range(size)]
        self._turn = 0

    def wait_until_loaded(self) -> None:
        self._get([actor.loaded for actor in self._actors])

    def wait_for_replacements(self) -> bool:
        """Whether all were ready in time. Ray may have no place for them."""
        return len(self.ready(self.remote_timeout)) == self.size

    def ready(self, seconds: float = 0) -> list[Actor]:
        """Those that are not loading, after waiting at most so long for the others."""
        if not self._actors:
            return []
        awaited = [actor.loaded for actor in self._actors]
        loaded = set(ray.wait(awaited, num_returns=self.size, timeout=seconds)[0])
        return [actor for actor in self._actors if actor.loaded in loaded]

    def addresses(self, actors: Sequence[Actor]) -> list[str]:
        """Where this process and these actors reach each other: on one machine, by loopback."""
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        if len({node["NodeManagerAddress"] for node in nodes}) == 1:
            return [LOOPBACK] * (len(actors) + 1)
        return [_address(), *self._get([actor.loaded for actor in actors])]

    def share(self, value: object) -> object:
        """Store an argument of many jobs once. Each machine fetches it once."""
        return ray.put(value)

    def fetch(self, arguments: Sequence[object]) -> list[object]:
        """Arguments as a job would get them."""
        return [self._get(each) if isinstance(each, ray.ObjectRef) else each for each in arguments]

    def start(
        self, work: Callable[..., tuple[T, object]], *arguments: object
    ) -> Callable[[], tuple[T, object]]:
        """Run ``work(built object, *arguments)`` on an actor. Call the result to wait for it.

        Of the pair that it gives, the second stays on that machine, and a reference comes instead.
        """
        first = self._send(work, arguments)

        def wait() -> tuple[T, object]:
            (actor, (answer, kept)), attempts = first, 1
            while True:
                try:
                    return self._get(answer), kept
                except (DiedError, LostError) as error:
                    if attempts == MAX_ATTEMPTS:
                        notice = f"The same work failed {attempts} times. {error}"
                        raise ServiceError(notice) from error
                    if actor in self._actors:
                        self.replace_the_dead()
                    (actor, (answer, kept)), attempts = self._send(work, arguments), attempts + 1

        return wait

    def start_each(
        self, actors: Sequence[Actor], work: Callable[..., T], dealt: Sequence[Sequence[object]]
    ) -> Callable[[], list[T]]:
        """Run the work on each of these actors, with its own arguments. Nothing is redone."""
        pairs = zip(actors, dealt, strict=True)
        jobs = [actor.handle.do.remote(work, *arguments) for actor, arguments in pairs]
        return lambda: self._get(jobs)

    def replace_the_dead(self) -> bool:
        """Replace all dead actors at once, so a job does not use up its attempts on a lost machine.

        This waits until the living have done their jobs, and returns whether any was dead. Actors
        that are still loading are not probed, since they may be waiting for resources.
        """
        before = list(self._actors)
        answers = {actor: actor.handle.do.remote(bool) for actor in self.ready()}
        for actor, answer in answers.items():
            try:
                self._get(answer)
            except DiedError:
                logger.warning("A %s died. Its work is redone, and a new one starts.", self._role)
                ray.kill(actor.handle)
                self._actors[self._actors.index(actor)] = self._start_actor()
        return self._actors != before

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor.handle)

    def _start_actor(self) -> Actor:
        actor = self._kind.remote(self._build)
        return Actor(actor, actor.do.remote(_address))

    def _send(self, work: Callable[..., Any], arguments: tuple[object, ...]) -> tuple[Actor, Any]:
        able = self.ready() or self._actors
        actor = able[self._turn % len(able)]
        self._turn += 1
        return actor, actor.handle.do.options(num_returns=2).remote(work, *arguments)

    def _get(self, job: Any) -> Any:
        try:
            return ray.get(job, timeout=self.remote_timeout)
        except GetTimeoutError:
            raise ServiceError(
                f"A {self._role} did not answer within {self.remote_timeout:g} s "
                "(--remote-timeout). `ray status` shows whether it waits for a free CPU or GPU."
            ) from None
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            if isinstance(cause, RatoonError):
                cause.args = (f"In a {self._role}: {cause}",)
                raise cause from None
            if isinstance(cause, RayActorError | OutOfMemoryError):
                raise DiedError(f"A {self._role} died: {cause}") from error
            if isinstance(cause, ObjectLostError):
                raise LostError(f"Ray lost the work of a process: {cause}") from error
            raise ServiceError(f"A {self._role} failed: {error}") from error
