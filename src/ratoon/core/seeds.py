"""Seeds and fingerprints that depend only on their inputs, and not on what ran before."""

import dataclasses
import hashlib
import re
from collections.abc import Mapping, Set


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed, the same in every process for the same parts."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def fingerprint(content: object) -> str:
    """A short hash of some data, the same in every process."""
    return f"{derive_seed(_stable_repr(content)):016x}"


def _stable_repr(value: object) -> str:
    """Like `repr`, but independent of memory addresses and of the order of keys and sets."""
    if isinstance(value, Mapping):
        return _stable_repr(set(map(_stable_repr, value.items())))
    if isinstance(value, Set):
        return "{" + ",".join(sorted(map(_stable_repr, value))) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_stable_repr, value)) + "]"
    if dataclasses.is_dataclass(value):
        return _stable_repr([getattr(value, field.name) for field in dataclasses.fields(value)])
    return repr(value) if isinstance(value, str) else re.sub(r" at 0x\w+", "", repr(value))
