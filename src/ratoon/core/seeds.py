"""Randomness that depends on what it is for, and never on what ran before."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed, the same in every process for the same parts."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
