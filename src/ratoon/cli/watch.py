"""Placeholder."""


def watch() -> int:
    raise NotImplementedError
