"""A task as an Atropos environment: playing it for a trainer, and delivering the groups."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

from ratoon.backends.remote import Drawn, RemoteSampler
from ratoon.core.episodes import Episode, Group
from ratoon.core.errors import ServiceError, TaskError
from ratoon.core.progress import Progress
from ratoon.core.task import EventLoop
from ratoon.integrations.atropos.api import (
    AtroposApi,
    Generated,
    Registration,
    ScoredGroup,
    chained,
)
from ratoon.rollout.sources import LiveSource
from ratoon.services.json_server import UnreachableError

logger = logging.getLogger(__name__)

T = TypeVar("T")

POLL_SECONDS = 0.2
MAX_FRUITLESS = 50


class GenerateSampler(RemoteSampler):
    """Asks the route that an Atropos trainer serves to its environments."""

    name = "The route /generate"

    async def has_gone(self) -> bool:
        try:
            await self._server.tell("/health")
        except ServiceError as error:
            return isinstance(error, UnreachableError)
        return False

    async def _draw(self, prompt: list[int], settings: dict[str, Any]) -> Drawn:
        body = {"prompt": {"prompt_token_ids": prompt}, "n": 1, **settings}
        return (await self._server.ask(Generated, "/generate", body, repeatable=True)).first


@dataclass
class OfferResult:
    """What an environment delivered, and what it could not."""

    groups: int = 0
    episodes_left_out: int = 0
    """Those without a score, or longer than the trainer takes."""
    turns_left_out: int = 0
    """Those that a later prompt did not hold unchanged, since a row is one sequence."""
    refused: tuple[str, ...] = ()

    def summary(self) -> dict[str, Any]:
        return asdict(self)


def deliver(
    api: AtroposApi,
    name: str,
    source: LiveSource,
    sampler: GenerateSampler,
    groups: int | None,
    remote_timeout: float,
    loop: EventLoop,
    progress: Progress,
) -> OfferResult:
    """Deliver ``groups`` groups, or else as many as the trainer has steps for.

    It pauses while two batches are queued, and ends if the trainer has gone and is owed no more.
    """
    result = OfferResult()

    def register_env() -> Registration | None:
        answer = loop.run(api.register_env(name, source.group_size, sampler.context_length))
        return None if answer.env_id is None else answer

    registration = _wait(
        register_env, remote_timeout, "No trainer asked the Atropos API for a batch"
    )
    assert registration.env_id is not None
    trainer = loop.run(api.info())
    batch = max(1, trainer.batch_size // source.group_size)
    owed = (registration.last_step or 0) * batch

    def wanted() -> int | None:
        """Few enough that the queue stays near the trainer's weights."""
        status = loop.run(api.status())
        left = batch if groups is None else groups - result.groups
        if left <= 0 or 0 <= registration.num_steps <= status.current_step:
            return 0
        return min(batch, left) if status.queue_size < 2 * batch else None

    try:
        fruitless = 0
        while count := _wait(wanted, remote_timeout, "The trainer took no batch"):
            for group in source.next_groups(count):
                if episodes := _deliverable(group, trainer.max_token_len, result):
                    loop.run(api.deliver(registration.env_id, ScoredGroup.of(episodes)))
                    result.groups += 1
                    fruitless = 0
                elif (fruitless := fruitless + 1) == MAX_FRUITLESS:
                    raise TaskError(
                        f"{MAX_FRUITLESS} groups in a row had no episode with a score within "
                        f"the trainer's {trainer.max_token_len} tokens."
                    )
            progress("Delivering", result.groups, groups or owed or result.groups)
    except ServiceError:
        # It may end between a look at its status and the next answer, or name no last step.
        if result.groups < max(1, owed) or not loop.run(sampler.has_gone()):
            raise
        logger.info("The trainer has gone, and is owed no more groups.")
    finally:
        with suppress(ServiceError):
            loop.run(api.leave(registration.env_id))
    return result


def _deliverable(group: Group, max_length: int, result: OfferResult) -> list[Episode]:
    """The episodes that a row can hold. What is left out is counted, and said the first time."""
    kept = [
        episode
        for episode in group.episodes
        if episode.reward is not None
        and episode.turns
        and len(episode.turns[-1].prompt + episode.turns[-1].tokens) <= max_length
    ]
    episodes = len(group.episodes) - len(kept)
    turns = sum(len(episode.turns) - len(chained(episode)) for episode in kept)
    if episodes and not result.episodes_left_out:
        logger.warning("Episodes without a score, or of over %d tokens, are left out.", max_length)
    if turns and not result.turns_left_out:
        logger.warning("Turns that the episode's last prompt does not hold are left out.")
    result.episodes_left_out += episodes
    result.turns_left_out += turns
    return kept


def _wait(attempt: Callable[[], T | None], remote_timeout: float, problem: str) -> T:
    deadline = time.monotonic() + remote_timeout
    while (value := attempt()) is None:
        if time.monotonic() > deadline:
            raise ServiceError(f"{problem} within {remote_timeout:g} s (--remote-timeout).")
        time.sleep(POLL_SECONDS)
    return value
