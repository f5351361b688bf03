"""Seeds, rewards and the wording of errors."""

import json
import math
from decimal import Decimal

import numpy as np
import pytest

from ratoon.core.episodes import as_reward
from ratoon.core.errors import DataError, TaskError, describe
from ratoon.core.seeds import derive_seed


def test_a_seed_is_the_same_in_every_process_and_release():
    assert derive_seed(0, "play", 3) == 6772121796490608676


def test_seeds_differ_wherever_their_parts_do():
    parts = [(1, 23), (12, 3), (23, 1), ("1", 23), (1, 23, 0)]

    assert len({derive_seed(*each) for each in parts}) == len(parts)


@pytest.mark.parametrize("value", [1, True, np.float32(1), np.True_, Decimal(1)])
def test_any_kind_of_number_is_a_reward(value):
    assert repr(as_reward(value)) == "1.0"


@pytest.mark.parametrize("value", [math.nan, -math.inf, "1", [1.0], {"score": 1}])
def test_anything_else_is_refused(value):
    with pytest.raises(TaskError, match="finite number"):
        as_reward(value)


def test_a_data_error_says_where_before_what():
    error = DataError("is missing", "chats.jsonl:3", "messages[2].role")

    assert describe(error) == "chats.jsonl:3: messages[2].role: is missing"


def test_an_error_inside_a_library_is_placed_in_the_users_code():
    def my_reward():
        return json.loads("not JSON")

    with pytest.raises(json.JSONDecodeError) as raised:
        my_reward()

    line = my_reward.__code__.co_firstlineno + 1
    assert describe(raised.value).endswith(f"({__file__}:{line}, in my_reward)")
