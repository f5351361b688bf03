"""The state of an answer during sampling: its tokens so far, and its stop conditions."""

import random
from collections.abc import Callable, Sequence
from functools import partial

from ratoon.core.backend import Allowed, Completion, Request, Sampling


class Answer:
    """The tokens that a request has drawn so far.

    Attributes:
        allowed: Under a constraint, the allowed tokens at each position, including the next one.
        limit: The most tokens that it may have.
    """

    def __init__(
        self,
        request: Request,
        sampling: Sampling,
        context: int,
        decode: Callable[[list[int]], str],
        on_token: Callable[[int], None] | None,
    ) -> None:
        """``context`` bounds the prompt and the answer together."""
        self.request = request
        self.sampling = sampling
        self.randomness = random.Random(request.seed)
        self.tokens: list[int] = []
        self.allowed: list[Allowed] = []
        self._logprobs: list[float] = []
        self.limit = min(sampling.max_tokens, context - len(request.prompt))
        self._decode = decode
        self._on_token = on_token
        self._stopped = False

    def reach_choice(self) -> bool:
        """Append the tokens that the constraint forces. Return False if that ends the answer."""
        constraint = self.request.constraint
        while constraint and len(self.allowed) == len(self.tokens):
            self.allowed.append(allowed := constraint(tuple(self.tokens)))
            if len(allowed) <= 1 and not self.extend(allowed[0], 0.0):
                return False
        return True

    def extend(self, token: int, logprob: float) -> bool:
        """Add a token, and say whether the answer goes on."""
        self.tokens.append(token)
        self._logprobs.append(logprob)
        if self._on_token:
            self._on_token(token)
        self._stopped = token in self.sampling.stop_tokens
        if (stop := self.sampling.stop) and not self.request.constraint:
            # A token holds at least a byte, so a stop string that ends here lies in this tail.
            tail = self._decode(self.tokens[-1 - max(len(text.encode()) for text in stop) :])
            self._stopped |= any(text in tail for text in stop)
        return not self._stopped and len(self.tokens) < self.limit

    def completion(self) -> Completion:
        allowed = tuple(self.allowed) if self.request.constraint else None
        return Completion(tuple(self.tokens), tuple(self._logprobs), not self._stopped, allowed)

    def replay(self, tokens: Sequence[int], logprobs: Sequence[float]) -> Completion:
        """Append a remote server's tokens, up to where the local stop conditions end the answer."""
        for token, logprob in zip(tokens, logprobs, strict=True):
            if not self.extend(token, logprob):
                break
        return self.completion()


def begin_answers(
    requests: Sequence[Request],
    sampling: Sampling,
    context: int,
    decode: Callable[[list[int]], str],
    on_token: Callable[[int, int], None] | None,
) -> list[Answer]:
    """An empty answer for each request. ``on_token`` gets the request's index and a token."""
    return [
        Answer(request, sampling, context, decode, partial(on_token, index) if on_token else None)
        for index, request in enumerate(requests)
    ]
