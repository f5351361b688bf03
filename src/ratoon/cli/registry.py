"""Placeholder."""


def models() -> int:
    raise NotImplementedError


def promote() -> int:
    raise NotImplementedError


def rollback() -> int:
    raise NotImplementedError
