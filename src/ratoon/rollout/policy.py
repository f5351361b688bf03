"""The policy that a task talks to."""

import copy
from bisect import bisect_left
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, Protocol

from ratoon.core.backend import Completion, Request
from ratoon.core.episodes import Message, Tool, Turn
from ratoon.core.seeds import derive_seed
from ratoon.core.task import Policy, Reply
from ratoon.tokens import Renderer
from ratoon.tokens.renderer import Exchange, Must

_Transcript = list[tuple[object, object, object]]
"""The role, the content and the calls of each message."""


class ForcedCall(dict[str, Any]):
    """A schema that forces the reply to be a tool call, in the model's own syntax."""

    def __init__(self, schema: Mapping[str, Any], tool_choice: object) -> None:
        super().__init__(schema)
        self.tool_choice = tool_choice


class EpisodePolicy(Policy, Protocol):
    """Serves one episode, and keeps what was said."""

    turns: list[Turn]
    """The replies so far."""
    messages: tuple[Message, ...]
    """The conversation as of the last reply."""
    tools: tuple[Tool, ...]
    """The tools that were available for the last reply."""
    earlier: tuple[tuple[Message, ...], ...]
    """The other conversations, each as of its last reply."""


class RecordingPolicy:
    """An `EpisodePolicy` that keeps the tokens of its every turn."""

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
        self.tools: tuple[Tool, ...] = ()
        self.earlier: tuple[tuple[Message, ...], ...] = ()
        self._complete = complete
        self._renderer = renderer
        self._stop = stop
        self._max_length = max_length
        self._seeds = (derive_seed(seed, call) for call in count())
        self._exchanges: list[tuple[_Transcript, Exchange]] = []

    async def __call__(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        *,
        schema: Mapping[str, Any] | None = None,
        labels: Sequence[str] = (),
        stop: Sequence[str] = (),
        max_tokens: int | None = None,
    ) -> Reply:
        check_call(messages, schema, labels, stop, max_tokens)
        messages = copy.deepcopy(messages)
        renderer, after = self._renderer, self._continued(messages)
        must: Must = (
            "" if schema is None else "call" if isinstance(schema, ForcedCall) else "answer"
        )
        labels = labels and (renderer.labels or labels)
        prompt = renderer.prompt(messages, tools, after, must, self._max_length, labels)
        held = prompt.labels
        constraint = held if schema is None else renderer.constraint(schema, must)
        completion = await self._complete(
            Request(prompt.tokens, next(self._seeds), constraint, follow_up=bool(self.turns))
        )
        completion = self._shortened(completion, () if constraint else stop, max_tokens)
        reply = replace(
            renderer.reply(completion, () if constraint else (*self._stop, *stop), held, prompt),
            prompt_tokens=len(prompt.tokens),
            completion_tokens=len(completion.tokens),
        )
        self.turns.append(
            Turn(
                prompt.tokens,
                completion.tokens,
                completion.logprobs,
                reply.cut_off,
                allowed=completion.allowed,
                malformed_calls=reply.malformed_calls,
                written=reply.written,
            )
        )
        self.earlier = set_aside(self, messages)
        self.messages, self.tools = (*messages, reply.message), tuple(tools)
        self._exchanges.append((_transcript(self.messages), Exchange(prompt, completion, reply)))
        return reply

    def _continued(self, messages: Sequence[Message]) -> Exchange | None:
        """The exchange that these messages go on from. An agent may hold several conversations."""
        said = _transcript(messages)
        begun = [(before, e) for before, e in self._exchanges if said[: len(before)] == before]
        if begun:
            return max(reversed(begun), key=lambda pair: len(pair[0]))[1]
        return self._exchanges[-1][1] if self._exchanges else None

    def _shortened(self, drawn: Completion, stop: Sequence[str], limit: int | None) -> Completion:
        """Truncate to this call's stop strings and limit. A batch is sampled with shared ones."""

        def stopped(length: int) -> bool:
            return any(end in self._renderer.decode(drawn.tokens[:length]) for end in stop)

        length = min(len(drawn.tokens), limit or len(drawn.tokens))
        cut_off = drawn.cut_off or length < len(drawn.tokens)
        if stopped(length):
            length, cut_off = bisect_left(range(length), True, key=stopped), False
        allowed = drawn.allowed and drawn.allowed[:length]
        return Completion(drawn.tokens[:length], drawn.logprobs[:length], cut_off, allowed)


def _transcript(messages: Sequence[Message]) -> _Transcript:
    return [
        (m.get("role"), m.get("content"), [c.get("function") for c in m.get("tool_calls") or ()])
        for m in messages
    ]


def set_aside(policy: EpisodePolicy, asked: Sequence[Message]) -> tuple[tuple[Message, ...], ...]:
    """The policy's conversations so far, less any that a call with these messages goes on from."""
    said = _transcript(asked)
    held = (*policy.earlier, policy.messages)
    return tuple(chat for chat in held if said[: len(chat)] != _transcript(chat))


def told(labels: Sequence[str], messages: Sequence[Message]) -> list[Message]:
    """The messages, after one that names the labels to a model that was not trained on them."""
    text = "\n".join(["Reply with exactly one of these labels, and nothing else:", *labels])
    return [{"role": "system", "content": text}, *messages] if labels else [*messages]


def check_call(
    messages: Sequence[Message],
    schema: Mapping[str, Any] | None,
    labels: Sequence[str],
    stop: Sequence[str],
    max_tokens: int | None,
) -> None:
    """Refuse arguments that a task should not have given its policy."""
    if isinstance(messages, str) or not messages:
        raise TypeError('a policy takes messages, like [{"role": "user", "content": "Hi"}]')
    if isinstance(labels, str) or (labels and schema is not None):
        raise ValueError("labels must be a list of texts, and cannot go with a schema")
    if isinstance(stop, str) or not all(stop) or (max_tokens is not None and max_tokens < 1):
        raise ValueError("stop must be a list of texts, and max_tokens at least 1")
