"""Placeholder."""


def export() -> int:
    raise NotImplementedError
