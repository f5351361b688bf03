from unittest import mock

from ratoon.core.backend import Sampling
from ratoon.training.loop import RunState
from ratoon.training.session import LaggingSampler


def test_a_sync_is_not_lost_when_its_step_draws_nothing():
    backend, state, synced = mock.Mock(), RunState("run"), []
    backend.freeze = lambda _: synced.append(state.stage_step)
    for step in (1, 2, 4, 5, 6, 6):
        state.stage_step = step
        LaggingSampler(backend, 3, state).sample([], Sampling(1))  # anew, as after a resume
    assert synced == [1, 4, 6]
