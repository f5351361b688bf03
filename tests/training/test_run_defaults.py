"""A task's defaults give way to the settings that they do not suit."""

from types import SimpleNamespace

import pytest

import ratoon
from ratoon.tasks.trading.task import TradingTask
from ratoon.training.defaults import run_defaults, warn_of_unused
from ratoon.training.settings import TrainConfig

PLAIN = TrainConfig()


def task(**defaults):
    return SimpleNamespace(defaults=defaults)


def resolved(task, logs=None, **given):
    config = TrainConfig(**given)
    return config.with_defaults(run_defaults(task, logs, config))


def test_a_kl_target_gets_a_weight_to_adapt_although_the_task_wants_none():
    assert resolved(task(kl_weight=0), kl_target=0.1).kl_weight == PLAIN.kl_weight
    assert resolved(task(kl_weight=0.5), kl_target=0.1).kl_weight == 0.5
    assert resolved(task(kl_weight=0), kl_max=0.1).kl_weight == 0


def test_turning_the_kl_term_off_turns_the_tasks_target_off():
    assert resolved(task(kl_target=0.1), kl_weight=0).kl_target is None


@pytest.mark.parametrize("given", [{"constrain": False}, {"mode": "offline"}], ids=str)
def test_free_text_does_not_get_the_entropy_bonus_of_a_few_actions(given):
    config = resolved(TradingTask, task(), **given)

    assert (config.entropy_bonus, config.kl_weight) == (0, PLAIN.kl_weight)


def test_a_task_cannot_choose_the_mode():
    with pytest.raises(ratoon.TaskError, match="Give --mode instead"):
        resolved(task(mode="hybrid"))


def test_a_saved_config_is_not_blamed_for_the_tasks_defaults(caplog):
    saved = TrainConfig(method="sft", group_size=16, clip_eps=0.5)

    warn_of_unused(saved, saved, {"group_size": 16})

    assert caplog.messages == ["No effect without a grpo stage: --clip-eps."]
