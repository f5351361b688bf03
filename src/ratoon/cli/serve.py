"""Placeholder."""


def serve() -> int:
    raise NotImplementedError
