"""Placeholder."""


def compare() -> int:
    raise NotImplementedError
