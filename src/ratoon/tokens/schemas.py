"""JSON schemas as constraints on tokens."""

import json
from array import array
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from ratoon.core.backend import Allowed, Constraint, Tokens
from ratoon.core.errors import TaskError
from ratoon.tokens.spelling import canonical, passed_over

MATCHERS = 256
"""Compiled schemas that are kept."""

PLACES = 16384
"""Beginnings of answers whose next tokens are kept."""


class Schemas:
    """Compiles schemas for one vocabulary, and remembers what the latest ones allow."""

    def __init__(self, vocabulary: LLTokenizer) -> None:
        self._vocabulary = vocabulary
        self._matcher = lru_cache(MATCHERS)(self._compile)
        self._allowed: Callable[[str, Tokens], Allowed] = lru_cache(PLACES)(self._work_out)

    def constraint(self, schema: Mapping[str, Any]) -> Constraint:
        """Allows compact JSON that fits the schema, and then the token that ends a turn.

        Raises:
            TaskError: The schema is invalid, or asks for what cannot be enforced.
        """
        if not isinstance(schema, Mapping):
            raise _unusable(f'it must be a dict, like {{"type": "integer"}}, not {schema!r:.60}')
        try:
            constraint = partial(self._allowed, json.dumps(dict(schema), allow_nan=False))
            constraint(())  # so that a bad schema fails its own episode, and not a whole batch
        except (TypeError, ValueError, RecursionError) as error:
            raise _unusable(str(error)) from error
        return constraint

    def _compile(self, schema: str) -> LLMatcher:
        grammar = LLMatcher.grammar_from_json_schema(schema, {"whitespace_flexible": False})
        return LLMatcher(self._vocabulary, grammar, log_level=0)

    def _work_out(self, schema: str, tokens: Tokens) -> Allowed:
        here = self._matcher(schema).deep_copy()
        here.consume_tokens(list(tokens))

        def after(more: Tokens) -> Allowed:
            matcher = here.deep_copy()  # rolling one matcher back can leave it in an endless loop
            matcher.consume_tokens(list(more))
            mask = matcher.compute_bitmask()
            if matcher.is_error():
                reason = matcher.get_error().partition("\n<state>")[0]
                raise _unusable("no JSON fits it" if reason.startswith("NoExtension") else reason)
            allowed = _unpack(mask)
            if (
                allowed[0] == allowed[-1] == self._vocabulary.eos_token
                and not matcher.is_accepting()
            ):
                raise _unusable("it spells out the token that ends the model's turn")
            return allowed

        taken: tuple[bytes, ...] = ()
        if tokens:
            taken = passed_over(tokens[-1], self._allowed(schema, tokens[:-1]), self._vocabulary)
        return canonical(after, taken, self._vocabulary)


@lru_cache(256)
def _unpack(mask: bytes) -> Allowed:
    """Equal masks share one array: within a string, each holds most of the vocabulary."""
    bits = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")
    return array("i", np.flatnonzero(bits.view(bool)).astype(np.intc).tobytes())


def _unusable(reason: str) -> TaskError:
    return TaskError(f"the reply's JSON schema cannot be used: {' '.join(reason.split())}")
