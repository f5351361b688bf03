"""The state of an answer during sampling: its tokens so far, and its stop conditions."""

import math
import random
from collections.abc import Callable, Sequence
from functools import partial

from ratoon.core.backend import Allowed, Completion, Request, Sampling
from ratoon.core.errors import RunError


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
        self._stop = () if request.constraint else sampling.stop
        # A token holds at least a byte, so a stop string that has just ended lies in this tail.
        self._tail = 1 + max((len(text.encode()) for text in self._stop), default=0)
        self._endings = {"\N{REPLACEMENT CHARACTER}", *(text[-1:] for text in self._stop)}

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
        if math.isnan(logprob):
            raise RunError("The model's outputs are not numbers. Lower --lr, or use float32.")
        self.tokens.append(token)
        self._logprobs.append(logprob)
        if self._on_token:
            self._on_token(token)
        self._stopped = token in self.sampling.stop_tokens
        # Decoded alone, a token may lose its leading space, or be only a part of a character.
        if self._stop and not self._endings.isdisjoint(" " + self._decode([token])):
            tail = self._decode(self.tokens[-self._tail :])
            self._stopped |= any(text in tail for text in self._stop)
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
