"""The learning rate at each step."""

import pytest

from ratoon.training.loop import Schedule


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (Schedule(3, 1.0), [1, 0.75, 0.25]),
        (Schedule(6, 1.0, warmup_steps=2, lr_scheduler="linear"), [0.5, 1, 1, 0.75, 0.5, 0.25]),
        (Schedule(4, 1.0, lr_scheduler="linear", min_lr=0.2), [1, 0.8, 0.6, 0.4]),
        (Schedule(4, 2.0, warmup_steps=2, lr_scheduler="constant"), [1, 2, 2, 2]),
        (Schedule(2, 1.0, warmup_steps=2), [0.5, 1]),
        (Schedule(1, 1.0), [1]),
    ],
    ids=["cosine", "warm-up", "floor", "constant", "all warm-up", "one step"],
)
def test_rates_warm_up_and_decay_without_wasting_a_step_at_zero(schedule, rates):
    assert [schedule.rate(n + 1) for n in range(schedule.steps)] == pytest.approx(rates)
