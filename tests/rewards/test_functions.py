import asyncio
import math

import numpy as np
import pytest

from ratoon import Outcome, Reward, TaskError
from ratoon.core.task import Reply
from ratoon.rewards.functions import score_reply

MESSAGES = [{"role": "user", "content": "2 + 2?"}]


def score(*rewards):
    return asyncio.run(score_reply(rewards, MESSAGES, Reply("4"), {"answers": ["4"]}))


def giving(value, name="fixed", weight=1.0):
    return Reward(name, lambda messages, reply, row: value, weight)


def test_the_reward_is_the_weighted_sum_and_its_parts_are_unweighted():
    outcome = score(giving(1, "right", 2), giving(4, "length", -0.25))
    assert outcome == Outcome(1.0, {"right": 1.0, "length": 4.0})


def test_an_async_function_is_awaited_with_the_messages_the_reply_and_the_row():
    async def right(messages, reply, row):
        await asyncio.sleep(0)
        return messages == MESSAGES and reply in row["answers"]

    assert score(Reward("right", right)).reward == 1


def test_one_missing_part_leaves_no_score_rather_than_counting_as_zero():
    assert score(giving(-1, "penalty"), giving(None, "judge")) == Outcome(None, {"penalty": -1})


@pytest.mark.parametrize(("value", "expected"), [(0, 0.0), (True, 1.0), (np.float32(0.5), 0.5)])
def test_any_kind_of_number_is_a_score(value, expected):
    reward = score(giving(value)).reward
    assert (reward, type(reward)) == (expected, float)


@pytest.mark.parametrize("value", [math.nan, math.inf, "1.0", [1.0]])
def test_anything_but_a_finite_number_is_refused(value):
    with pytest.raises(TaskError, match=r"the reward fixed failed: .* finite number or None"):
        score(giving(value))


def test_a_function_that_changes_its_arguments_affects_no_other():
    def emptying(messages, reply, row):
        messages[0].clear()
        row["answers"].clear()
        return 0

    def counting(messages, reply, row):
        return len(messages[0]) + len(row["answers"])

    assert score(Reward("emptying", emptying), Reward("counting", counting)).reward == 3


def test_a_failure_names_the_reward_the_error_and_the_line():
    def dividing(messages, reply, row):
        return 1 / 0

    with pytest.raises(TaskError, match="the reward ratio failed: ZeroDivisionError") as failure:
        score(Reward("ratio", dividing))
    assert f"{__file__}:{dividing.__code__.co_firstlineno + 1}" in str(failure.value)
