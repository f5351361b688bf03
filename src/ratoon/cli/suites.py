"""Placeholder."""


def suites() -> int:
    raise NotImplementedError
