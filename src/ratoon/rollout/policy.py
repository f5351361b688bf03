"""The policy that a task talks to."""

import copy
from collections.abc import Awaitable, Callable, Mapping, Sequence
from itertools import count
from typing import Any

from ratoon.core.backend import Completion, Request
from ratoon.core.chats import Message, Tool
from ratoon.core.episodes import Turn
from ratoon.core.errors import DataError
from ratoon.core.seeds import derive_seed
from ratoon.core.task import Reply
from ratoon.tokens import Exchange, Prompt, Renderer


class RecordingPolicy:
    """Serves one episode, and keeps the tokens of its every turn.

    Attributes:
        turns: The replies so far.
        messages: The conversation as of the last reply.
    """

    def __init__(
        self,
        complete: Callable[[Request], Awaitable[Completion]],
        renderer: Renderer,
        *,
        stop: Sequence[str],
        max_length: int,
        seed: int,
    ) -> None:
        self.turns: list[Turn] = []
        self.messages: tuple[Message, ...] = ()
        self._complete = complete
        self._renderer = renderer
        self._stop = stop
        self._max_length = max_length
        self._seeds = (derive_seed(seed, call) for call in count())
        self._last: Exchange | None = None

    async def __call__(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        *,
        schema: Mapping[str, Any] | None = None,
    ) -> Reply:
        if isinstance(messages, str) or not messages:
            raise TypeError('a policy takes messages, like [{"role": "user", "content": "Hi"}]')
        messages = copy.deepcopy(messages)
        prompt = self._renderer.prompt(messages, tools, after=self._last)
        check_length(prompt, self._max_length)
        constraint = None if schema is None else self._renderer.schemas.constraint(schema)
        completion = await self._complete(
            Request(prompt.tokens, next(self._seeds), constraint, follow_up=bool(self.turns))
        )
        reply = self._renderer.reply(completion, () if constraint else self._stop)
        self._last = Exchange(prompt, completion, reply)
        self.turns.append(
            Turn(
                prompt.tokens,
                completion.tokens,
                completion.logprobs,
                completion.cut_off,
                allowed=completion.allowed,
            )
        )
        self.messages = (*messages, reply.message)
        return reply


def check_length(prompt: Prompt, max_length: int) -> None:
    """Refuse a prompt that is too long to answer."""
    if len(prompt.tokens) >= max_length:
        raise DataError(
            f"the prompt has {len(prompt.tokens)} tokens, which leaves no room for an answer "
            f"within {max_length} (--max-length, or the model's context)"
        )
