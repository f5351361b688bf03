"""A program that was written against a release keeps working."""

from tests.promises.surface import pinned, present


def test_no_public_name_argument_flag_or_route_is_gone():
    assert sorted(pinned() - present()) == []


def test_whatever_is_new_has_been_pinned():
    assert sorted(present() - pinned()) == [], "Run: python -m tests.promises.surface"
