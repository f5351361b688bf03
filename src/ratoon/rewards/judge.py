"""Having a model rank a group against a rubric."""

import asyncio
import hashlib
import json
import logging
import math
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from ratoon.core.episodes import Message
from ratoon.core.errors import ModelError, RatoonError, ServiceError
from ratoon.core.trajectories import Trajectory
from ratoon.rewards.judge_prompt import INSTRUCTIONS, Ballot, view_trajectory

logger = logging.getLogger(__name__)

T = TypeVar("T")

ATTEMPTS = 3
MOST_CANDIDATES = 8
"""Per request. A larger group is split, and the absolute scale keeps its scores comparable."""
MOST_CHARACTERS = 54_000
"""The size of the prompt and candidates in a request. After a refusal it is cut to a third."""
MOST_UNANSWERED = 5
"""Requests in a row that may go without any reply before the model is taken for dead."""
VERDICT_VERSION = 1


class JudgeError(RatoonError):
    """The judge gave no usable verdict on one group."""


class RefusedError(JudgeError):
    """The model would not take a request, and may take a shorter one."""


class UnavailableError(ModelError, ServiceError):
    """No request can succeed until the judge's server is mended. A run keeps its last step."""


class ChatModel(Protocol):
    """The model, as a judge sees it."""

    async def __call__(self, messages: Sequence[Message], schema: dict[str, Any]) -> str:
        """Reply with JSON that fits the schema.

        Raises:
            JudgeError: This request failed.
            ModelError: No request can succeed.
        """


class Cache(Protocol):
    """Where verdicts are kept."""

    def get(self, key: str) -> str | None: ...

    def put(self, key: str, value: str) -> None: ...


@dataclass(frozen=True)
class Verdict:
    """A score from 0 to 1 for each member of a group, in the group's order."""

    scores: tuple[float, ...]
    cached: bool
    """All of it came from the cache."""


class Judge:
    """Scores groups with a model. Use one judge in one event loop.

    Its methods raise `JudgeError` if a group gets no whole verdict, and `ModelError` if there is
    no use in trying others.

    Args:
        model: What is asked.
        cache: Where verdicts are kept, if anywhere.
        identity: Identifies this model in cache keys. It may also be an async
            function that finds it out before the first verdict.
        concurrency: The most requests at once.
    """

    def __init__(
        self,
        model: ChatModel,
        cache: Cache | None = None,
        *,
        identity: str | Callable[[], Awaitable[str]],
        concurrency: int = 8,
    ) -> None:
        self._model = model
        self._cache = cache
        self._identity = identity
        self._identifying = asyncio.Lock()
        self._slots = asyncio.Semaphore(concurrency)
        self._unanswered = 0
        self._shortened = False

    @property
    def fingerprint(self) -> str | None:
        """A hash of the model's identity, once that is known."""
        return _digest([self._identity]) if isinstance(self._identity, str) else None

    async def score_trajectories(self, trajectories: Sequence[Trajectory], rubric: str) -> Verdict:
        """Rank episodes that met the same world."""
        return await self._score(rubric, (), [view_trajectory(t) for t in trajectories])

    async def score_answers(
        self,
        messages: Sequence[Message],
        answers: Sequence[object],
        rubric: str,
        *,
        occasion: str = "",
    ) -> Verdict:
        """Rank one or more answers to a prompt. Each is a text, or any other JSON value.

        The same answers are judged afresh, under other ids, on another ``occasion``.
        """
        return await self._score(rubric, messages, answers, occasion)

    async def _score(
        self,
        rubric: str,
        prompt: Sequence[Message],
        candidates: Sequence[object],
        occasion: str = "",
    ) -> Verdict:
        """Equal candidates are shown once, so that a judge's noise cannot set them apart."""
        digests = [_digest(candidate) for candidate in candidates]
        distinct = dict(zip(digests, candidates, strict=True))
        count = requests_for(len(distinct))
        parts = [sorted(distinct)[start::count] for start in range(count)]
        verdicts = await all_or_none(
            self._recall_or_ask(rubric, prompt, [distinct[digest] for digest in part], occasion)
            for part in parts
        )
        scores = {
            digest: score
            for part, verdict in zip(parts, verdicts, strict=True)
            for digest, score in zip(part, verdict.scores, strict=True)
        }
        return Verdict(tuple(scores[d] for d in digests), all(v.cached for v in verdicts))

    async def _recall_or_ask(
        self, rubric: str, prompt: Sequence[Message], candidates: Sequence[object], occasion: str
    ) -> Verdict:
        async with self._identifying:
            if not isinstance(self._identity, str):
                self._identity = await self._identity()
        content = _digest([INSTRUCTIONS, rubric, prompt, candidates, *filter(None, [occasion])])
        key = _digest([VERDICT_VERSION, self._identity, content])
        async with self._slots:
            if self._cache is not None and (kept := self._cache.get(key)):
                return Verdict(tuple(json.loads(kept)), cached=True)
            scores = await self._ask(rubric, prompt, candidates, seed=content)
        if self._cache is not None:
            self._cache.put(key, json.dumps(scores))
        return Verdict(tuple(scores), cached=False)

    async def _ask(
        self, rubric: str, prompt: Sequence[Message], candidates: Sequence[object], seed: str
    ) -> list[float]:
        """Each retry reshuffles the candidates and ids, so it can differ even at temperature 0."""
        size = MOST_CHARACTERS
        for attempt in range(1, ATTEMPTS + 1):
            ballot = Ballot(rubric, prompt, candidates, size, f"{seed}:{attempt}")
            try:
                reply = await self._model(ballot.messages, ballot.schema)
            except JudgeError as error:
                if isinstance(error, RefusedError) and attempt < ATTEMPTS:
                    size //= 3
                    continue
                self._note_no_reply(error)
                raise
            self._note_reply(size)
            try:
                return ballot.read(reply)
            except ValueError as error:
                problem = str(error)
        raise JudgeError(f"after {ATTEMPTS} attempts, {problem}")

    def _note_no_reply(self, error: JudgeError) -> None:
        self._unanswered += 1
        if self._unanswered >= MOST_UNANSWERED:
            kind = ModelError if isinstance(error, RefusedError) else UnavailableError
            raise kind(f"The judge failed {MOST_UNANSWERED} times in a row: {error}")

    def _note_reply(self, size: int) -> None:
        self._unanswered = 0
        if size < MOST_CHARACTERS and not self._shortened:
            self._shortened = True
            logger.warning(
                "The judge refused a request, and took one cut to %d characters. "
                "With a longer context it would see more of each candidate.",
                size,
            )


def requests_for(candidates: int) -> int:
    """How many requests a group takes, without retries."""
    return math.ceil(candidates / MOST_CANDIDATES)


async def all_or_none(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run coroutines at once. The first error ends the others, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in work]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()
