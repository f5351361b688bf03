"""JSON schemas, tool calls and a classifier's labels as constraints on the next token."""

import json
from array import array
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from ratoon.core.backend import Allowed, Constraint, Tokens
from ratoon.core.episodes import Message
from ratoon.core.errors import DataError, TaskError
from ratoon.tokens.calls import CallSyntax
from ratoon.tokens.grammars import CallGrammar
from ratoon.tokens.values import Schema

FEW = 256
"""If more tokens than this are allowed, as in a free string, `canonical` does not filter them."""
MAX_FORKS = 32
"""Nor does it if the text ahead branches more often than this, as within a pattern."""
SETTLED = 3
"""Once a text has this many tokens, more text is assumed not to change its first token."""
MAX_STEPS = 64
"""How many tokens `canonical` looks ahead through forced text."""

CACHED_SCHEMAS = 256
CACHED_PREFIXES = 16384


def canonical(
    after: Callable[[Tokens], Allowed], taken: tuple[bytes, ...], vocabulary: LLTokenizer
) -> Allowed:
    """Of the tokens allowed next, keep those that begin the tokenizer's own encoding of a text.

    A grammar that allows ``yes`` also allows ``y`` and then ``es``, which would split one choice
    over tokens that the model has never seen there. Every valid text remains reachable.

    Args:
        after: What the grammar allows after these further tokens.
        taken: Prefixes to skip, since a longer previous token covers them. See `passed_over`.
        vocabulary: The grammar's tokenizer.
    """
    allowed, end = after(()), vocabulary.eos_token
    if len(allowed) > FEW or (not taken and len(_shortest(allowed, vocabulary)) == len(allowed)):
        return allowed
    texts = {token: vocabulary.decode_bytes([token]) for token in allowed}
    kept: set[int] = set()
    paths: list[Tokens] = [()]
    forks = 0
    while paths:
        path = paths.pop()
        text = vocabulary.decode_bytes(list(path))
        if text.startswith(taken):
            continue
        spelling = vocabulary.tokenize_bytes(text)
        # A tokenizer that normalises may spell another text than it was given.
        faithful = spelling and spelling[0] in texts and text.startswith(texts[spelling[0]])
        first = spelling[0] if faithful else (*path, end)[0]

        following = after(path)
        steps = _shortest(following, vocabulary) if len(following) <= FEW else []
        forks += len(steps) != 1
        if forks > MAX_FORKS:
            return allowed
        if not steps or len(path) == MAX_STEPS or (len(steps) > 1 and len(spelling) >= SETTLED):
            kept |= {first, *(token for token in allowed if texts[token].startswith(text))}
            continue
        if end in steps:
            kept.add(first)
        paths += [(*path, token) for token in steps if token != end]
    return tuple(sorted(kept)) or allowed


def passed_over(token: int, allowed: Allowed, vocabulary: LLTokenizer) -> tuple[bytes, ...]:
    """The rest of each allowed token that extends ``token``: ``back`` for ``buy``, ``buyback``."""
    if len(allowed) > FEW:
        return ()
    drawn = vocabulary.decode_bytes([token])
    rivals = (vocabulary.decode_bytes([other]) for other in allowed if other != token)
    return tuple(text[len(drawn) :] for text in rivals if text.startswith(drawn) and text != drawn)


def _shortest(tokens: Allowed, vocabulary: LLTokenizer) -> list[int]:
    """The tokens that have no other of these tokens as a prefix."""
    shortest: list[tuple[bytes, int]] = []
    for text, token in sorted((vocabulary.decode_bytes([token]), token) for token in tokens):
        if not (shortest and text.startswith(shortest[-1][0])):
            shortest.append((text, token))
    return [token for _, token in shortest]


class Schemas:
    """Compiles schemas for one vocabulary, and remembers what the latest ones allow."""

    def __init__(self, vocabulary: LLTokenizer) -> None:
        self._vocabulary = vocabulary
        self._matcher = lru_cache(CACHED_SCHEMAS)(self._compile)
        self._allowed: Callable[[str, Tokens], Allowed] = lru_cache(CACHED_PREFIXES)(
            self._compute_allowed
        )

    def constraint(self, schema: Mapping[str, Any]) -> Constraint:
        """Allows compact JSON that fits the schema, and then the token that ends a turn.

        Keys come in the order of ``properties``. Each token at which there is a choice costs a
        forward pass, so enum values that differ in their first token are the cheapest.

        Raises:
            TaskError: The schema is invalid, or asks for what cannot be enforced.
        """
        if not isinstance(schema, Mapping):
            raise _unusable(f'it must be a dict, like {{"type": "integer"}}, not {schema!r:.60}')
        return self._following(lambda: _json_grammar(schema))

    def call(
        self, syntax: CallSyntax, tools: Mapping[str, Schema], added: Mapping[str, int]
    ) -> Constraint:
        """Allows a call of one of these tools, given the schema of each one's arguments.

        Of a call that is one JSON object, it allows only that object and not its tags.
        """
        if ("start", "call") not in syntax.joints:
            special = {k: v for k, v in added.items() if self._vocabulary.is_special_token(v)}
            return self._following(lambda: CallGrammar(syntax, special).text(tools))
        options = [
            {
                "type": "object",
                "properties": {"name": {"const": name}, syntax.arguments_key: arguments},
                "required": ["name", syntax.arguments_key],
                "additionalProperties": False,
            }
            for name, arguments in tools.items()
        ]
        return self.constraint({"anyOf": options})

    def _following(self, grammar: Callable[[], str]) -> Constraint:
        try:
            constraint = partial(self._allowed, grammar())
            constraint(())  # so that a bad schema fails its own episode, and not a whole batch
        except (AttributeError, TypeError, ValueError, RecursionError) as error:
            raise _unusable(str(error)) from error
        return constraint

    def _compile(self, grammar: str) -> LLMatcher:
        return LLMatcher(self._vocabulary, grammar, log_level=0)

    def _compute_allowed(self, grammar: str, tokens: Tokens) -> Allowed:
        here = self._matcher(grammar).deep_copy()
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
            taken = passed_over(tokens[-1], self._allowed(grammar, tokens[:-1]), self._vocabulary)
        return canonical(after, taken, self._vocabulary)


def _json_grammar(schema: Schema) -> str:
    text = json.dumps(dict(schema), allow_nan=False)
    return LLMatcher.grammar_from_json_schema(text, {"whitespace_flexible": False})


@lru_cache(256)
def _unpack(mask: bytes) -> Allowed:
    """Equal masks share one array: within a string, each holds most of the vocabulary."""
    bits = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")
    return array("i", np.flatnonzero(bits.view(bool)).astype(np.intc).tobytes())


def _unusable(reason: str) -> TaskError:
    return TaskError(f"the reply's JSON schema cannot be used: {' '.join(reason.split())}")


class Labels:
    """A `Constraint` that allows only the labels, each in the tokens that training gives it.

    Attributes:
        lead: What the template writes before any answer, such as empty reasoning. It goes at the
            end of the prompt, so that it does not count against the answer's limit.
        longest: The tokens of the longest label, with the end of the turn.
    """

    def __init__(self, by_tokens: Mapping[Tokens, str], lead: Tokens = ()) -> None:
        self.lead, self.longest = lead, max(map(len, by_tokens))
        self._by_tokens = by_tokens
        following = defaultdict(set)
        for tokens in by_tokens:
            for place, token in enumerate(tokens):
                following[tokens[:place]].add(token)
        self._allowed = {start: tuple(sorted(tokens)) for start, tokens in following.items()}

    def __call__(self, start: Tokens) -> Allowed:
        return self._allowed[start]

    def read(self, tokens: Tokens) -> str | None:
        """The label that an answer spells, unless it was cut off."""
        return self._by_tokens.get(tokens)


def to_classify(messages: Sequence[Message]) -> list[Message]:
    """Only the last user message, since a classifier was trained on single texts."""
    texts = [message["content"].strip() for message in messages if message["role"] == "user"]
    if not (texts and texts[-1]):
        raise DataError("a classifier needs a user's message with the text", field="messages")
    return [{"role": "user", "content": texts[-1]}]
