"""Leaving each text one spelling in tokens.

A grammar that allows ``yes`` also allows ``y`` and then ``es``. That would split one choice over
several tokens, most of which the model has never seen there.
"""

from collections.abc import Callable

from llguidance import LLTokenizer

from ratoon.core.backend import Allowed, Tokens

FEW = 256
"""More tokens than this, as within a free string, are left as they are."""

MAX_FORKS = 32
"""So are those after which the text can go too many ways, as within a pattern."""

SETTLED = 3
"""What follows a text of this many tokens is taken not to change its first."""

MAX_STEPS = 64
"""How far forced text is followed."""


def canonical(
    after: Callable[[Tokens], Allowed], taken: tuple[bytes, ...], vocabulary: LLTokenizer
) -> Allowed:
    """Of the tokens allowed next, those that the tokenizer itself would begin the rest with.

    No text is ruled out: whatever may follow begins with a token that is kept, or is taken.

    Args:
        after: What the grammar allows after these further tokens.
        taken: Beginnings that have their spelling elsewhere, from `passed_over`.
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
    """How the longer tokens that were allowed go on: ``back``, if ``buy`` beat ``buyback``."""
    if len(allowed) > FEW:
        return ()
    drawn = vocabulary.decode_bytes([token])
    rivals = (vocabulary.decode_bytes([other]) for other in allowed if other != token)
    return tuple(text[len(drawn) :] for text in rivals if text.startswith(drawn) and text != drawn)


def _shortest(tokens: Allowed, vocabulary: LLTokenizer) -> list[int]:
    """Those that begin with no other one of them. Any text that may follow begins with just one."""
    shortest: list[tuple[bytes, int]] = []
    for text, token in sorted((vocabulary.decode_bytes([token]), token) for token in tokens):
        if not (shortest and text.startswith(shortest[-1][0])):
            shortest.append((text, token))
    return [token for _, token in shortest]
