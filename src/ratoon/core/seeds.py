"""Seeds and names that depend on what they stand for, and never on what ran before."""

import dataclasses
import hashlib
import re
from collections.abc import Mapping, Set


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed, the same in every process for the same parts."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def fingerprint(content: object) -> str:
    """A short name for some data, the same in every process."""
    return f"{derive_seed(_spell(content)):016x}"


def _spell(value: object) -> str:
    """Like `repr`, but blind to the order of keys and sets, and to where an object is in memory."""
    if isinstance(value, Mapping):
        return _spell(set(map(_spell, value.items())))
    if isinstance(value, Set):
        return "{" + ",".join(sorted(map(_spell, value))) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_spell, value)) + "]"
    if dataclasses.is_dataclass(value):
        return _spell([getattr(value, field.name) for field in dataclasses.fields(value)])
    return repr(value) if isinstance(value, str) else re.sub(r" at 0x\w+", "", repr(value))
