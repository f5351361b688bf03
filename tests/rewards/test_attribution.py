import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ratoon import TaskError
from ratoon.rewards import credit
from tests.rewards.players import call, episode, step, trades

PURPOSES = ["action", "reasoning", "response", "evaluation", "other", "never heard of"]
STEPS = st.builds(
    step,
    st.just("buy"),
    success=st.sampled_from([True, False, None]),
    reward=st.none() | st.floats(),
    calls=st.lists(st.builds(call, purpose=st.sampled_from(PURPOSES)), min_size=1, max_size=4),
)


@given(st.lists(STEPS, min_size=1, max_size=9), st.floats(1e-9, 1e9), st.sampled_from([1, -1]))
def test_shares_keep_the_sign_add_up_exactly_and_stay_moderate(steps, size, sign):
    shares = credit(episode(*steps), sign * size)
    assert len(shares) == sum(len(s.calls) for s in steps)
    assert sum(shares.values()) == math.fsum(shares.values()) == sign * size
    assert all(share * sign > 0 for share in shares.values())
    ticks = [sum(abs(v) for (i, _), v in shares.items() if i == t) for t in range(len(steps))]
    assert max(ticks) <= 4.000001 * min(ticks)


@pytest.mark.parametrize(
    "trajectory",
    [
        episode(step("buy"), step("buy", success=False)),
        episode(step("buy", reward=1.0), step("buy", reward=0.0)),
        trades([3, -3], amount=1),
    ],
)
def test_the_better_tick_gains_more_and_loses_less(trajectory):
    for reward in (1, -1):
        better, worse = credit(trajectory, reward, [(0, 0), (1, 0)]).values()
        assert better > worse


def test_calls_share_by_purpose_and_equally_within_one():
    purposes = ["action", "action", "reasoning", "response", "evaluation"]
    shares = credit(episode(step(calls=[call(purpose=p) for p in purposes])), 100)
    assert [*shares.values()] == pytest.approx([25, 25, 25, 15, 10])


def test_only_the_chosen_calls_share_and_a_step_without_calls_may_be_chosen():
    trajectory = episode(step(calls=[call(), call(purpose="other")]), step(), step(calls=[call()]))
    assert credit(trajectory, 1, {(1, 0), (0, 1)}) == {(0, 1): 0.5, (1, 0): 0.5}
    assert credit(trajectory, 1, []) == {}
    assert credit(trajectory, 0) == {(0, 0): 0, (0, 1): 0, (2, 0): 0}


def test_a_long_episode_does_not_outvote_a_short_one():
    long, short = (episode(*[step(calls=[call()])] * n) for n in (3, 1))
    assert sum(credit(long, 0.5).values()) + sum(credit(short, -0.5).values()) == 0


def test_a_reward_must_be_a_number():
    with pytest.raises(TaskError, match="finite"):
        credit(episode(), math.nan)
