import math

import pytest

from ratoon.store.records import difference


@pytest.mark.parametrize(
    ("ours", "theirs", "field"),
    [
        ({"a": 1, "b": [math.nan]}, {"b": [float("nan")], "a": 1.0009}, None),
        ({"a": [0, {"b": 1}]}, {"a": [0, {"b": 1.002}]}, "a[1].b"),
        ({"a": 0}, {"a": None}, "a"),
        ({}, {"a": 0}, "a"),
        ({"a": [1]}, {"a": [1, 1]}, "a"),
        ({"a": 10**400}, {"a": 0.5}, "a"),
    ],
)
def test_the_first_field_beyond_the_tolerance_is_named(ours, theirs, field):
    assert difference(ours, theirs, 0.001) == field
