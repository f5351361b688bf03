"""A pool of stateless Ray actors, any of which can redo the job of one that died."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

import ray
from ray.exceptions import GetTimeoutError, OutOfMemoryError, RayActorError, RayError, RayTaskError

from ratoon.core.errors import RatoonError, ServiceError

logger = logging.getLogger(__name__)

Held = TypeVar("Held")

T = TypeVar("T")

MAX_ATTEMPTS = 3
"""Ends the run if a job keeps killing the actors that it is sent to."""


class _Host:
    def __init__(self, build: Callable[[], object]) -> None:
        self._build = build

    @cached_property
    def _held(self) -> object:
        """Built lazily, because Ray reports a constructor's error only as a dead actor."""
        return self._build()

    def do(self, work: Callable[..., T], *arguments: Any) -> T:
        return work(self._held, *arguments)


@dataclass(eq=False)
class _Actor:
    handle: Any
    loaded: Any
    """Resolves once it is ready for work."""


class ActorPool(Generic[Held]):
    """Processes that each hold what ``build`` gives, and take jobs in turn.

    One that dies is replaced, and the others do its jobs while the new one loads.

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
        self._remote_timeout = remote_timeout
        self._build = ray.put(build)
        self._kind: Any = ray.remote(num_cpus=needs["CPU"], num_gpus=needs.get("GPU", 0))(_Host)
        self._actors = [self._start_actor() for _ in range(size)]
        self._turn = 0

    def wait_until_loaded(self) -> None:
        try:
            self._get([actor.loaded for actor in self._actors])
        except (RayActorError, OutOfMemoryError) as error:
            raise ServiceError(f"A {self._role} died as it loaded: {error}") from error

    def share(self, value: object) -> object:
        """Store an argument of many jobs once. Each machine fetches it once."""
        return ray.put(value)

    def start(self, work: Callable[..., T], *arguments: object) -> Callable[[], T]:
        """Run ``work(built object, *arguments)`` on an actor. Call the result to wait for it."""
        first = self._send(work, arguments)

        def wait() -> T:
            (actor, job), attempts = first, 1
            while True:
                try:
                    result: T = self._get(job)
                    return result
                except (RayActorError, OutOfMemoryError) as error:
                    if attempts == MAX_ATTEMPTS:
                        raise ServiceError(
                            f"A {self._role} died {attempts} times over the same work: {error}"
                        ) from error
                    if actor in self._actors:
                        self._replace_the_dead(actor)
                    (actor, job), attempts = self._send(work, arguments), attempts + 1

        return wait

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor.handle)

    def _start_actor(self) -> _Actor:
        actor = self._kind.remote(self._build)
        return _Actor(actor, actor.do.remote(bool))

    def _replace_the_dead(self, known: _Actor) -> None:
        """Replace all dead actors at once, so a job does not use up its attempts on a lost machine.

        Actors that are still loading are not probed, since they may be waiting for resources.
        """
        ray.kill(known.handle)
        answers = {actor: actor.handle.do.remote(bool) for actor in {known, *self._loaded()}}
        for actor, answer in answers.items():
            try:
                self._get(answer)
            except (RayActorError, OutOfMemoryError):
                logger.warning("A %s died. Its work is redone, and a new one starts.", self._role)
                self._actors[self._actors.index(actor)] = self._start_actor()

    def _loaded(self) -> list[_Actor]:
        awaited = [actor.loaded for actor in self._actors]
        loaded, _ = ray.wait(awaited, num_returns=self.size, timeout=0)
        return [actor for actor in self._actors if actor.loaded in loaded]

    def _send(self, work: Callable[..., Any], arguments: tuple[object, ...]) -> tuple[_Actor, Any]:
        able = self._loaded() or self._actors
        actor = able[self._turn % len(able)]
        self._turn += 1
        return actor, actor.handle.do.remote(work, *arguments)

    def _get(self, job: Any) -> Any:
        try:
            return ray.get(job, timeout=self._remote_timeout)
        except GetTimeoutError:
            raise ServiceError(
                f"A {self._role} did not answer within {self._remote_timeout:g} s "
                "(--remote-timeout). `ray status` shows whether it waits for a free CPU or GPU."
            ) from None
        except RayTaskError as error:
            if isinstance(error.cause, RatoonError):
                error.cause.args = (f"In a {self._role}: {error.cause}",)
                raise error.cause from None
            raise ServiceError(f"A {self._role} failed: {error}") from error
        except (RayActorError, OutOfMemoryError):
            raise
        except RayError as error:
            raise ServiceError(f"Ray lost the work of a {self._role}: {error}") from error
